"""Gymnasium's vector envs as TorchRL envs."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_explore.envs.batched import BatchedEnv

if TYPE_CHECKING:
    from gymnasium.vector import VectorEnv


class GymVectorEnv(BatchedEnv):
    """A Gymnasium vector env, with the same transitions under each of its auto-reset modes.

    An episode's last step holds its true last observation, and no step leads into a reset.
    Discrete actions are indices from 0, and continuous ones are clipped to their bounds.
    Observations keep their dtype.

    Args:
        env: the vector env. Unless it resets in the same step, it must honour ``reset_mask``.
        joint_actions: whether a ``MultiDiscrete`` or ``MultiBinary`` action is one index over all
            combinations, as a Q-network needs, or a vector of indices.
        seed: seeds the first reset. By default it comes from torch's generator.
        device: where the tensors go.

    Attributes:
        info: what Gymnasium returned beside the last step.

    Example:
        >>> GymVectorEnv.from_id("CartPole-v1", num_envs=2).rollout(5)["observation"].shape
        torch.Size([2, 5, 4])
    """

    def __init__(
        self,
        env: VectorEnv,
        *,
        joint_actions: bool = True,
        seed: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        from gymnasium.vector import AutoresetMode

        from trl_explore.envs.adapters.gym_spaces import (
            action_spec_and_decoder,
            observation_spec,
            time_limit_of,
        )

        action_spec, self._decode_actions = action_spec_and_decoder(
            env.single_action_space, joint=joint_actions
        )
        spec = observation_spec(env.single_observation_space)
        super().__init__(env.num_envs, spec, action_spec, device)
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        if mode is None:
            raise ValueError(
                f"{env} does not say how it resets. Set its metadata['autoreset_mode']."
            )
        self.vector_env, self._dtype = env, spec.dtype
        if singles := getattr(env.unwrapped, "envs", None):
            self.time_limit = time_limit_of(singles[0])
        self._resets_itself = AutoresetMode(mode) == AutoresetMode.SAME_STEP
        self._already_reset = np.zeros(env.num_envs, dtype=bool)
        self._observation = np.empty(0)
        self.info: dict[str, Any] = {}
        self._set_seed(seed)

    @classmethod
    def from_id(
        cls,
        env_id: str,
        num_envs: int = 1,
        *,
        max_steps: int | None = None,
        fallback_max_steps: int | None = None,
        render: bool = False,
        joint_actions: bool = True,
        seed: int | None = None,
        device: torch.device | str = "cpu",
    ) -> Self:
        """Make ``num_envs`` copies of a registered env, or of ``"module:Name-v0"``.

        Observations that are dictionaries or tuples are flattened into one vector, but MiniGrid's
        become its symbolic view. ``max_steps`` replaces the env's own time limit, and
        ``fallback_max_steps`` applies if it has none. ``render`` lets :meth:`draw` work.
        """
        import gymnasium

        from trl_explore.envs.adapters.gym_spaces import make_single

        make = functools.partial(make_single, env_id, max_steps, fallback_max_steps)
        makers = [functools.partial(make, render=render and i == 0) for i in range(num_envs)]
        vector_env = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode="Disabled")
        return cls(vector_env, joint_actions=joint_actions, seed=seed, device=device)

    def _set_seed(self, seed: int | None) -> None:
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        # Gymnasium gives env i the seed plus i, so seeds 0 and 1 would share all envs but one.
        self._pending_seed: int | None = int(np.random.SeedSequence(seed).generate_state(1)[0] >> 2)

    def _reset_simulators(self, rows: np.ndarray) -> dict[str, Any]:
        """Reset the envs in ``rows``, and return Gymnasium's info."""
        if rows.all():
            observation, info = self.vector_env.reset(seed=self._pending_seed)
            self._pending_seed = None
        else:
            observation, info = self.vector_env.reset(options={"reset_mask": rows.copy()})
            if not np.array_equal(observation[~rows], self._observation[~rows], equal_nan=True):
                raise RuntimeError(
                    f"{self.vector_env} ignores reset_mask and restarted other envs too. Wrap "
                    "single envs in SyncVectorEnv, or use autoreset_mode='SameStep'."
                )
        self._observation = np.array(observation)
        return info

    def _reset(self, tensordict: TensorDictBase | None = None, **options: object) -> TensorDictBase:
        if tensordict is None or tensordict.get("_reset", None) is None:
            self._already_reset[:] = False  # A plain `reset()` always begins anew.
        return super()._reset(tensordict, **options)

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        wanted = self.on_the_host(rows).numpy()
        needed = wanted & ~self._already_reset
        if needed.any():
            self._reset_simulators(needed)
        self._already_reset &= ~wanted
        return {"observation": torch.tensor(self._observation).to(self.device, self._dtype)}

    def _step_simulators(self, tensordict: TensorDictBase) -> tuple[Any, ...]:
        """Return the true next observation, reward, terminated, truncated and info, in NumPy."""
        if (active := tensordict.get("_step", None)) is not None and not active.all():
            raise NotImplementedError(
                "A Gymnasium vector env steps all its copies together, so break_when_all_done "
                "cannot work. Use break_when_any_done=False, or trl_explore.runs.evaluate."
            )
        actions = self._decode_actions(tensordict.get("action").detach().cpu().numpy())
        observation, reward, terminated, truncated, info = self.vector_env.step(actions)
        self._observation = observation = np.array(observation)
        self.info = info
        if self._resets_itself:
            self._already_reset = terminated | truncated
            observation = observation.copy()
            for row in np.flatnonzero(self._already_reset):
                observation[row] = info["final_obs"][row]
        return observation, reward, terminated, truncated, info

    def _pack(
        self, observation: Any, reward: Any, terminated: Any, truncated: Any, **more: Any
    ) -> TensorDictBase:
        # Shaped in NumPy, whose small operations cost a fifth of torch's.
        flags = np.array([terminated, truncated, terminated | truncated], dtype=bool)[..., None]
        arrays = dict(zip(("terminated", "truncated", "done"), flags, strict=True))
        arrays["reward"] = np.array(reward, dtype=np.float32)[:, None]
        arrays |= {name: np.array(column)[:, None] for name, column in more.items()}
        values = {name: torch.from_numpy(array) for name, array in arrays.items()}
        values["observation"] = torch.from_numpy(np.array(observation)).to(self._dtype)
        return self._on_the_device(values)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._pack(*self._step_simulators(tensordict)[:4])

    @functools.cached_property
    def _survives_pickling(self) -> bool:
        from trl_explore.envs.adapters.gym_pickling import survives_pickling

        return survives_pickling(self.vector_env)

    def snapshot(self) -> dict[str, Any] | None:
        """Pickle the simulators, if a trial shows that their copies go on as they would."""
        from trl_explore.envs.adapters.gym_pickling import pickled

        state = (self.vector_env, self._observation, self._already_reset, self._pending_seed)
        data = pickled(state) if self._survives_pickling else None
        return None if data is None else {"pickle": data}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        """Unpickle the simulators, without running any code from the snapshot."""
        from trl_explore.envs.adapters.gym_pickling import unpickled

        state = unpickled(snapshot["pickle"], self.vector_env)
        if state is not None:
            self.vector_env.close()
            self.vector_env, self._observation, self._already_reset, self._pending_seed = state
        return state is not None

    def draw(self) -> np.ndarray | None:
        from gymnasium.error import DependencyNotInstalled

        singles = getattr(self.vector_env.unwrapped, "envs", None)
        if not singles or singles[0].render_mode != "rgb_array":
            return None
        try:
            return singles[0].render()
        except DependencyNotInstalled:
            return None

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.vector_env.close()
        super().close(raise_if_closed=raise_if_closed)
