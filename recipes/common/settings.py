"""Declaring a config key with its meaning and its allowed values, and checking those."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from gymnasium.error import Error as GymnasiumError
from omegaconf import ListConfig

from trl_explore.envs import EnvError
from trl_explore.runs import RunError, SettingError

_ABSENT = object()


def setting(
    default: Any,
    meaning: str,
    *,
    low: float | None = None,
    above: float | None = None,
    high: float | None = None,
    choices: Sequence[str] | None = None,
    each: type | None = None,
    only: str | None = None,
    resumable: bool = False,
    main: bool = False,
) -> Any:
    """Declare a key of a config, as a dataclass's field.

    Args:
        default: its value, unless a tuned file or the user gives another.
        meaning: what ``--help`` says.
        low: the least value allowed.
        above: the values allowed are greater than this.
        high: the greatest value allowed.
        choices: the texts allowed.
        each: it takes one value of this type or a list of them, and the rules are for each.
        only: the condition under which it has an effect, such as ``"encoder=cpc,curl"``.
        resumable: whether it may change when a run is resumed.
        main: whether ``--help`` lists it first.
    """
    rules = {"low": low, "above": above, "high": high, "choices": choices, "each": each}
    metadata = {"meaning": meaning, "only": only, "resumable": resumable, "main": main, **rules}
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


# A width, a batch or a number of envs. No machine has the memory for a larger one.
LARGEST_SIZE = 2**20
dimension = functools.partial(setting, low=1, high=LARGEST_SIZE)
# A number of frames or updates.
count = functools.partial(setting, low=1, high=10**12)
# A discount, a probability or a share.
fraction = functools.partial(setting, low=0, high=1)


def section(kind: Callable[..., Any], **values: Any) -> Any:
    """Declare a section of keys, such as ``learner``. ``values`` replace its class's defaults."""
    return dataclasses.field(default_factory=functools.partial(kind, **values))


def choice(default: str, options: Mapping[str, Any]) -> Any:
    """Declare a section that is chosen by name, as in ``env=atari``. Each option has a ``name``."""
    return dataclasses.field(
        default_factory=lambda: copy.deepcopy(options[default]), metadata={"options": options}
    )


def by_name(kind: Callable[..., Any], names: Sequence[str], **values: Any) -> dict[str, Any]:
    """Return options that all have the same keys, so that one sweep can compare them."""
    return {name: kind(name=name, **values) for name in names}


def groups_of(config: Any) -> dict[str, Mapping[str, Any]]:
    """Return the options of each :func:`choice` in a config, or in its class."""
    fields = dataclasses.fields(config)
    return {x.name: x.metadata["options"] for x in fields if "options" in x.metadata}


def walk(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
    """Yield each key's dotted name, its value, and what its :func:`setting` declared."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        elif field.name not in ("name", "origin"):  # A plain field is a key too.
            yield prefix + field.name, value, field.metadata or setting(None, "").metadata


def value_at(config: Any, key: str) -> Any:
    """Return a dotted key's value, which for a choice such as ``env`` is its name."""
    value = functools.reduce(lambda x, name: getattr(x, name, _ABSENT), key.split("."), config)
    return getattr(value, "name", value)


def holds(condition: str, config: Any) -> bool:
    """Whether each term of a condition such as ``bonus=rnd,icm env.size>4`` is true.

    A term on a missing key is false, and one on a list is for all of its values. Case is ignored.
    """

    def is_true(term: str) -> bool:
        key, is_bound, bound = term.partition(">")
        if is_bound:
            return (value := value_at(config, key)) is not _ABSENT and value > float(bound)
        key, _, allowed = term.partition("=")
        value = value_at(config, key)
        values = value if isinstance(value, list | ListConfig) else [value]
        typed = ("null" if x is None else str(x).lower() for x in values)
        return all(x in allowed.lower().split(",") for x in typed)

    return all(map(is_true, condition.split()))


def check_value(key: str, value: Any, rules: Mapping[str, Any]) -> None:
    """Refuse a value that is outside its key's range."""
    is_list = rules["each"] and isinstance(value, list) and value
    for entry in value if is_list else [] if value is None else [value]:
        if demand := _unmet_demand(entry, rules):
            shown = f"{value:g}" if isinstance(value, float) else value
            subject = "each" if is_list else "it"
            raise SettingError(f"{key}={shown} is not allowed: {subject} must be {demand}.")


def _unmet_demand(value: Any, rules: Mapping[str, Any]) -> str | None:
    kind = rules["each"]
    if value == "" or (kind is str and not isinstance(value, str)):
        return "some text"
    if kind in (int, float) and type(value) not in (int, kind):
        return "a whole number" if kind is int else "a number"
    if rules["choices"] is not None and value not in rules["choices"]:
        return "one of " + ", ".join(rules["choices"])
    if isinstance(value, float) and not math.isfinite(value):
        return "finite"
    if rules["low"] is not None and value < rules["low"]:
        return f"at least {rules['low']}"
    if rules["above"] is not None and value <= rules["above"]:
        return f"above {rules['above']}"
    if rules["high"] is not None and value > rules["high"]:
        return f"at most {rules['high']}"
    return None


def check_are_arguments(key: str, value: Any) -> None:
    if not (value is None or (isinstance(value, dict) and all(type(x) is str for x in value))):
        raise SettingError(
            f"{key}={value} is not allowed: give names and values, as in {{width:3}}."
        )


def names_in(key: str, value: Any) -> list[str] | None:
    """Return the value of a key that takes one name or several, as a list."""
    names = value if isinstance(value, list) else [value]
    if value is not None and not (names and all(isinstance(x, str | int) for x in names)):
        raise SettingError(f"{key}={value} is not allowed: name entries, as in [camera,goal].")
    return None if value is None else [str(name) for name in names]


@contextmanager
def as_setting_error(key: str) -> Iterator[None]:
    """Report a part's refusal as a mistake in ``key``."""
    try:
        yield
    except (RunError, EnvError, ValueError, KeyError, GymnasiumError, ImportError) as error:
        reason = str(error.args[0] if isinstance(error, KeyError) else error).strip()
        raise SettingError(f"{key}: {reason.removeprefix(f'{key}: ')}") from error
