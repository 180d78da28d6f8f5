"""Replay priorities and the weights that undo their bias."""

import torch
from torch import Tensor

from trl_explore.functional.masks import check_same_shape


def sequence_priority(td_error: Tensor, valid: Tensor, *, max_weight: float = 0.9) -> Tensor:
    """Return ``w max_t |delta_t| + (1 - w) mean_t |delta_t|`` over the valid steps.

    Args:
        td_error: ``[B, T]``.
        valid: ``[B, T]``, false in padding.
        max_weight: ``w``.

    Example:
        >>> sequence_priority(torch.tensor([[1.0, -3.0, 9.0]]), torch.tensor([[True, True, False]]))
        tensor([2.9000])
    """
    check_same_shape(td_error=td_error, valid=valid)
    size = torch.where(valid, td_error.abs(), 0.0)
    mean = size.sum(1) / valid.sum(1).clamp(min=1)
    return max_weight * size.amax(1) + (1 - max_weight) * mean


def importance_weights(probability: Tensor, *, beta: float | Tensor) -> Tensor:
    """Return ``P_i^-beta``, divided by the largest in the batch.

    ``probability`` (``[B]``) need only be proportional to the chance of each draw.

    Example:
        >>> importance_weights(torch.tensor([1.0, 4.0]), beta=0.5)
        tensor([1.0000, 0.5000])
    """
    return (probability.min() / probability) ** beta
