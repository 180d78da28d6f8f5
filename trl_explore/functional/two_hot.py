"""The cross-entropy to a two-hot target, in a form that compiles well."""

import torch
from torch import Tensor


def two_hot_loss(logits: Tensor, value: Tensor, bins: Tensor) -> Tensor:
    """Equal to TorchRL's ``SymExpTwoHot.loss``, for ``[N, K]`` logits and ``[N]`` values.

    Each bin's weight is a tent over its neighbours, so the whole loss is one fused pass. Given
    ``[M, N]`` values, it is the sum of the losses to each of the ``M``.

    Example:
        >>> two_hot_loss(torch.tensor([[1.0, 3.0]]).log(), torch.ones(1), torch.tensor([0.0, 2.0]))
        tensor([0.8370])
    """
    value, widths = value.clamp(bins[0], bins[-1]).unsqueeze(-1), bins.diff()
    below, above = torch.cat([widths[:1], widths]), torch.cat([widths, widths[-1:]])
    weight = (1 + ((value - bins) / below).minimum((bins - value) / above)).clamp(min=0)
    weight = weight.sum(0) if weight.ndim > logits.ndim else weight
    return -(weight * logits.log_softmax(-1)).sum(-1)
