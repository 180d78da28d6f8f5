"""Ways to bring a bonus to a steady scale."""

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

    Example:
        >>> moments = RunningMoments()
        >>> moments.update(torch.tensor([1.0, 5.0]))
        >>> moments.mean.item(), moments.std.item()
        (3.0, 2.0)
    """

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, momentum: float = 1.0) -> None:
        super().__init__()
        if not 0 <= momentum <= 1:
            raise ValueError(f"momentum must lie between 0 and 1, got {momentum}.")
        self.momentum = momentum
        # Not 0-dimensional: `torch.compile` takes such a float64 for a plain number, and silently
        # drops in-place changes to it.
        for name, start in (("count", 0.0), ("mean", 0.0), ("variance", 1.0)):
            self.register_buffer(name, torch.tensor([start], dtype=torch.float64))

    @property
    def std(self) -> Tensor:
        return self.variance.sqrt()

    def update(self, values: Tensor, valid: Tensor | None = None) -> None:
        """Take in ``values``, or those of them that are ``valid``."""
        values = values.detach().double()
        added = (torch.ones_like(values) if valid is None else valid.double()).sum()
        mean = blank(values, valid).sum() / added.clamp(min=1)
        variance = blank(values - mean, valid).square().sum() / added.clamp(min=1)
        count = self.momentum * self.count + added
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
        center: whether to subtract the mean.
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
        if self.center:
            reward = reward - self.moments.mean.to(reward.dtype)
        return _divide(reward, self.moments.std, self.min_std), {}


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
