"""Telling when a user's own module is what keeps a step from being compiled or captured."""

import argparse
import copy
import dataclasses
import inspect
import pickle
import random
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Fault = tuple[str, str]
"""A part's name, and why a graph of it would be wrong."""

_LIBRARIES = ("builtins", "tensordict", "torch", "torchrl", "trl_explore", "typing")
_CONTAINERS = (dict, list, set, deque)
_PLAIN = (bool, int, float, str, np.generic)
_PICKLED = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random)
_DEEPEST = 4
_OF_EVERY_MODULE = set(vars(nn.Module())) - {"_buffers"}
_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__index__", "__int__"}


class Snapshot(NamedTuple):
    """What the parts held in Python. No tensor is copied."""

    attributes: list[dict[str, Any]]
    contents: list[dict[str, Any]]


class UserParts:
    """The modules of a run whose classes are not ours or torch's.

    A graph holds only tensor operations. A part that counts its calls in Python, say, would be
    traced once and then be wrong in silence, so what such parts hold is watched too.
    """

    def __init__(self) -> None:
        self._modules: list[nn.Module] = []
        self._shared: list[list[tuple[Any, str]]] = []

    def __bool__(self) -> bool:
        return bool(self._modules)

    def add(self, networks: nn.Module) -> None:
        for module in networks.modules():
            if _own_classes(module) and not any(module is x for x in self._modules):
                self._modules.append(module)
                self._shared.append(_shared_variables(module))

    def raised(self, error: BaseException) -> tuple[str, str] | None:
        """Return the part in whose code a compiler failed, and the place there."""
        # Dynamo reads code without running it, and so keeps a stack of its own.
        own_stack = getattr(error, "real_stack", None) or ()
        return self._found_in([*traceback.extract_tb(error.__traceback__), *own_stack])

    def _found_in(self, frames: Sequence[traceback.FrameSummary]) -> tuple[str, str] | None:
        for module in self._modules:
            for kind in _own_classes(module):
                with suppress(OSError, TypeError):  # A class that was typed in has no file.
                    if own := [x for x in frames if x.filename == inspect.getfile(kind)]:
                        lines, first = inspect.getsourcelines(kind)
                        if any(first <= (x.lineno or 0) < first + len(lines) for x in own):
                            return _name(module), f"{own[-1].filename}, line {own[-1].lineno}"
        return None

    def tried(self, call: Callable[[], Any], device: torch.device) -> tuple[Any, Fault | None]:
        """Make an uncompiled call. Return its result, and what a CUDA graph would not repeat."""
        before, randomness, faults = self.snapshot(), self.python_randomness(), list[Fault]()

        def note(what: str) -> None:
            if not faults and (found := self._found_in(traceback.extract_stack())):
                faults.append((found[0], f"{what}, at {found[1]}"))

        with _HostWork(device, note):
            result = call()
        fault = self.sampled_since(randomness) or self.changed_since(before)
        return result, fault or next(iter(faults), None)

    def snapshot(self) -> Snapshot:
        attributes = [
            {
                name: copy.copy(value) if isinstance(value, _CONTAINERS) else value
                for name, value in _attributes(module).items()
            }
            for module in self._modules
        ]
        return Snapshot(attributes, list(map(_held_by, self._modules, self._shared)))

    def changed_since(self, snapshot: Snapshot) -> Fault | None:
        """Return a part that holds or reads something else now."""
        parts = zip(self._modules, self._shared, snapshot.contents, strict=False)
        for module, shared, before in parts:
            for name, contents in _held_by(module, shared).items():
                if name not in before or contents != before[name]:
                    return _name(module), f"{name} changes during the run"
        return None

    def restore(self, snapshot: Snapshot) -> None:
        """Undo what a trace did, which may have left its stand-in tensors behind."""
        for module, before in zip(self._modules, snapshot.attributes, strict=False):
            for name, value in _attributes(module).items():
                if name not in before:
                    del vars(module)[name]
                elif _contents(value, module) != _contents(before[name], module):
                    vars(module)[name] = before[name]

    def python_randomness(self) -> Any:
        """Return what changes when a part samples from Python's or NumPy's global generator."""
        return self._modules and (random.getstate(), pickle.dumps(np.random.get_state()))

    def sampled_since(self, randomness: Any) -> Fault | None:
        if self.python_randomness() == randomness:
            return None
        return " or ".join(dict.fromkeys(map(_name, self._modules))), "it samples outside of torch"


class _HostWork(TorchFunctionMode):
    """Note each read of a tensor's value, and in a GPU's run each use of a tensor on the CPU."""

    def __init__(self, device: torch.device, note: Callable[[str], None]) -> None:
        super().__init__()
        self._device, self._note = device, note

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        tensors = [x for x in (result, *args, *(kwargs or {}).values()) if isinstance(x, Tensor)]
        if name in _READS:
            self._note("it reads a tensor's value")
        elif name != "__get__" and any(x.device.type != self._device.type for x in tensors):
            self._note("it uses a tensor on the CPU")
        return result


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _own_classes(module: nn.Module) -> list[type]:
    return [x for x in type(module).__mro__ if _package(x) not in _LIBRARIES]


def _name(module: nn.Module) -> str:
    return f"{type(module).__module__}:{type(module).__name__}"


def _attributes(module: nn.Module) -> dict[str, Any]:
    # What a bonus's base classes keep is changed outside of graphs.
    ours = ("carried", "waiting", "_chosen_action", "_parent", "_container", "score_step")
    return {k: x for k, x in vars(module).items() if k not in _OF_EVERY_MODULE and k not in ours}


def _shared_variables(module: nn.Module) -> list[tuple[Any, str]]:
    """Return the class attributes and globals that a part's methods name, each with its home."""
    variables = []
    for kind in _own_classes(module):
        for name, method in vars(kind).items():
            if inspect.isfunction(method := inspect.unwrap(method)) and name != "__init__":
                homes = (method.__globals__, *map(vars, _own_classes(module)))
                names = method.__code__.co_names
                variables += [(home, x) for home in homes for x in names if x in home]
    return variables


def _held_by(module: nn.Module, shared: list[tuple[Any, str]]) -> dict[str, Any]:
    own = {
        "a buffer" if k == "_buffers" else f"self.{k}": x for k, x in _attributes(module).items()
    }
    values = own | {name: home.get(name) for home, name in shared}
    return {name: _contents(value, module) for name, value in values.items()}


def _contents(value: Any, part: nn.Module, depth: int = 0) -> Any:
    """Return what stays equal while a graph of ``value`` is right. A tensor may change in place."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, _PICKLED):
        return pickle.dumps(value)
    if depth == _DEEPEST or isinstance(value, nn.Module | type):
        return id(value)
    if isinstance(value, dict):
        return [_contents(x, part, depth + 1) for pair in value.items() for x in pair]
    if isinstance(value, (*_CONTAINERS, tuple)):
        return [_contents(x, part, depth + 1) for x in value]
    # Settings and schedules are looked into. Other libraries' objects, such as loggers, are not.
    is_record = isinstance(value, SimpleNamespace | argparse.Namespace)
    if (
        is_record
        or dataclasses.is_dataclass(value)
        or _package(type(value)) == _package(type(part))
    ):
        return _contents(getattr(value, "__dict__", None), part, depth)
    return id(value)
