"""Shape checks, and the masks that mark episode boundaries and padding."""

import torch
from torch import Tensor

from trl_explore.functional.nested import Observation, map_entries


def check_same_shape(**tensors: Tensor) -> None:
    """Refuse tensors that would broadcast, as ``[B]`` times ``[B, 1]`` does to ``[B, B]``."""
    first, *others = tensors.values()
    if any(other.shape != first.shape for other in others):
        shapes = ", ".join(f"{name} is {list(value.shape)}" for name, value in tensors.items())
        raise ValueError(f"Expected equal shapes, but {shapes}.")


def select(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """``torch.where`` with a mask that covers the leading dimensions."""
    return torch.where(mask.reshape(mask.shape + (1,) * (chosen.ndim - mask.ndim)), chosen, other)


def blank(value: Tensor, keep: Tensor | None) -> Tensor:
    """Zero ``value`` outside ``keep``. Unlike a product, this also removes NaN."""
    return value if keep is None else select(keep, value, value.new_zeros(()))


def blank_input(value: Observation, keep: Tensor | None) -> Observation:
    """Make a network's input harmless outside ``keep``. Bytes, as in large images, already are."""
    if keep is None:
        return value
    return map_entries(lambda x: x if x.dtype == torch.uint8 else blank(x, keep), value)


def delay(sequence: Tensor, first: Tensor) -> Tensor:
    """Move a ``[B, T, ...]`` sequence one step later, and put ``first`` (``[B, ...]``) in front."""
    return torch.cat([first.unsqueeze(1), sequence[:, :-1]], dim=1)


def episode_starts(done: Tensor, is_init: Tensor | None, valid: Tensor | None) -> Tensor:
    """Mark the ``[B, T]`` steps that must not see the recurrent state of the step before.

    A row's first step is never marked: it begins from its stored state. TorchRL's slice samplers
    set ``is_init`` there even in mid-episode.
    """
    ended = done if valid is None else done | ~valid
    starts = ended[:, :-1] if is_init is None else ended[:, :-1] | is_init[:, 1:]
    return torch.cat([torch.zeros_like(done[:, :1]), starts], dim=1)
