"""Models of the gap that follows a decision."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from trl_explore.modules.head import mlp


class UniformTimer(nn.Module):
    """Sample gaps uniformly from a range, whatever the state. It has no weights.

    Args:
        gaps: the shortest and longest gap. With two ints, whole gaps are sampled.
        pick: ``"random"``, or always the ``"min"``, the ``"max"``, the ``"mid"`` or this number.

    Example:
        >>> UniformTimer((1, 4), pick="mid")(torch.zeros(2, 5))
        tensor([2.5000, 2.5000])
    """

    def __init__(
        self,
        gaps: tuple[float, float],
        pick: Literal["random", "min", "max", "mid"] | float = "random",
    ) -> None:
        super().__init__()
        self.low, self.high = gaps
        self.is_whole = all(isinstance(gap, int) for gap in gaps)
        named = {"random": None, "min": self.low, "max": self.high, "mid": sum(gaps) / 2}
        if pick not in named if isinstance(pick, str) else not pick >= 0:
            raise ValueError(f"pick must be one of {', '.join(named)} or a gap, got {pick!r}.")
        self.constant = named[pick] if isinstance(pick, str) else pick

    def forward(self, features: Tensor) -> Tensor:
        """Return a gap for each row of ``[..., F]`` features."""
        like = features[..., 0].float()
        if self.constant is not None:
            return torch.full_like(like, self.constant)
        if self.is_whole:
            return torch.randint_like(like, int(self.low), int(self.high) + 1)
        return self.low + (self.high - self.low) * torch.rand_like(like)

    def loss(self, features: Tensor, gap: Tensor) -> Tensor | None:
        """Return the loss on each true gap, if there is anything to learn."""
        return None


class EmpiricalTimer(UniformTimer):
    """Sample gaps as often as they have occurred, whatever the state. It needs no range.

    Example:
        >>> EmpiricalTimer().fit_to(torch.tensor([2.5, 2.5]))(torch.zeros(2, 5))
        tensor([2.5000, 2.5000])
    """

    quantiles: Tensor

    def __init__(self, quantiles: int = 256) -> None:
        super().__init__((0.0, math.inf))
        self.register_buffer("quantiles", torch.ones(quantiles))

    def fit_to(self, gaps: Tensor) -> "EmpiricalTimer":
        count = len(self.quantiles)
        places = (2 * torch.arange(count) + 1) * gaps.numel() // (2 * count)
        self.quantiles.copy_(gaps.flatten().sort().values[places])
        return self

    def forward(self, features: Tensor) -> Tensor:
        chosen = torch.randint(len(self.quantiles), features.shape[:-1], device=features.device)
        return self.quantiles[chosen]


class LearnedTimer(UniformTimer):
    """Predict the gap from the observation, the action and the latent before the update.

    Whole gaps are classes, learned by cross-entropy and sampled, so that random gaps stay random.
    Real ones are regressed in multiples of ``unit``, and clamped to the range.
    """

    unit: Tensor

    def __init__(self, in_features: int, gaps: tuple[float, float], hidden_size: int = 20) -> None:
        super().__init__(gaps)
        outputs = int(self.high - self.low) + 1 if self.is_whole else 1
        self.network = mlp(in_features, [hidden_size], outputs, nn.Tanh)
        self.register_buffer("unit", torch.ones(1), persistent=False)  # The model sets it.

    def forward(self, features: Tensor) -> Tensor:
        output = self.network(features).float()
        if not self.is_whole:
            return (output * self.unit).squeeze(-1).clamp(self.low, self.high)
        noise = torch.rand_like(output).clamp(min=1e-20).log().neg().log()
        return (output - noise).argmax(-1).float() + self.low

    def loss(self, features: Tensor, gap: Tensor) -> Tensor:
        output = self.network(features).float()
        if not self.is_whole:
            return (output.squeeze(-1) - gap / self.unit).square()
        chosen = (gap.round().clamp(self.low, self.high) - self.low).long()
        return -output.log_softmax(-1).gather(-1, chosen.unsqueeze(-1)).squeeze(-1)
