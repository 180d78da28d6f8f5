"""Declaring a config key with its meaning and its allowed values, and checking those."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from trl_explore.runs.errors import SettingError

# A large whole number. Hydra reads `1e6` as a float, so `check` makes the int.
if TYPE_CHECKING:
    Count = int
else:
    Count = float


def setting(
    default: Any,
    meaning: str,
    *,
    low: float | None = None,
    above: float | None = None,
    high: float | None = None,
    choices: Sequence[str] | None = None,
    whole: bool = False,
    resumable: bool = False,
    each: type | None = None,
    only: str | None = None,
) -> Any:
    """Declare a key. ``low`` and ``high`` are allowed values, and ``above`` is not.

    A ``resumable`` key may change when a run is resumed. With ``each``, a key takes one value of
    that type or a list of them, and the rules are for each. ``only`` is the condition under which
    the key has an effect, such as ``"encoder=cpc,curl"``.
    """
    rules = {"low": low, "above": above, "high": high, "choices": choices, "whole": whole}
    metadata = {"meaning": meaning, "resumable": resumable, "each": each, "only": only, **rules}
    if isinstance(default, list):
        return dataclasses.field(default_factory=lambda: list(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def count(default: int | None, meaning: str, *, low: int = 1, resumable: bool = False) -> Any:
    """Declare a :data:`Count`."""
    return setting(default, meaning, low=low, high=10**12, whole=True, resumable=resumable)


# A key that leaves what is learned alone, so that a resumed run may change it.
free_setting = functools.partial(setting, resumable=True)


def walk(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field]]:
    """Yield each key's dotted name, the dataclass that holds it, and its field."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        elif "meaning" in field.metadata:
            yield prefix + field.name, config, field


def check(config: Any) -> None:
    """Refuse a value outside its key's range, and turn each count into an int."""
    for key, holder, field in walk(config):
        value = getattr(holder, field.name)
        if value is None:
            continue
        is_list = field.metadata["each"] and isinstance(value, list)
        for entry in value if is_list and value else [value]:
            if demand := unmet_demand(entry, field.metadata):
                shown = f"{value:g}" if isinstance(value, float) else value
                subject = "each" if is_list else "it"
                raise SettingError(f"{key}={shown} is not allowed: {subject} must be {demand}.")
        if field.metadata["whole"]:
            setattr(holder, field.name, list(map(int, value)) if is_list else int(value))


def unmet_demand(value: Any, rules: Any) -> str | None:
    if rules["each"] and type(value) not in ((str,) if rules["each"] is str else (int, float)):
        return "some text" if rules["each"] is str else "a number"
    if rules["choices"] is not None and value not in rules["choices"]:
        return "one of " + ", ".join(rules["choices"])
    if value == "":
        return "some text"
    if isinstance(value, float) and not math.isfinite(value):
        return "finite"
    if rules["whole"] and value != int(value):
        return "a whole number"
    if rules["low"] is not None and value < rules["low"]:
        return f"at least {rules['low']}"
    if rules["above"] is not None and value <= rules["above"]:
        return f"above {rules['above']}"
    if rules["high"] is not None and value > rules["high"]:
        return f"at most {rules['high']}"
    return None
