"""Statistics of a batch: whitening, mutual information, and a classifier's metrics."""

import torch
from torch import Tensor

from trl_explore.functional.masks import blank
from trl_explore.functional.ops import full_precision


def whiten(embedding: Tensor, *, ridge: float = 1e-4, valid: Tensor | None = None) -> Tensor:
    """Return ``L^-1 (z - mean)``, where ``L L^T`` is the covariance of the ``[N, D]`` batch.

    ``ridge`` times the mean variance is added to the covariance's diagonal. A batch of low rank
    therefore stays finite, and the result does not depend on the embeddings' scale. The work is
    done in at least float32, also under autocast. Rows that are false in ``valid`` count for
    nothing, and become zeros.

    Example:
        >>> whiten(torch.tensor([[1.0], [3.0], [5.0]]), ridge=0.0).flatten()
        tensor([-1.,  0.,  1.])
    """
    if embedding.ndim != 2 or embedding.shape[0] < 2:
        raise ValueError(f"Expected [N, D] embeddings with N > 1, got {list(embedding.shape)}.")
    with full_precision(embedding.device):
        embedding = embedding.to(torch.promote_types(embedding.dtype, torch.float32))
        count, size = embedding.shape
        rows = count if valid is None else valid.sum().clamp(min=2)
        centred = blank(embedding - blank(embedding, valid).sum(0) / rows, valid)
        covariance = centred.T @ centred / (rows - 1)
        # The constant keeps a batch of identical embeddings, whose variance is zero, finite.
        floor = ridge * covariance.diagonal().mean() + 1e-10
        identity = torch.eye(size, dtype=embedding.dtype, device=embedding.device)
        # Plain `cholesky` reads its status on the host, which a CUDA graph cannot do.
        factor, _ = torch.linalg.cholesky_ex(covariance + floor * identity)
        return torch.linalg.solve_triangular(factor, centred.T, upper=False).T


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


def class_totals(labels: Tensor, weight: Tensor, classes: int) -> Tensor:
    """Return the sum of ``weight`` for each class."""
    return weight.new_zeros(classes).index_add(0, labels.flatten(), weight.flatten())


def balancing_weights(labels: Tensor, counted: Tensor, classes: int) -> Tensor:
    """Weight each counted example by its chance of staying if classes were cut to the rarest.

    With only one class present, all weights are 0.

    Example:
        >>> balancing_weights(torch.tensor([0, 0, 2]), torch.ones(3), classes=3)
        tensor([0.5000, 0.5000, 1.0000])
    """
    totals = class_totals(labels, counted, classes)
    rarest = totals.where(totals > 0, torch.inf).min().clamp(max=labels.numel())
    return counted * rarest / totals[labels].clamp(min=1) * ((totals > 0).sum() > 1)


def macro_f1(predicted: Tensor, labels: Tensor, counted: Tensor, classes: int) -> Tensor:
    """Return the mean F1 of the classes that occur or are predicted among the counted examples.

    Example:
        >>> macro_f1(torch.tensor([0, 0, 0]), torch.tensor([0, 0, 2]), torch.ones(3), classes=3)
        tensor(0.4000)
    """
    hits = class_totals(labels, counted * (predicted == labels), classes)
    both = class_totals(labels, counted, classes) + class_totals(predicted, counted, classes)
    return (2 * hits / both.clamp(min=1)).sum() / (both > 0).sum().clamp(min=1)


def weighted_f1(predicted: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Return the mean of each class's F1, weighted by how often the class occurs.

    Example:
        >>> weighted_f1(torch.tensor([0, 0, 0]), torch.tensor([0, 0, 2]), classes=3)
        tensor(0.5333)
    """
    ones = torch.ones_like(labels, dtype=torch.float32)
    hits = class_totals(labels, ones * (predicted == labels), classes)
    support = class_totals(labels, ones, classes)
    both = support + class_totals(predicted, ones, classes)
    return (support * 2 * hits / both.clamp(min=1)).sum() / len(labels)
