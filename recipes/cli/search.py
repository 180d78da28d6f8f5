"""Hydra's Optuna sweeper: what it maximises, and telling its result."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from trl_explore.runs import SettingError, say


def is_search(sweeper: Any) -> bool:
    return not sweeper["_target_"].endswith(".BasicSweeper")


def maximize_by_default() -> None:
    """The sweeper's own default would look for the lowest return."""
    Plugins.instance()  # Finding the plugins stores their defaults.
    with suppress(ImportError):
        from hydra_plugins.hydra_optuna_sweeper.config import Direction, OptunaSweeperConf

        node = OptunaSweeperConf(direction=Direction.maximize)
        ConfigStore.instance().store("optuna", node, "hydra/sweeper", provider="optuna_sweeper")


def worst_score(sweeper: Any) -> float:
    """What a trial that diverged scores, so that the search goes on and avoids its values."""
    return math.inf if "minimize" in str(sweeper.get("direction")) else -math.inf


def score_of(summary: Mapping[str, Any], key: str | None, sweeper: Any) -> float:
    key = key or ("probe_f1" if "probe_f1" in summary else "eval_return_mean")
    numbers = [name for name, x in summary.items() if x is None or type(x) in (int, float)]
    if key not in numbers:
        raise SettingError(
            f"eval.objective={key} is not a number in summary.json: choose from "
            f"{', '.join(numbers)}."
        )
    value = summary[key]
    return float(value) if value is not None and math.isfinite(value) else worst_score(sweeper)


class TellTheBest(Callback):
    """The sweeper gives its result to Hydra's log, which is switched off."""

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        path = Path(config.hydra.sweep.dir, "optimization_results.yaml")
        result: Any = OmegaConf.load(path) if path.exists() else {}
        if "best_value" in result and math.isfinite(result.best_value):
            values = " ".join(f"{key}={x}" for key, x in result.best_params.items())
            say(f"The best trial scored {result.best_value:.4g}, with {values}. See {path}")
        elif "best_value" in result:
            say("No trial has a score.")
