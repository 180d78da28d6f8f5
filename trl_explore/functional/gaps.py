"""The time between decisions: checking it, and choosing it."""

import math

import torch
from torch import Tensor

from trl_explore.functional.masks import check_same_shape
from trl_explore.functional.private_ops import assert_on_device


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
