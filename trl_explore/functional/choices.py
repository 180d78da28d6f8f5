"""Choosing actions and the gaps between them. An action valued at ``-inf`` is never chosen."""

import math

import torch
from torch import Tensor

from trl_explore.functional.masks import check_same_shape
from trl_explore.functional.private_ops import assert_on_device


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


def check_gaps(gaps: Tensor) -> None:
    """Refuse a negative or non-finite gap in ``[N]`` rows or ``[episodes, steps]``.

    In a compiled graph, and on a GPU, it cannot wait to say where.
    """
    if torch.compiler.is_compiling() or not gaps.is_cpu:
        is_fine = ((gaps >= 0) & (gaps < math.inf)).all()
        return assert_on_device(is_fine, "A gap is negative or not finite.")
    if not gaps.numel():
        return
    least, most = gaps.aminmax()
    if not 0 <= least.item() <= most.item() < math.inf:
        place = (~(gaps.isfinite() & (gaps >= 0))).nonzero()[0].tolist()
        where = "episode {}, step {}".format(*place) if gaps.ndim == 2 else f"row {place[0]}"
        raise ValueError(
            f"The gap of {where} is {gaps[*place].item():g}: it must be finite and not negative."
        )


def best_gap(
    reward: Tensor, value: Tensor, terminal: Tensor, *, gamma: float, least: int
) -> Tensor:
    """Return ``argmax_d r_d + gamma^d V_d``, for ``d`` from ``least`` on.

    A terminal state has no value, and no gap goes on past one that could have been observed.

    Args:
        reward: ``[N, D]``, what a gap of each length earns.
        value: ``[N, D]``, the value of the state after each tick.
        terminal: ``[N, D]``, whether that state is terminal.
        gamma: the discount of one tick.
        least: the shortest gap allowed.

    Example:
        >>> value, never = torch.tensor([[0.0, 8.0, 9.0]]), torch.zeros(1, 3, dtype=torch.bool)
        >>> best_gap(torch.zeros(1, 3), value, never, gamma=0.5, least=1)
        tensor([2])
    """
    check_same_shape(reward=reward, value=value, terminal=terminal)
    ticks = torch.arange(1, reward.shape[1] + 1, device=reward.device)
    score = reward + gamma**ticks * value.where(~terminal, 0.0)
    ends = terminal & (ticks >= least)
    is_allowed = (ticks >= least) & (ends.cumsum(1) == ends)
    return score.where(is_allowed, -math.inf).argmax(1) + 1
