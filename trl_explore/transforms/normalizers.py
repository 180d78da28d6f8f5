"""Ways to bring a bonus, or a task's reward, to a steady scale."""

import torch
from torch import Tensor, nn

from trl_explore.functional.returns import running_returns
from trl_explore.modules.standardizer import RunningMoments

State = dict[str, Tensor]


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


class RewardScale(nn.Module):
    """Divide rewards by the standard deviation of their discounted sums so far.

    The divisor is at least the largest reward over ``most``. So a rare reward is never blown up,
    and none has to be clipped, which would change the task. Until :meth:`update` sees a reward
    that is not zero, nothing changes.

    Args:
        most: the largest size that a reward can have afterwards.
        tasks: with several, row ``i`` of a batch is of task ``i % tasks``, and each has its scale.

    Example:
        >>> scale, rewards = RewardScale(), torch.tensor([[1e4, 3e4]])
        >>> scale.update(rewards, returns=rewards)
        >>> scale(rewards)
        tensor([[1., 3.]])
    """

    largest: Tensor
    factor: Tensor

    def __init__(self, most: float = 10.0, tasks: int = 1) -> None:
        super().__init__()
        self.most, self.moments = most, RunningMoments(shape=(tasks,))
        self.register_buffer("largest", torch.zeros(tasks))
        self.register_buffer("factor", torch.ones(tasks))

    @torch.no_grad()
    def update(self, rewards: Tensor, returns: Tensor) -> None:
        """Take ``[num_envs, T]`` rewards, and their discounted sums since each episode began."""
        tasks = len(self.factor)
        self.moments.update(returns.T.reshape(-1, tasks))
        self.largest.copy_(self.largest.maximum(rewards.T.reshape(-1, tasks).abs().amax(0)))
        divisor = self.moments.std.float().maximum(self.largest / self.most)
        self.factor.copy_(divisor.reciprocal().where(self.largest > 0, 1.0))

    def forward(self, rewards: Tensor) -> Tensor:
        if len(self.factor) == 1:
            return rewards * self.factor
        factors = self.factor.repeat(len(rewards) // len(self.factor))
        return rewards * factors.view(-1, *[1] * (rewards.ndim - 1))
