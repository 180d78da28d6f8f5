"""Bonuses for code that is not a plain TorchRL loop. Each framework is imported when it is used."""

import importlib
from typing import TYPE_CHECKING, Any

from trl_explore.integrations.learner import BonusLearner

if TYPE_CHECKING:
    from trl_explore.integrations.online import VectorBonus
    from trl_explore.integrations.sb3 import VecBonus
    from trl_explore.integrations.trainer import BonusHook

__all__ = ["BonusHook", "BonusLearner", "VecBonus", "VectorBonus"]

_MODULES = {"BonusHook": "trainer", "VecBonus": "sb3", "VectorBonus": "online"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
