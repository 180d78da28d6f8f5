"""Conditions on a config, written as on the command line: ``bonus=rnd,icm env.size>4``."""

import functools
from collections.abc import Callable
from typing import Any

from omegaconf import ListConfig

_ABSENT = object()


def holds(condition: str, lookup: Callable[[str], Any]) -> bool:
    """Whether every term is true. One on a missing key is false. One on a list is for all."""
    return all(_term_holds(term, lookup) for term in condition.split())


def value_at(config: Any, key: str) -> Any:
    """Return a dotted key's value, which for a group such as ``env`` is the choice's name."""
    value = functools.reduce(
        lambda node, name: getattr(node, name, _ABSENT), key.split("."), config
    )
    return getattr(value, "name", value)


def _term_holds(term: str, lookup: Callable[[str], Any]) -> bool:
    key, is_bound, bound = term.partition(">")
    if is_bound:
        return (value := lookup(key)) is not _ABSENT and value > float(bound)
    key, _, allowed = term.partition("=")
    value = lookup(key)
    values = value if isinstance(value, list | ListConfig) else [value]
    return all(("null" if x is None else str(x)) in allowed.split(",") for x in values)
