"""sb3-contrib's RecurrentPPO, with our recipe's env, encoder, sizes and epochs.

Arguments: turns a burst, the device, overrides.
"""

import sys
from typing import Any

import envpool
import numpy as np
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, nn

from benchmarks.contenders.meter import Meter
from trl_explore.envs.adapters.gym_families import minigrid_codes
from trl_explore.modules.encoders import GridEncoder
from trl_explore.recipes.cli.launch import load_config
from trl_explore.runs.resources import keep_freed_memory


class Grids(VecEnv):
    """EnvPool's MiniGrid, restarting in the step that ends an episode."""

    def __init__(self, task: str, num_envs: int, max_steps: int | None) -> None:
        limit = {} if max_steps is None else {"max_episode_steps": max_steps}
        self.pool = envpool.make_gymnasium(task, num_envs=num_envs, num_threads=1, **limit)
        view = self.pool.observation_space["image"]
        # As floats, or it would be taken for an image and transposed.
        space = type(view)(0, 255, view.shape, np.float32)
        super().__init__(num_envs, space, self.pool.action_space)

    def reset(self) -> np.ndarray:
        return self.pool.reset()[0]["image"].astype(np.float32)

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions.astype(np.int32)

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict]]:
        seen, reward, terminated, truncated, _ = self.pool.step(self.actions)
        views, done = seen["image"].astype(np.float32), terminated | truncated
        infos: list[dict] = [{} for _ in done]
        if len(ended := np.flatnonzero(done).astype(np.int32)):
            for row in ended:
                infos[row]["terminal_observation"] = views[row].copy()
                infos[row]["TimeLimit.truncated"] = not terminated[row]
            first, info = self.pool.reset(env_id=ended)
            views[info["env_id"]] = first["image"]
        return views, reward.copy(), done, infos

    def get_attr(self, *_: Any, **__: Any) -> list[None]:
        return [None] * self.num_envs

    # It requires these of a subclass, and calls none while learning.
    close = set_attr = env_method = env_is_wrapped = get_attr


class Features(BaseFeaturesExtractor):
    def __init__(self, space: Any, size: int, **options: bool) -> None:
        super().__init__(space, size)
        classes = [code + 1 for code in minigrid_codes()]
        self.encoder = GridEncoder(space.shape, classes, size, hidden_size=size, **options)

    def forward(self, views: Tensor) -> Tensor:
        return self.encoder(views).relu()


def main() -> None:
    keep_freed_memory()
    meter = Meter(int(sys.argv[1]), untimed_turns=2)
    cfg = load_config("ppo_bonus", ["bonus=none", *sys.argv[3:]])
    learner, sizes, envs = cfg.learner, cfg.network, cfg.env.num_envs
    model = RecurrentPPO(
        "MlpLstmPolicy",
        Grids(cfg.env.id, envs, cfg.env.max_steps),
        n_steps=cfg.actor.steps_per_turn,
        batch_size=envs * cfg.actor.steps_per_turn // learner.minibatches,
        n_epochs=learner.epochs,
        learning_rate=learner.lr,
        ent_coef=learner.entropy_coeff,
        clip_range_vf=learner.clip_value,
        device=sys.argv[2],
        policy_kwargs={
            "features_extractor_class": Features,
            "features_extractor_kwargs": {
                "size": sizes.input_size,
                "presence": sizes.presence,
                "layer_norm": sizes.layer_norm,
            },
            "lstm_hidden_size": sizes.hidden_size,
            "shared_lstm": True,  # One recurrent layer for both heads is its fastest form.
            "enable_critic_lstm": False,
            "net_arch": {"pi": [sizes.head_size], "vf": [sizes.head_size]},
            "activation_fn": nn.ReLU,
            "optimizer_kwargs": {"fused": True, "eps": learner.optimizer_eps},
        },
    )
    train = meter.timed("update", model.train)

    def end_turn() -> None:
        train()
        meter.turn_done()

    model.collect_rollouts = meter.timed("collect", model.collect_rollouts)
    model.train = end_turn
    model.learn(10**9)


if __name__ == "__main__":
    main()
