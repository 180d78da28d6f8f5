"""Bounds on mutual information, which self-supervised encoders maximise."""

import torch
from torch import Tensor

from trl_explore.functional.precision import full_precision


def info_nce(queries: Tensor, keys: Tensor, valid: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return each query's loss in picking out its own key by dot product, and whether it does.

    ``loss_i = logsumexp_j(q_i . k_j) - q_i . k_i`` (van den Oord et al. 2018, arXiv:1807.03748).
    Chance is a loss of ``ln N`` and an accuracy of ``1 / N``. Where ``m`` keys tie for the top,
    each counts as ``1 / m`` of a hit.

    Args:
        queries: ``[..., N, D]``. Each entry of the leading dimensions is a problem of its own.
        keys: likewise.
        valid: ``[N]``. Rows that are false are nobody's negatives, and get zeros.

    Example:
        >>> info_nce(torch.zeros(2, 1), torch.zeros(2, 1))
        (tensor([0.6931, 0.6931]), tensor([0.5000, 0.5000]))
    """
    if queries.shape != keys.shape or queries.ndim < 2:
        raise ValueError(f"Expected [..., N, D] twice: {list(queries.shape)}, {list(keys.shape)}.")
    scores = (queries @ keys.mT).to(torch.promote_types(queries.dtype, torch.float32))
    if valid is not None:
        scores = scores.where(valid, -1e30)
    logs = scores.log_softmax(-1)
    own, rivals = logs.diagonal(dim1=-2, dim2=-1), logs.detach()
    best = rivals.amax(-1, keepdim=True)
    # `sign` is 0 at the top and -1 below. Booleans would be slower on a CPU.
    ties = (rivals - best).sign_().sum(-1) + keys.shape[-2]
    hit = (own == best.squeeze(-1)) / ties
    return (-own, hit) if valid is None else ((-own).where(valid, 0.0), hit.where(valid, 0.0))


def cluster_information(first: Tensor, second: Tensor) -> Tensor:
    """Return the mutual information of paired ``[..., N, K]`` soft assignments, in nats.

    The joint distribution is the mean outer product, made symmetric (Ji et al. 2019,
    arXiv:1807.06653). The result has the leading dimensions, and lies in ``[0, ln K]``.

    Example:
        >>> cluster_information(torch.eye(2), torch.eye(2))
        tensor(0.6931)
    """
    with full_precision(first.device):
        dtype = torch.promote_types(first.dtype, torch.float32)
        joint = first.to(dtype).mT @ second.to(dtype)
        joint = joint + joint.mT
        joint = joint / joint.sum((-2, -1), keepdim=True).clamp(min=1e-30)
        return 2 * _entropy(joint.sum(-1)) - _entropy(joint.flatten(-2))


def _entropy(chances: Tensor) -> Tensor:
    return -(chances * chances.clamp(min=2.2e-16).log()).sum(-1)
