"""What a bonus can be told, and how it declares that."""

import inspect
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class Option:
    """An argument of a bonus that a recipe offers as a ``bonus.*`` key, and checks.

    Its type and its default are those in the signature of ``from_env`` or of the constructor.

    Attributes:
        meaning: what ``--help`` says.
        low: the least value allowed.
        above: the values allowed are greater than this.
        high: the greatest value allowed.
        choices: the texts allowed.
        argument: the argument's name, if it is not the key's.
    """

    meaning: str
    _: KW_ONLY
    low: float | None = None
    above: float | None = None
    high: float | None = None
    choices: Sequence[str] | None = None
    argument: str | None = None


def arguments_of(kind: Any) -> dict[str, inspect.Parameter]:
    """Return the named arguments of ``kind.from_env``, with those that it passes on."""
    constructors = [vars(x)["__init__"] for x in kind.__mro__ if "__init__" in vars(x)]
    # A `from_env` of its own supplies the constructor's required arguments.
    supplies = sum("from_env" in vars(x) for x in kind.__mro__) > 1
    found: dict[str, inspect.Parameter] = {}
    for function in (kind.from_env, *constructors):
        parameters = list(inspect.signature(function).parameters.values())[1:]
        for x in parameters:
            is_supplied = supplies and x.default is x.empty and function in constructors
            if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY) and not is_supplied:
                found.setdefault(x.name, x)
        if not any(x.kind is x.VAR_KEYWORD for x in parameters):
            break
    return found
