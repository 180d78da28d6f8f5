"""E3B's elliptical distances, for whole sequences at once."""

import torch
from torch import Tensor

_BLOCK = 64  # The cost of a block grows with the cube of its steps.


def elliptical_distances(
    inverse: Tensor, embeddings: Tensor, starts: Tensor | None, *, ridge: float
) -> Tensor:
    """Return ``z^T C^-1 z``, where ``C = ridge I + sum z z^T`` over the episode's earlier steps.

    Args:
        inverse: ``[B, D, D]``, each row's ``C^-1`` so far. It is left as after the last step.
        embeddings: ``[B, T, D]``.
        starts: ``[B, T]``, the steps that begin an episode. None if none do.
        ridge: ``C`` at an episode's start is this times the identity.

    Example:
        >>> inverse = torch.eye(1, dtype=torch.float64).unsqueeze(0)
        >>> elliptical_distances(inverse, torch.ones(1, 4, 1), None, ridge=1.0)
        tensor([[1.0000, 0.5000, 0.3333, 0.2500]])
    """
    z = embeddings.to(inverse.dtype)
    if starts is None and z.shape[1] == 1:  # Sherman and Morrison's rank-one update.
        solved = z @ inverse
        distance = (solved * z).sum(-1)
        inverse.sub_((solved / (1 + distance.unsqueeze(-1))).mT * solved)
        return distance.float()
    starts = torch.zeros_like(z[..., 0], dtype=torch.bool) if starts is None else starts
    blocks = zip(z.split(_BLOCK, dim=1), starts.split(_BLOCK, dim=1), strict=True)
    return torch.cat([_block(inverse, *block, ridge) for block in blocks], dim=1).float()


def _block(inverse: Tensor, z: Tensor, starts: Tensor, ridge: float) -> Tensor:
    """Make T rank-one updates at once: they are the steps of factorising ``I + Z C^-1 Z^T``."""
    episodes = starts.cumsum(1)
    solved = torch.where((episodes == 0).unsqueeze(-1), z @ inverse, z / ridge)
    gram = (solved @ z.mT) * (episodes.unsqueeze(1) == episodes.unsqueeze(2))
    eye = torch.eye(max(z.shape[1:]), dtype=z.dtype, device=z.device)
    steps, size = z.shape[1:]
    factor = torch.linalg.cholesky_ex(gram + eye[:steps, :steps]).L
    last = solved * (episodes == episodes[:, -1:]).unsqueeze(-1)
    updates = torch.linalg.solve_triangular(factor, last, upper=False)
    start = torch.where((episodes[:, -1] == 0).view(-1, 1, 1), inverse, eye[:size, :size] / ridge)
    inverse.copy_(torch.baddbmm(start, updates.mT, updates, alpha=-1))
    return (factor.diagonal(dim1=1, dim2=2).square() - 1).clamp(min=0)
