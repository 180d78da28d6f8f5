"""The maths of value learning: returns that stop with episodes, their loss, and priorities."""

import torch
from torch import Tensor

from trl_explore.functional.masks import check_same_shape


def n_step_returns(
    reward: Tensor, next_value: Tensor, done: Tensor, terminated: Tensor, *, gamma: float, n: int
) -> Tensor:
    """Return ``G_t = sum_{k<m} gamma^k r_{t+k} + gamma^m V(s_{t+m})``.

    ``m`` is ``n``, or less where the episode or the sequence ends first. A terminated episode
    adds no value; any other end bootstraps from the true next state.

    Args:
        reward: ``[B, T]``.
        next_value: ``[B, T]``, the value of the state that each step led to.
        done: ``[B, T]``, whether the episode ended with this step, for any reason.
        terminated: ``[B, T]``, whether it ended in a terminal state.
        gamma: the discount.
        n: the most rewards to sum before bootstrapping.

    Example:
        >>> ones, no = torch.ones(1, 3), torch.zeros(1, 3, dtype=torch.bool)
        >>> n_step_returns(ones, 8 * ones, no, no, gamma=0.5, n=2)
        tensor([[3.5000, 3.5000, 5.0000]])
    """
    check_same_shape(reward=reward, next_value=next_value, done=done, terminated=terminated)
    if n < 1:
        raise ValueError(f"n must be at least 1, got {n}.")
    one_step = reward + gamma * torch.where(terminated, 0.0, next_value)
    stop = (done | terminated)[:, :-1]
    returns = one_step
    for _ in range(n - 1):
        longer = torch.where(stop, one_step[:, :-1], reward[:, :-1] + gamma * returns[:, 1:])
        returns = torch.cat([longer, one_step[:, -1:]], dim=1)
    return returns


def running_returns(reward: Tensor, starts: Tensor, carried: Tensor, *, gamma: float) -> Tensor:
    """Return the sum of past rewards ``R_t = r_t + gamma R_{t-1}``, restarted at ``starts``.

    Args:
        reward: ``[B, T]``.
        starts: ``[B, T]``, the steps at which the sum restarts from zero.
        carried: ``[B]``, the sum before the first step.
        gamma: the discount.

    Example:
        >>> starts = torch.tensor([[False, False, True]])
        >>> running_returns(torch.ones(1, 3), starts, torch.tensor([4.0]), gamma=0.5)
        tensor([[3.0000, 2.5000, 1.0000]])
    """
    check_same_shape(reward=reward, starts=starts)
    total, decay = reward, gamma * (~starts).to(reward.dtype)
    # Each pass doubles the span that `total` covers, so a graph holds log T passes and not T.
    span = 1
    while span < reward.shape[1]:
        total = total + decay * torch.nn.functional.pad(total[:, :-span], (span, 0))
        decay = decay * torch.nn.functional.pad(decay[:, :-span], (span, 0), value=1.0)
        span *= 2
    return total + decay * carried.unsqueeze(1)


def first_step_return(
    reward: Tensor, discount: Tensor, ends: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Sum each row's discounted rewards, up to its first end or its last step.

    Args:
        reward: ``[B, T]``.
        discount: ``[B, T]``, what each step multiplies all later rewards by.
        ends: ``[B, T]``, whether the sum stops with this step.

    Returns:
        The sum, the discount of the value that follows it, and the last step summed, each ``[B]``.

    Example:
        >>> ends = torch.tensor([[False, True, False]])
        >>> first_step_return(torch.ones(1, 3), torch.full((1, 3), 0.5), ends)
        (tensor([1.5000]), tensor([0.2500]), tensor([1]))
    """
    check_same_shape(reward=reward, discount=discount, ends=ends)
    total, factor, stopped = reward[:, 0], discount[:, 0], ends[:, 0]
    last = torch.zeros_like(total, dtype=torch.long)
    for t in range(1, reward.shape[1]):
        total = torch.where(stopped, total, total + factor * reward[:, t])
        factor = torch.where(stopped, factor, factor * discount[:, t])
        last, stopped = torch.where(stopped, last, t), stopped | ends[:, t]
    return total, factor, last


def lambda_returns(reward: Tensor, next_value: Tensor, discount: Tensor, *, lmbda: float) -> Tensor:
    """Return ``R_t = r_t + d_t ((1 - lambda) V_{t+1} + lambda R_{t+1})``, ending on the last value.

    All three are ``[B, T]``. ``discount`` is zero after a terminal step.

    Example:
        >>> lambda_returns(torch.ones(1, 2), 4 * torch.ones(1, 2), torch.ones(1, 2) / 2, lmbda=0.5)
        tensor([[2.7500, 3.0000]])
    """
    check_same_shape(reward=reward, next_value=next_value, discount=discount)
    fixed, carried = (
        (reward + (1 - lmbda) * discount * next_value).unbind(1),
        (lmbda * discount).unbind(1),
    )
    returns = [next_value[:, -1]]
    for part, share in zip(reversed(fixed), reversed(carried), strict=True):
        returns.append(part + share * returns[-1])
    return torch.stack(returns[:0:-1], dim=1)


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
