"""Stable-Baselines3's DQN, with our recipe's envs, network, batch, n-step and update ratio.

It has no double targets, so it does less work. Arguments: turns a burst, the device.
"""

import sys

import gymnasium
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.contenders.meter import Meter
from benchmarks.contenders.sb3_turns import learn_in_turns
from trl_explore.recipes.cli.launch import load_config
from trl_explore.runs.resources import keep_freed_memory


def main() -> None:
    keep_freed_memory()
    meter, cfg = Meter(int(sys.argv[1]), untimed_turns=2), load_config("dqn")
    learner, envs, steps = cfg.learner, cfg.env.num_envs, cfg.actor.steps_per_turn
    model = DQN(
        "MlpPolicy",
        DummyVecEnv([lambda: gymnasium.make(cfg.env.id)] * envs),
        learning_rate=learner.lr,
        buffer_size=cfg.replay.capacity,
        learning_starts=cfg.replay.warmup_frames,
        batch_size=cfg.replay.batch_size,
        train_freq=steps,
        gradient_steps=round(envs * steps / learner.frames_per_update),
        n_steps=learner.n_step,
        target_update_interval=round(learner.target_every * learner.frames_per_update),
        exploration_fraction=cfg.actor.decay_frames / 10**9,
        exploration_final_eps=cfg.actor.epsilon_end,
        device=sys.argv[2],
        policy_kwargs={"net_arch": cfg.network.hidden_sizes, "optimizer_kwargs": {"fused": True}},
    )
    learn_in_turns(model, meter)


if __name__ == "__main__":
    main()
