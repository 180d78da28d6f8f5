"""From a policy's actions to those of a Gymnasium space, which may be a Dict or a Tuple."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torchrl.data import Bounded, MultiCategorical, TensorSpec

from trl_explore.envs.adapters.gym_spaces import (
    leaves_of,
    spec_of,
    start_of,
    stored_space,
    unreadable,
)
from trl_explore.envs.user.actions import ActionParts
from trl_explore.modules.specs import Path

_MOST_CHOICES, _MOST_ACTIONS = 1024, 2**24


class SpaceActions(ActionParts):
    """The actions of one env's space."""

    def __init__(self, space: spaces.Space) -> None:
        self.space, self._spaces = space, {leaf.path: leaf.space for leaf in leaves_of(space)}
        if not self._spaces:
            raise ValueError(f"The action space {space} is empty.")
        super().__init__({path: _spec_of(own) for path, own in self._spaces.items()})
        # A part's form of action 0 gives its shape, its dtype, and where its choices start.
        zeros = self.split(self.spec.zero([1]))
        self._zeros = {x: torch.tensor(_as_array(self._spaces[x], y)[0]) for x, y in zeros.items()}

    def for_each(self, actions: Tensor) -> Any:
        """Return a sequence with each copy's action."""
        parts = self._arrays(actions)
        if () in parts:
            return parts[()]
        rows = (dict(zip(parts, own, strict=True)) for own in zip(*parts.values(), strict=True))
        return [self._nested(row.__getitem__) for row in rows]

    def for_all(self, actions: Tensor, *, as_tensors: bool = False) -> Any:
        """Return the actions of all copies, stacked as a vector env takes them."""
        return self._nested((self.tensors if as_tensors else self._arrays)(actions).__getitem__)

    def for_one(self, action: Tensor) -> Any:
        """Return the action of one copy, given as ``[1, ...]``, with an index as an ``int``."""
        parts = self._arrays(action)
        is_index = {path: isinstance(x, spaces.Discrete) for path, x in self._spaces.items()}
        return self._nested(lambda x: (int if is_index[x] else np.asarray)(parts[x][0]))

    def tensors(self, actions: Tensor) -> dict[Path, Tensor]:
        """Return each part in the env's own form, on the device that it came from."""
        parts = {}
        for path, part in self.split(actions).items():
            zero = self._zeros[path].to(part.device)
            part = part.reshape(-1, *zero.shape).to(zero.dtype)
            parts[path] = part if zero.is_floating_point() else part + zero
        return parts

    def _arrays(self, actions: Tensor) -> dict[Path, np.ndarray]:
        return {path: _as_array(self._spaces[path], x) for path, x in self.split(actions).items()}

    def _nested(self, value_of: Callable[[Path], Any], space: Any = None, path: Path = ()) -> Any:
        space = self.space if space is None else space
        if not isinstance(space, spaces.Dict | spaces.Tuple):
            return value_of(path)
        items = space.items() if isinstance(space, Mapping) else enumerate(space)
        parts = {key: self._nested(value_of, x, (*path, str(key) or "_")) for key, x in items}
        return parts if isinstance(space, Mapping) else tuple(parts.values())


def _spec_of(space: Any) -> TensorSpec:
    """Return one part's action as indices from 0, or as a vector of floats."""
    if (kind := unreadable(space)) not in (None, "empty"):
        raise ValueError(f"Actions in {space} are not supported. Use Discrete and Box spaces.")
    if kind:
        raise ValueError(f"The action space {space} is empty.")
    if isinstance(space, spaces.Discrete):
        if space.n > _MOST_ACTIONS:
            raise ValueError(f"The action space {space} has too many actions to score each.")
        return spec_of(space)
    box = stored_space(space)
    if np.issubdtype(space.dtype, np.floating):
        low, high = (torch.tensor(x.flatten()).float() for x in (box.low, box.high))
        return Bounded(low, high, low.shape)
    counts = box.high.astype(float) - box.low + 1
    if isinstance(space, spaces.Box) and not counts.max() <= _MOST_CHOICES:
        raise ValueError(
            f"The action space {space} has over {_MOST_CHOICES} integers to choose from: declare "
            "it as floats, and round them in the env."
        )
    return MultiCategorical(counts.flatten().astype(np.int64).tolist())


def _as_array(space: Any, actions: Tensor) -> np.ndarray:
    """Return a batch of actions of :func:`_spec_of` as the env takes them."""
    values = actions.cpu().numpy().reshape(-1, *space.shape)
    if space.dtype.kind == "f":  # float32 may have rounded a bound outwards.
        return values.astype(space.dtype).clip(space.low, space.high)
    first = space.low if isinstance(space, spaces.Box) else start_of(space)
    return (values + first).astype(space.dtype)
