"""Telling when a user's own module is what keeps a step from being compiled."""

import copy
import inspect
import random
import traceback
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from torch import nn

_LIBRARIES = ("builtins", "tensordict", "torch", "torchrl", "trl_explore", "typing")
_CONTAINERS = (dict, list, set, deque)
_PLAIN = (bool, int, float, str, np.number)
_OF_EVERY_MODULE = set(vars(nn.Module())) - {"_buffers"}


class UserParts:
    """The modules of a run whose classes are not ours or torch's.

    A graph holds only tensor operations. A part that counts its calls in Python, say, would be
    traced once and then be wrong in silence, so what such parts hold is watched too.
    """

    def __init__(self) -> None:
        self._modules: list[nn.Module] = []

    def add(self, networks: nn.Module) -> None:
        self._modules += [x for x in networks.modules() if _own_classes(x)]

    def raised(self, error: BaseException) -> tuple[str, str] | None:
        """Return the part in whose code a compiler failed, and the place there."""
        # Dynamo reads code without running it, and so keeps a stack of its own.
        frames = [
            *traceback.extract_tb(error.__traceback__),
            *(getattr(error, "real_stack", None) or ()),
        ]
        for module in self._modules:
            for kind in _own_classes(module):
                with suppress(OSError, TypeError):  # A class that was typed in has no file.
                    file, (lines, first) = inspect.getfile(kind), inspect.getsourcelines(kind)
                    own = [x for x in frames if x.filename == file]
                    if any(first <= (x.lineno or 0) < first + len(lines) for x in own):
                        return _name(module), f"{file}, line {own[-1].lineno}"
        return None

    def snapshot(self) -> list[dict[str, Any]]:
        """Return what each part holds in Python, without copying any tensor."""
        return [
            {
                name: copy.copy(value) if isinstance(value, _CONTAINERS) else value
                for name, value in _attributes(module).items()
            }
            for module in self._modules
        ]

    def changed_since(self, snapshot: list[dict[str, Any]]) -> tuple[str, str] | None:
        """Return a part that holds something else now, and the attribute."""
        for module, before in zip(self._modules, snapshot, strict=False):
            for name, value in _attributes(module).items():
                if name not in before or not _is_same(value, before[name]):
                    shown = "a buffer" if name == "_buffers" else f"self.{name}"
                    return _name(module), f"it assigns to {shown} as it runs"
        return None

    def restore(self, snapshot: list[dict[str, Any]]) -> None:
        """Undo what a trace did, which may have left its stand-in tensors behind."""
        for module, before in zip(self._modules, snapshot, strict=False):
            for name, value in _attributes(module).items():
                if name not in before:
                    del vars(module)[name]
                elif not _is_same(value, before[name]):
                    vars(module)[name] = before[name]

    def python_randomness(self) -> Any:
        """Return what changes when a part samples from Python's or NumPy's global generator."""
        return self._modules and (random.getstate(), str(np.random.get_state()))

    @property
    def names(self) -> str:
        return " or ".join(dict.fromkeys(map(_name, self._modules)))


def has_user_parts(network: nn.Module) -> bool:
    return any(map(_own_classes, network.modules()))


def _own_classes(module: nn.Module) -> list[type]:
    return [x for x in type(module).__mro__ if x.__module__.partition(".")[0] not in _LIBRARIES]


def _name(module: nn.Module) -> str:
    return f"{type(module).__module__}:{type(module).__name__}"


def _attributes(module: nn.Module) -> dict[str, Any]:
    # What a bonus's base classes keep is changed outside of graphs.
    ours = ("carried", "_chosen_action", "_parent", "_container", "score_step")
    return {k: x for k, x in vars(module).items() if k not in _OF_EVERY_MODULE and k not in ours}


def _is_same(value: Any, before: Any) -> bool:
    if isinstance(value, dict) and isinstance(before, dict):
        return value.keys() == before.keys() and all(x is before[k] for k, x in value.items())
    if isinstance(value, _CONTAINERS) and isinstance(before, _CONTAINERS):
        return sorted(map(id, value)) == sorted(map(id, before))
    return value is before or (isinstance(value, _PLAIN) and value == before)
