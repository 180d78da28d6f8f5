"""Telling when a user's own module is what keeps a step from being compiled or captured."""

import argparse
import copy
import dis
import functools
import inspect
import itertools
import pickle
import random
import sys
import sysconfig
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Fault = tuple[str, str]
"""A part's name, and why a graph of it would be wrong."""

_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__index__", "__int__"}

_CONTAINERS = (dict, list, set, deque)
_LIBRARIES = ("builtins", "tensordict", "torch", "torchrl", "trl_explore", "typing")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (bool, int, float, str, np.generic)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_SHOWN_BY_REPR = ("itertools", "omegaconf")
_OF_EVERY_MODULE = set(vars(nn.Module())) - {"_buffers"}
# What a bonus's base classes keep is changed outside of graphs.
_OURS = ("carried", "_lasting", "_chosen_action", "_parent", "_container", "score_step")
# This is checked at every step, so a large or deep value is only sampled.
_DEEPEST, _MOST_ENTRIES = 4, 64


class Snapshot(NamedTuple):
    """What the parts held in Python. No tensor is copied."""

    attributes: list[dict[str, Any]]
    contents: list[dict[str, Any]]
    randomness: Any


class UserParts:
    """The modules of a run whose classes are not ours or torch's.

    A graph holds only tensor operations. A part that counts its calls in Python, say, would be
    traced once and then be wrong in silence, so what such parts hold is watched too.
    """

    def __init__(self) -> None:
        self._parts: dict[nn.Module, _PythonState] = {}

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, networks: nn.Module) -> None:
        for module in networks.modules():
            if _own_classes(module) and module not in self._parts:
                self._parts[module] = _PythonState(module)

    def raised(self, error: BaseException) -> tuple[str, str] | None:
        """Return the name of the part in whose code a compiler failed, and the place there."""
        # Dynamo reads code without running it, and so keeps a stack of its own.
        own_stack = getattr(error, "real_stack", None) or ()
        return self._found_in([*traceback.extract_tb(error.__traceback__), *own_stack])

    def _found_in(self, frames: Sequence[traceback.FrameSummary]) -> tuple[str, str] | None:
        for module in self._parts:
            for kind in _own_classes(module):
                with suppress(OSError, TypeError):  # A class that was typed in has no file.
                    if own := [x for x in frames if x.filename == inspect.getfile(kind)]:
                        lines, first = inspect.getsourcelines(kind)
                        if any(first <= (x.lineno or 0) < first + len(lines) for x in own):
                            return _name(module), f"{own[-1].filename}, line {own[-1].lineno}"
        return None

    def tried(self, call: Callable[[], Any], device: torch.device) -> tuple[Any, Fault | None]:
        """Make an uncompiled call. Return its result, and what a CUDA graph would not repeat."""
        before, faults = self.snapshot(), list[Fault]()

        def note(what: str) -> None:
            if not faults and (found := self._found_in(traceback.extract_stack())):
                faults.append((found[0], f"{what}, at {found[1]}"))

        with _HostWork(device, note):
            result = call()
        return result, self.fault_of_call(before) or next(iter(faults), None)

    def snapshot(self) -> Snapshot:
        attributes = [
            {
                name: copy.copy(value) if isinstance(value, _CONTAINERS) else value
                for name, value in state.attributes().items()
            }
            for state in self._parts.values()
        ]
        contents = [state.now() for state in self._parts.values()]
        return Snapshot(attributes, contents, self._python_randomness())

    def changed_since(self, snapshot: Snapshot) -> Fault | None:
        """Return a part that holds or reads something else now."""
        for (module, state), before in zip(self._parts.items(), snapshot.contents, strict=False):
            for name, contents in state.now().items():
                if name not in before or contents != before[name]:
                    return _name(module), f"{name} changes during the run"
        return None

    def restore(self, snapshot: Snapshot) -> None:
        """Undo what a trace did, which may have left its stand-in tensors behind."""
        for (module, state), before in zip(self._parts.items(), snapshot.attributes, strict=False):
            for name, value in state.attributes().items():
                if name not in before:
                    del vars(module)[name]
                elif state.contents(value) != state.contents(before[name]):
                    vars(module)[name] = before[name]

    def _python_randomness(self) -> Any:
        """Return what changes when a part samples from Python's or NumPy's global generator."""
        return bool(self) and (random.getstate(), pickle.dumps(np.random.get_state()))

    def fault_of_call(self, before: Snapshot) -> Fault | None:
        """Return what the one call since ``before`` did in Python that a graph would not repeat."""
        if self._python_randomness() != before.randomness:
            return self.names, "it samples outside of torch"
        return self.changed_since(before)

    @property
    def names(self) -> str:
        return " or ".join(dict.fromkeys(map(_name, self._parts)))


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


def _name(module: nn.Module) -> str:
    return f"{type(module).__module__}:{type(module).__name__}"


class _PythonState:
    """The Python values that a module can read, which a graph of it would hold fixed.

    They are its attributes, its layers' settings, and the variables that its code names.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self._package = module, _package(type(module).__module__)
        # By the name to show, each variable's namespace and its name there.
        self._variables: dict[str, tuple[Mapping[str, Any], str]] = {}
        self._seen: set[FunctionType] = set()
        self._tensors = [*module.parameters(), *module.buffers()]
        for path, layer in module.named_modules():
            for name, value in vars(layer).items() if path else ():
                if isinstance(value, _PLAIN) and name not in _OF_EVERY_MODULE:
                    self._variables[f"self.{path}.{name}"] = vars(layer), name
        for kind in _own_classes(module):
            for name, member in vars(kind).items():
                if name != "__init__":
                    self._follow(member)

    def attributes(self) -> dict[str, Any]:
        own = vars(self.module).items()
        return {name: x for name, x in own if name not in _OF_EVERY_MODULE and name not in _OURS}

    def now(self) -> dict[str, Any]:
        """Return the :meth:`contents` of each value, by the name to show."""
        own = self.attributes().items()
        values = {"a buffer" if name == "_buffers" else f"self.{name}": x for name, x in own}
        values |= {shown: home.get(name) for shown, (home, name) in self._variables.items()}
        places = {"a weight's .data": [x.data_ptr() for x in self._tensors]}
        return {shown: self.contents(value) for shown, value in values.items()} | places

    def contents(self, value: Any, depth: int = 0) -> Any:
        """Return what stays equal while a graph is right. A tensor may change in place."""
        kind = type(value)
        if isinstance(value, _PLAIN) or _package(kind.__module__) in _SHOWN_BY_REPR:
            return repr(value)
        if isinstance(value, _GENERATORS):
            return pickle.dumps(value)
        if isinstance(value, np.ndarray):
            return value.shape, value.flat[:: 1 + value.size // _MOST_ENTRIES].tobytes()
        if depth == _DEEPEST or isinstance(value, nn.Module | type):
            return id(value)
        if isinstance(value, (*_CONTAINERS, tuple)):
            entries = dict.values(value) if isinstance(value, dict) else value
            some = itertools.islice(entries, _MOST_ENTRIES)
            return len(value), [self.contents(x, depth + 1) for x in some]
        if isinstance(value, SimpleNamespace | argparse.Namespace) or self._is_own(kind.__module__):
            return self.contents(object.__getstate__(value), depth + 1)  # With its slots.
        return id(value)

    def _is_own(self, module_name: str) -> bool:
        """Other libraries' caches and loggers change, without changing a result."""
        return _package(module_name) == self._package or _is_local(module_name)

    def _follow(self, member: Any) -> None:
        """Note the variables that a method or a helper names, and those of its own helpers."""
        if isinstance(member, property | staticmethod | classmethod):
            member = member.fget if isinstance(member, property) else member.__func__
        if not isinstance(member, FunctionType):
            return
        function = inspect.unwrap(member)
        if not isinstance(function, FunctionType) or function in self._seen:
            return
        self._seen.add(function)
        for code in _nested(function.__code__):
            homes: list[Mapping[str, Any]] = list(map(vars, _own_classes(self.module)))
            for name in (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"):
                value = function.__globals__.get(name)
                if isinstance(value, ModuleType) and self._is_own(value.__name__):
                    homes.append(vars(value))
                self._note(function.__globals__, name)
            for home, name in itertools.product(homes, code.co_names):
                self._note(home, name)

    def _note(self, home: Mapping[str, Any], name: str) -> None:
        if isinstance(value := home.get(name), FunctionType):
            if self._is_own(value.__module__):
                self._follow(value)
        elif name in home and not isinstance(value, ModuleType):
            owner = home.get("__name__")
            self._variables.setdefault(f"{owner}.{name}" if owner else name, (home, name))


def _own_classes(module: nn.Module) -> list[type]:
    """Return those of a module's classes that are not ours or torch's."""
    return [x for x in type(module).__mro__ if _package(x.__module__) not in _LIBRARIES]


def _package(module_name: str | None) -> str:
    return str(module_name).partition(".")[0]


@functools.cache
def _is_local(module_name: str) -> bool:
    file = getattr(sys.modules.get(module_name), "__file__", None)
    is_library = _package(module_name) in _LIBRARIES
    return not is_library and file is not None and not file.startswith(_INSTALLED)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # A comprehension or an inner function.
            yield from _nested(constant)
