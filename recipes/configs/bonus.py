"""The keys of ``bonus=``."""

import math
from dataclasses import dataclass
from typing import Any

from omegaconf import MISSING

from trl_explore.recipes.configs.common import NATURE_CNN
from trl_explore.recipes.configs.settings import Count, count, setting
from trl_explore.runs import SettingError

BONUSES = (
    "lwm",
    "rnd",
    "ride",
    "icm",
    "noveld",
    "e3b",
    "disagreement",
    "cpc",
    "ode",
    "count",
    "influence",
)


@dataclass
class BonusConfig:
    """Every choice has the same keys, so one sweep can hold several methods and their control."""

    name: str = MISSING
    scale: float = setting(1.0, "multiplies the normalised bonus")
    plus: Any = setting(None, "more bonuses and their scales, such as {count:0.01,e3b:0.1}")
    normalizer: str = setting(
        "auto",
        "auto is each bonus's own",
        choices=("auto", "none", "std", "mean_std", "return"),
    )
    momentum: float = setting(0.99, "of the normaliser's statistics; 1: all history", low=0, high=1)
    clip: float | None = setting(None, "bound on the normalised bonus", above=0)
    lr: float = setting(5e-4, "the bonus's learning rate", low=0)
    hidden_size: int = setting(128, "width of its hidden layers", low=1)
    embedding_size: int = setting(64, "width of its embedding; lwm has encoder.size", low=1)
    reinit_at: Count = count(0, "the frame at which its networks are drawn anew; 0: never", low=0)
    input_size: int = setting(32, "lwm: width of the predictor's input layer", low=1)
    prediction: str = setting(
        "real",
        "lwm: its output; the last two need observations in [0, 1]",
        choices=("real", "sigmoid", "binary"),
    )
    error: str = setting("squared", "rnd: the error paid", choices=("squared", "norm"))
    whiten: bool | None = setting(None, "rnd, noveld: whiten inputs; null: images and floats")
    capacity: Count | None = count(
        None, "count, ride, noveld: slots in a table; null: 8,192, or 2^22 if lifelong"
    )
    resolution: float | None = setting(None, "count, ride, noveld: rounds floats", above=0)
    counted: str = setting("view", "count: the keys", choices=("view", "cells", "utterance"))
    exponent: float = setting(0.5, "count: 50 pays for first visits only", low=0)
    coefficient: float = setting(1.0, "count: what a new key pays, before any tanh")
    tanh: float | None = setting(None, "count: pay this times tanh of the sum", above=0)
    lifelong: bool = setting(False, "count: one table for all envs, never cleared")
    forward_weight: float = setting(10.0, "ride: the forward loss's weight", low=0)
    inverse_weight: float = setting(0.1, "ride: the inverse loss's weight", low=0)
    ridge: float = setting(0.1, "e3b: the covariance's start", above=0)
    members: int = setting(5, "disagreement: forward models", low=2)
    balance_classes: bool = setting(False, "influence: weight the peer's actions equally")

    @property
    def scales(self) -> dict[str, float]:
        """Each bonus in use, with its scale."""
        return ({} if self.name == "none" else {self.name: self.scale}) | dict(self.plus or {})

    def check_plus(self, allowed: list[str]) -> None:
        others = [name for name in allowed if name not in (self.name, "none")]
        if self.plus is not None and not (
            isinstance(self.plus, dict)
            and self.name != "none"
            and all(name in others for name in self.plus)
            and all(isinstance(x, int | float) and math.isfinite(x) for x in self.plus.values())
        ):
            raise SettingError(
                f"bonus.plus={self.plus} is not allowed: beside a bonus=, it gives scales to any "
                f"of {', '.join(others)}, as in bonus.plus={{{others[0]}:0.01}}."
            )


@dataclass
class BonusLayersConfig:
    size: int = setting(32, "lwm on images: width of its embedding", low=1)
    layers: list[list[int]] = setting(NATURE_CNN, "a bonus on images: channels, kernel and stride")
