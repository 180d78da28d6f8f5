"""Keeping a task's costs from ending the search for its reward."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_explore.runs import ramp


class CostWeight:
    """Lower the weight of a task's reward until it has once been positive.

    A normalised step cost is as large as any reward, and teaches the agent to do nothing before the
    bonus has led it anywhere. Some tasks have only costs, so the weight does not stay low: it rises
    geometrically during the second quarter of the run.

    A cost that follows the state, as a distance does, is guidance and keeps its weight. Under the
    untrained policy it is correlated from step to step, whereas a constant cost or an action's cost
    is not. So the weight is at least the square of that correlation in the first rollout.

    Args:
        weight: the task's weight in a ``MixRewards``. It is changed in place.
        first: what multiplies it at first.

    Attributes:
        earned: the share of its weight that the task has whatever the time. Save it with the run.
    """

    def __init__(self, weight: Tensor, first: float) -> None:
        self._weight, self._full, self._first = weight, weight.clone(), first
        self.earned = torch.full_like(weight, torch.nan)

    def update(self, rollout: TensorDictBase, fraction_done: float) -> None:
        rewards = rollout["next", "reward"].float()
        earned = self.earned.where(~self.earned.isnan(), _smoothness(rewards))
        self.earned.copy_(earned.where((rewards <= 0).all(), 1.0))
        scheduled = self._first ** ramp(1, 0, 4 * fraction_done - 1)
        self._weight.copy_(self._full * self.earned.clamp(min=scheduled))


def _smoothness(rewards: Tensor) -> Tensor:
    """Return the squared correlation of ``[B, T, 1]`` rewards with the next, or 0 if they agree."""
    apart = rewards - rewards[0, 0]  # A constant then leaves no rounding error.
    apart = apart - apart.mean()
    correlation = (apart[:, 1:] * apart[:, :-1]).mean() / apart.square().mean()
    return correlation.nan_to_num(0).clamp(0, 1).square()
