"""A bonus on a Gymnasium vector env."""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from trl_explore.integrations.online import OnlineBonus, with_rewards
from trl_explore.transforms import IntrinsicReward


class VectorBonus(VectorWrapper):
    """Add a bonus to a vector env's rewards, and train it on the steps that pass.

    ``info["extrinsic_reward"]`` holds the task's own rewards, and ``info["intrinsic_reward"]`` the
    bonus. It is right in each autoreset mode: it scores an episode's true last observation, and
    never the jump to the next one's first. Wrap ``RecordEpisodeStatistics`` inside it, so that
    logged returns stay the task's.

    Args:
        env: the vector env.
        bonus: a short name, such as ``"rnd"``, or a subclass of ``IntrinsicReward``.
        **options: those of :class:`~trl_explore.integrations.online.OnlineBonus`.

    Attributes:
        online: holds the ``bonus``, its last ``losses``, ``training`` and ``state_dict()``.

    Example:
        >>> import gymnasium
        >>> envs = VectorBonus(gymnasium.make_vec("CartPole-v1", 2), "rnd", scale=0.1)
        >>> _ = envs.reset(seed=0)
        >>> envs.step(envs.action_space.sample())[4]["extrinsic_reward"]
        array([1., 1.], dtype=float32)
    """

    def __init__(
        self, env: VectorEnv, bonus: str | type[IntrinsicReward] = "rnd", **options: Any
    ) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(
                f"VectorBonus wraps a Gymnasium vector env, but got {type(env).__name__}. Use "
                "gymnasium.make_vec, or VecBonus for Stable-Baselines3."
            )
        super().__init__(env)
        if (mode := env.metadata.get("autoreset_mode")) is None:
            raise ValueError(
                "The env does not say when it resets: set its metadata['autoreset_mode']."
            )
        # Gymnasium writes the mode into a dictionary that all envs of a class share.
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", mode))
        spaces = (env.single_observation_space, env.single_action_space)
        first = next(iter(getattr(env.unwrapped, "envs", ())), None)
        self.online = OnlineBonus(bonus, env.num_envs, spaces, first, **options)
        self._is_resetting = np.zeros(env.num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        rows = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        observations, info = self.env.reset(seed=seed, options=options)
        self.online.begin(observations, rows)
        self._is_resetting = self._is_resetting & ~rows
        return observations, info

    def step(self, actions: Any) -> tuple[Any, ...]:
        info: Any
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        # A wrapper inside may give tensors, or an info for each env.
        done, is_list, last = np.asarray(terminated | truncated), isinstance(info, list), {}
        for row in np.flatnonzero(done) if self._mode is AutoresetMode.SAME_STEP else ():
            last[int(row)] = info[row]["final_obs"] if is_list else info["final_obs"][row]
        bonus = self.online.score(
            actions,
            observations,
            np.asarray(rewards),
            done,
            last_observations=last,
            is_real=~self._is_resetting,
        )
        self._is_resetting = done & (self._mode is AutoresetMode.NEXT_STEP)
        added = torch.from_numpy(bonus) if torch.is_tensor(rewards) else bonus
        if is_list:
            info = list(map(with_rewards, info, rewards, added))
        else:
            masks = dict.fromkeys(("_extrinsic_reward", "_intrinsic_reward"), done | True)
            info = with_rewards(info, rewards, added) | masks
        return observations, rewards + added, terminated, truncated, info
