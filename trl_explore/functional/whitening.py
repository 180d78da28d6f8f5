"""Whitening of a batch of embeddings."""

import torch
from torch import Tensor

from trl_explore.functional.masks import blank
from trl_explore.functional.precision import full_precision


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
