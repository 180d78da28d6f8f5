"""Ways to bring a bonus to a steady scale."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from trl_explore.functional.masks import blank
from trl_explore.functional.returns import running_returns

State = dict[str, Tensor]


class RunningMoments(nn.Module):
    """The mean and standard deviation of a stream of numbers, kept in float64.

    Args:
        momentum: the weight that earlier batches keep at each update. With 1, every number ever
            seen counts equally. The first batch is not biased towards the start values, 0 and 1.
        shape: the shape of one sample, whose entries each get their own moments.

    Example:
        >>> moments = RunningMoments()
        >>> moments.update(torch.tensor([1.0, 5.0]))
        >>> moments.mean.item(), moments.std.item()
        (3.0, 2.0)
    """

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, momentum: float = 1.0, shape: Sequence[int] = ()) -> None:
        super().__init__()
        if not 0 <= momentum <= 1:
            raise ValueError(f"momentum must lie between 0 and 1, got {momentum}.")
        self.momentum, self.shape = momentum, tuple(shape)
        # Not 0-dimensional: `torch.compile` takes such a float64 for a plain number, and silently
        # drops in-place changes to it.
        for name, size in (("count", ()), ("mean", shape), ("variance", shape)):
            self.register_buffer(name, torch.empty(tuple(size) or 1, dtype=torch.float64))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.count.zero_()
        self.mean.zero_()
        self.variance.fill_(1)

    def _apply(self, function: Any, recurse: bool = True) -> Self:
        """Follow a move or ``share_memory()``, but stay in float64."""

        def keep_dtype(value: Tensor) -> Tensor:
            moved = function(value)
            return moved if moved.dtype == value.dtype else value.to(moved.device)

        return super()._apply(keep_dtype, recurse)

    @property
    def std(self) -> Tensor:
        return self.variance.sqrt()

    def update(self, values: Tensor, valid: Tensor | None = None) -> None:
        """Take in ``values``, or those of them that are ``valid``."""
        values = values.detach().reshape(-1, *self.shape)
        # A batch of images is too large to double. Its own moments need no more than float32.
        values = values.float() if values.dtype == torch.uint8 else values.double()
        valid = None if valid is None else valid.flatten()
        added = (self.count.new_ones(len(values)) if valid is None else valid.double()).sum()
        mean = blank(values, valid).sum(0) / added.clamp(min=1)
        variance = blank(values - mean, valid).square().sum(0) / added.clamp(min=1)
        count = torch.where(added > 0, self.momentum * self.count + added, self.count)
        share, shift = added / count.clamp(min=1), mean - self.mean
        self.variance.copy_((1 - share) * (self.variance + share * shift**2) + share * variance)
        self.mean.add_(share * shift)
        self.count.copy_(count)


class RewardNormalizer(nn.Module):
    """The interface of a normaliser. This base class leaves rewards as they are."""

    def initial_state(self) -> State:
        """Return what one env carries from step to step, as it is at an episode's start."""
        return {}

    def forward(
        self, reward: Tensor, state: State, starts: Tensor, valid: Tensor | None, *, update: bool
    ) -> tuple[Tensor, State]:
        """Return the normalised rewards, and the carried state after each step.

        Args:
            reward: ``[B, T]``.
            state: what each row carried before its first step.
            starts: ``[B, T]``, the first step of each episode.
            valid: ``[B, T]``, false in padding. None if there is no padding.
            update: whether the statistics take in this batch before they are applied.
        """
        return reward, {}


class MeanStdNormalizer(RewardNormalizer):
    """Return ``(r - mean) / std``, with the moments of the rewards so far.

    Unlike in arXiv:2010.02302, the spread includes that between batches, so batches of one work.

    Args:
        momentum: as in :class:`RunningMoments`.
        center: whether to subtract the mean. If not, the spread of ``n`` rewards counts as at least
            ``|mean| / sqrt(n)``, since the first few may agree by chance.
        min_std: below this spread, as after a single sample, nothing is divided.
    """

    def __init__(
        self, momentum: float = 1.0, *, center: bool = True, min_std: float = 1e-6
    ) -> None:
        super().__init__()
        self.moments, self.center, self.min_std = RunningMoments(momentum), center, min_std

    def forward(
        self, reward: Tensor, state: State, starts: Tensor, valid: Tensor | None, *, update: bool
    ) -> tuple[Tensor, State]:
        if update:
            self.moments.update(reward, valid)
        mean, std = self.moments.mean, self.moments.std
        if self.center:
            reward = reward - mean.to(reward.dtype)
        else:
            least = mean.abs() / self.moments.count.clamp(min=1).sqrt()
            std = torch.where(std > self.min_std, std.maximum(least), std)
        return _divide(reward, std, self.min_std), {}


class ReturnNormalizer(RewardNormalizer):
    """Divide by the standard deviation of each env's discounted reward sum (arXiv:1810.12894).

    The sum runs along time, restarts with each episode, and travels in the TensorDict. The
    statistics therefore do not depend on the order of the envs, or on how time is cut into batches.

    Args:
        gamma: the discount of the sum.
        momentum: as in :class:`RunningMoments`.
        min_std: below this spread, as after a single sample, nothing is divided.
    """

    def __init__(
        self, gamma: float = 0.99, momentum: float = 1.0, *, min_std: float = 1e-6
    ) -> None:
        super().__init__()
        self.moments, self.gamma, self.min_std = RunningMoments(momentum), gamma, min_std

    def initial_state(self) -> State:
        return {"return": torch.zeros(1, device=self.moments.mean.device)}

    def forward(
        self, reward: Tensor, state: State, starts: Tensor, valid: Tensor | None, *, update: bool
    ) -> tuple[Tensor, State]:
        returns = running_returns(reward, starts, state["return"].squeeze(-1), gamma=self.gamma)
        if update:
            self.moments.update(returns, valid)
        return _divide(reward, self.moments.std, self.min_std), {"return": returns.unsqueeze(-1)}


def _divide(reward: Tensor, std: Tensor, min_std: float) -> Tensor:
    """Divide only by a real spread: a floor would turn a constant reward into a huge one."""
    return reward / torch.where(std > min_std, std, 1.0).to(reward.dtype)
