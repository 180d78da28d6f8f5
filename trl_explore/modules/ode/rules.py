"""A task's reward and termination at irregular times: known, or learned from its steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trl_explore.modules.actions import ActionEncoder
from trl_explore.modules.head import mlp
from trl_explore.modules.standardizer import Standardizer


def never(observation: Tensor) -> Tensor:
    return torch.zeros_like(observation[..., 0], dtype=torch.bool)


@dataclass(frozen=True)
class Rules:
    """The parts of a task that are known and not learned. Real and imagined steps share them.

    Attributes:
        reward: maps a batch of ``(observation, action, next_observation, elapsed)`` to ``[N]``
            rewards. ``elapsed`` is ``[N]``.
        terminal: maps a batch of next observations to ``[N]`` booleans.
        gaps: the shortest and longest gap. With two ints, every gap is whole.
        time_limit: the elapsed time at which an episode is truncated.
        odometers: entries of the observation that the reward reads and nothing else depends on,
            such as the distance run. Networks are kept from seeing them.
    """

    reward: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    terminal: Callable[[Tensor], Tensor] = never
    gaps: tuple[float, float] = (1, 1)
    time_limit: float = math.inf
    odometers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not (0 <= self.gaps[0] <= self.gaps[1] < math.inf and self.time_limit > 0):
            raise ValueError(
                f"Need 0 <= shortest <= longest gap and a positive time limit, got {self.gaps} "
                f"and {self.time_limit}."
            )


class OutcomeModel(nn.Module):
    """Predict a step's reward, and whether its next observation is terminal.

    :meth:`reward` and :meth:`terminal` have the signatures that :class:`Rules` needs.

    Args:
        observation_size: the width of an observation.
        actions: encodes the actions.
        hidden_size: the width of each network's two hidden layers.
    """

    def __init__(self, observation_size: int, actions: ActionEncoder, hidden_size: int) -> None:
        super().__init__()
        self.actions, hidden = actions, [hidden_size] * 2
        self.steps, self.rewards = Standardizer(2 * observation_size + 1), Standardizer(1)
        self.reward_head = mlp(self.steps.out_features + actions.out_features, hidden, 1, nn.SiLU)
        self.terminal_head = mlp(observation_size, hidden, 1, nn.SiLU)
        # Until it has seen an ending, it must not imagine one.
        nn.init.constant_(self.terminal_head[-1].bias, -3.0)  # type: ignore[arg-type]

    @staticmethod
    def _joined(before: Tensor, after: Tensor, gap: Tensor) -> Tensor:
        return torch.cat([after, after - before, gap.unsqueeze(-1)], dim=-1)

    def standardize_on(self, before: Tensor, after: Tensor, gap: Tensor, reward: Tensor) -> None:
        """Scale its inputs and its output by these ``N`` real steps, from now on."""
        self.steps.standardize_on(self._joined(before, after, gap))
        self.rewards.standardize_on(reward.unsqueeze(-1))

    def reward(self, before: Tensor, action: Tensor, after: Tensor, gap: Tensor) -> Tensor:
        step = self.steps(self._joined(before, after, gap))
        output = self.reward_head(torch.cat([step, self.actions(action).to(step.dtype)], dim=-1))
        return (self.rewards.mean + self.rewards.std * output).squeeze(-1)

    def terminal_logit(self, after: Tensor) -> Tensor:
        size = after.shape[-1]
        seen = (after - self.steps.mean[:size]) / self.steps.std[:size]
        return self.terminal_head(seen).squeeze(-1)

    def terminal(self, after: Tensor) -> Tensor:
        return self.terminal_logit(after) > 0
