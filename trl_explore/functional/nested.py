"""Observations that are one tensor, or a TensorDict of several."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

Observation = Any
"""A tensor, or a TensorDict whose batch size is the tensors' leading dimensions."""


def entry_at(observation: Observation, path: tuple[str, ...]) -> Observation:
    """Return the entry at a nested key, or for ``()`` the whole observation."""
    return observation[path] if path else observation


def map_entries(function: Callable[[Tensor], Tensor], observation: Observation) -> Observation:
    """Apply a function that keeps the leading dimensions to each tensor of an observation."""
    if not isinstance(observation, TensorDictBase):
        return function(observation)
    entries = {name: map_entries(function, entry) for name, entry in observation.items()}
    return TensorDict(entries, observation.batch_size)


def tensors_in(observation: Observation) -> list[Tensor]:
    """Return an observation's tensors, in the order of their names.

    Example:
        >>> tensors_in(TensorDict(b=torch.tensor(2), a={"c": torch.tensor(1)}))
        [tensor(1), tensor(2)]
    """
    if not isinstance(observation, TensorDictBase):
        return [observation]
    return [x for name in sorted(observation.keys()) for x in tensors_in(observation.get(name))]


def leaves(batch: TensorDictBase, prefix: tuple[str, ...] = ()) -> dict[Any, Tensor]:
    """Return a batch's tensors by their keys, as ``items(True, True)`` does at more cost."""
    found: dict[Any, Tensor] = {}
    for key, value in batch.items():
        if isinstance(value, torch.Tensor):
            found[(*prefix, key) if prefix else key] = value
        else:
            found |= leaves(value, (*prefix, key))
    return found


def with_tensors(like: Observation, tensors: Iterable[Tensor]) -> Observation:
    """Return an observation of ``like``'s structure, from what :func:`tensors_in` would list."""
    tensors = iter(tensors)
    if not isinstance(like, TensorDictBase):
        return next(tensors)
    entries = {name: with_tensors(like.get(name), tensors) for name in sorted(like.keys())}
    return TensorDict(entries, like.batch_size)
