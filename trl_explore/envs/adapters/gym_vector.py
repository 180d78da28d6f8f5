"""A vector env that was made with Gymnasium, as a TorchRL env."""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from trl_explore.envs.adapters.gym_simulators import GymSimulators
from trl_explore.envs.adapters.gym_spaces import SpaceEntries, action_spec_of, own_actions
from trl_explore.envs.adapters.gym_wrappers import time_limit_of
from trl_explore.envs.user.env import UserEnv
from trl_explore.envs.user.simulators import Outcome, Seen, Simulators
from trl_explore.modules.specs import Path


class GymVectorEnv(UserEnv):
    """A :class:`UserEnv` whose observations keep their dtypes, and whose actions keep their units.

    It gives the same transitions under each of Gymnasium's auto-reset modes: an episode's last step
    holds its true last observation, and no step leads into a reset.

    Args:
        env: the vector env. Unless it resets in the same step, it must honour ``reset_mask``.
        **options: others of :class:`UserEnv`, such as ``joint_actions``, ``seed`` and ``device``.

    Example:
        >>> GymVectorEnv.from_id("CartPole-v1", num_envs=2).rollout(5)["observation"].shape
        torch.Size([2, 5, 4])
    """

    def __init__(self, env: VectorEnv | Simulators, **options: Any) -> None:
        simulators = env if isinstance(env, Simulators) else _VectorSimulators(env)
        super().__init__(simulators, read_as="array", rescale_actions=False, **options)

    @classmethod
    def from_id(
        cls, env_id: str, num_envs: int = 1, *, max_steps: int | None = None, **options: Any
    ) -> "GymVectorEnv":
        """Make ``num_envs`` copies of a registered env, or of ``"module:Name-v0"``.

        Observations that are dictionaries or tuples are flattened into one vector, but MiniGrid's
        become its symbolic view. ``max_steps`` replaces the env's own time limit.
        """
        copies = GymSimulators(
            env_id, num_envs, max_steps=max_steps, action_mask=None, flatten=True
        )
        return cls(copies, **options)


def autoreset_mode_of(env: VectorEnv) -> AutoresetMode:
    # Gymnasium writes the mode into a dictionary that all envs of a class share, so that is last.
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    if mode is None:
        raise ValueError(f"{env} does not say when it resets: set its metadata['autoreset_mode'].")
    return AutoresetMode(mode)


def first_env_of(env: Any) -> Any:
    """Return a vector env's first copy, or None if that is not in this process."""
    return next(iter(getattr(env.unwrapped, "envs", ())), None)


class _VectorSimulators(Simulators):
    def __init__(self, env: VectorEnv) -> None:
        self.vector_env, self.num_envs = env, env.num_envs
        self._read = SpaceEntries(env.single_observation_space)
        self.entries, self.left_out = self._read.specs, self._read.left_out
        self.action_spec = action_spec_of(env.single_action_space)
        self.time_limit = (first := first_env_of(env)) and time_limit_of(first)
        self._resets_itself = autoreset_mode_of(env) is AutoresetMode.SAME_STEP
        self._latest: dict[Path, Tensor] = {}

    def seed(self, seed: int) -> None:
        self._pending_seed: int | None = seed
        self._already_reset = np.zeros(self.num_envs, dtype=bool)

    def _seen(self) -> Seen:
        return Seen({path: values.clone() for path, values in self._latest.items()}, None)

    def reset(self, rows: Tensor) -> Seen:
        wanted = rows.numpy() & ~self._already_reset
        if wanted.all():
            seed, self._pending_seed = self._pending_seed, None
            self._latest = self._read.in_batch(self.vector_env.reset(seed=seed)[0])
        elif wanted.any():
            observations = self.vector_env.reset(options={"reset_mask": wanted.copy()})[0]
            before, self._latest = self._latest, self._read.in_batch(observations)
            if not all(x[~wanted].equal(before[path][~wanted]) for path, x in self._latest.items()):
                raise RuntimeError(
                    f"{self.vector_env} ignores reset_mask and restarted other envs too. Wrap "
                    "single envs in SyncVectorEnv, or use autoreset_mode='SameStep'."
                )
        self._already_reset &= ~rows.numpy()
        return self._seen()

    def step(self, action: Tensor) -> Outcome:
        actions = own_actions(self.vector_env.single_action_space, action)
        observations, reward, terminated, truncated, info = self.vector_env.step(actions)
        self._latest = self._read.in_batch(observations)
        self._already_reset, seen = (terminated | truncated) & self._resets_itself, self._seen()
        for row in np.flatnonzero(self._already_reset):
            for path, last in self._read.in_batch(info["final_obs"][row]).items():
                seen.entries[path][row] = last[0]
        columns = (np.array(reward, np.float32), np.array(terminated), np.array(truncated))
        return Outcome(seen, *map(torch.from_numpy, columns))

    def close(self) -> None:
        self.vector_env.close()
