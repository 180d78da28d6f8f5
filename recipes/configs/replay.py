"""The keys of Curious Replay."""

from dataclasses import dataclass
from typing import Any

from omegaconf import MISSING

from trl_explore.recipes.configs.common import PrefetchingConfig
from trl_explore.recipes.configs.settings import setting


@dataclass
class CuriousReplayConfig(PrefetchingConfig):
    """A priority is ``count_weight * count_decay^visits + (loss + loss_eps)^loss_exponent``."""

    name: str = MISSING
    count_weight: float = setting(1e4, "curious, count: the weight of few visits", low=0)
    count_decay: float = setting(
        0.7, "curious, count: what a visit multiplies it by", low=0, high=1
    )
    loss_exponent: float = setting(0.7, "curious, adversarial, td: the loss's exponent", low=0)
    loss_eps: float = setting(0.01, "is added to that loss", above=0)
    unseen: float = setting(1e5, "the priority before the first visit", above=0)

    def curiosity(self) -> dict[str, Any]:
        """Return the arguments of a ``CuriousSampler``."""
        keys = ("count_weight", "count_decay", "loss_exponent", "loss_eps", "unseen")
        return {"mode": self.name} | {key: getattr(self, key) for key in keys}
