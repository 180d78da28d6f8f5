"""The base of envs whose whole state is a few tensors."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import TensorSpec

from trl_explore.envs.batched import BatchedEnv
from trl_explore.functional.masks import select


class TensorEnv(BatchedEnv):
    """A batched env with its own generator, which can be paused, saved and restored.

    A subclass writes :meth:`_first_states`, :meth:`_observe`, and a ``_step`` that calls
    :meth:`_advance`.

    Attributes:
        states: each part of the state, with a row for each env. They are replaced, never changed.
    """

    def __init__(
        self,
        num_envs: int,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        seed: int | None,
        device: torch.device | str,
    ) -> None:
        super().__init__(num_envs, observation_spec, action_spec, device)
        self.states: dict[str, Tensor] = {}
        self._set_seed(seed)

    def _first_states(self) -> dict[str, Tensor]:
        """Sample a start for every env."""
        raise NotImplementedError

    def _observe(self) -> Tensor:
        raise NotImplementedError

    def _set_seed(self, seed: int | None) -> None:
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        self._generator = torch.Generator().manual_seed(seed)

    def _uniform(self, *shape: int) -> Tensor:
        """Sample ``[num_envs, *shape]`` numbers in [0, 1), the same on any device."""
        return torch.rand(self.num_envs, *shape, generator=self._generator).to(self.device)

    def _replace(self, rows: Tensor | None, new: dict[str, Tensor]) -> None:
        if rows is not None and self.states:
            new = {name: select(rows.flatten(), x, self.states[name]) for name, x in new.items()}
        self.states = self.states | new

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        self._replace(rows, self._first_states())
        return {"observation": self._observe()}

    def _advance(self, tensordict: TensorDictBase, **new: Tensor) -> None:
        """Take the new state, except in envs that TorchRL has paused through ``"_step"``."""
        self._replace(tensordict.get("_step", None), new)

    def snapshot(self) -> dict[str, Any]:
        return {"states": dict(self.states), "generator": self._generator.get_state()}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        self.states = {name: x.to(self.device, copy=True) for name, x in snapshot["states"].items()}
        self._generator.set_state(snapshot["generator"].clone())
        return True
