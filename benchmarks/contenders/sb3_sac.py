"""Stable-Baselines3's SAC, with our recipe's envs, networks, batch and update ratio.

It normalises nothing, so it does less work. Arguments: turns a burst, the device, our overrides.
"""

import sys

import gymnasium
from stable_baselines3 import SAC
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.contenders.meter import Meter
from benchmarks.contenders.sb3_dqn import learn_in_turns
from trl_explore.recipes.cli.launch import load_config
from trl_explore.runs.resources import keep_freed_memory


def main() -> None:
    keep_freed_memory()
    meter, cfg = Meter(int(sys.argv[1]), untimed_turns=2), load_config("sac_bonus", sys.argv[3:])
    learner, envs, steps = cfg.learner, cfg.env.num_envs, cfg.actor.steps_per_turn
    model = SAC(
        "MlpPolicy",
        DummyVecEnv([lambda: gymnasium.make(cfg.env.id)] * envs),
        learning_rate=learner.lr,
        buffer_size=cfg.replay.capacity,
        learning_starts=cfg.replay.warmup_frames,
        batch_size=cfg.replay.batch_size,
        tau=learner.tau,
        train_freq=steps,
        gradient_steps=round(envs * steps / learner.frames_per_update),
        device=sys.argv[2],
        policy_kwargs={"net_arch": cfg.network.hidden_sizes, "optimizer_kwargs": {"fused": True}},
    )
    learn_in_turns(model, meter)


if __name__ == "__main__":
    main()
