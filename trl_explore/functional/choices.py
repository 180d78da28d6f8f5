"""Choosing actions from their values. An action valued at ``-inf`` is never chosen."""

import torch
from torch import Tensor


def epsilon_greedy(values: Tensor, epsilon: Tensor | float) -> Tensor:
    """Return the best action, or with chance ``epsilon`` any. Ties are broken at random.

    Args:
        values: ``[..., A]``.
        epsilon: one number, or ``[...]``.

    Example:
        >>> epsilon_greedy(torch.tensor([[1.0, 3.0, -torch.inf]]), 0.0)
        tensor([1])
    """
    explore = torch.rand(values.shape[:-1], device=values.device) < epsilon
    is_best = values == values.amax(-1, keepdim=True)
    candidates = torch.where(explore.unsqueeze(-1), values != -torch.inf, is_best)
    return torch.where(candidates, torch.rand_like(values), -1.0).argmax(-1)


def boltzmann(values: Tensor, temperature: Tensor) -> Tensor:
    """Sample action ``a`` in proportion to ``exp(values[a] / temperature)``.

    It adds Gumbel noise and takes the best, so nothing is exponentiated and 0 is greedy.

    Args:
        values: ``[..., A]``.
        temperature: one number, or ``[...]``. Higher is more random.

    Example:
        >>> boltzmann(torch.tensor([[0.0, 1e6]]), torch.tensor(0.01))
        tensor([1])
    """
    noise = -torch.rand_like(values).clamp(min=1e-20).log().neg().log()
    gaps = values - values.amax(-1, keepdim=True)  # Large values would round the noise away.
    return (gaps + temperature.clamp(min=1e-20).unsqueeze(-1) * noise).argmax(-1)


def only_legal(scores: Tensor, mask: Tensor | None, illegal: float = -torch.inf) -> Tensor:
    """Give the score ``illegal`` to each action that is false in ``mask``.

    A row with no legal action, as in padding, is left as it is.

    Example:
        >>> only_legal(torch.ones(2, 2), torch.tensor([[True, False], [False, False]])).tolist()
        [[1.0, -inf], [1.0, 1.0]]
    """
    if mask is None:
        return scores
    return torch.where(mask | ~mask.any(-1, keepdim=True), scores, illegal)
