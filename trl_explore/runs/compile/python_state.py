"""The Python values that a user's module can read, which a graph of it would hold fixed."""

import argparse
import dis
import functools
import inspect
import itertools
import pickle
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import nn

CONTAINERS = (dict, list, set, deque)
_LIBRARIES = ("builtins", "tensordict", "torch", "torchrl", "trl_explore", "typing")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (bool, int, float, str, np.generic)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_SHOWN_BY_REPR = ("itertools", "omegaconf")
_OF_EVERY_MODULE = set(vars(nn.Module())) - {"_buffers"}
# What a bonus's base classes keep is changed outside of graphs.
_OURS = ("carried", "_lasting", "waiting", "_chosen_action", "_parent", "_container", "score_step")
# This is checked at every step, so a large or deep value is only sampled.
_DEEPEST, _MOST_ENTRIES = 4, 64

Variables = dict[str, tuple[Mapping[str, Any], str]]
"""By the name to show, each variable's namespace and its name there."""


class PythonState:
    """A module's attributes, its layers' settings, and the variables that its code names."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._package = module, _package(type(module).__module__)
        self._variables: Variables = {}
        self._seen: set[FunctionType] = set()
        for path, layer in module.named_modules():
            for name, value in vars(layer).items() if path else ():
                if isinstance(value, _PLAIN) and name not in _OF_EVERY_MODULE:
                    self._variables[f"self.{path}.{name}"] = vars(layer), name
        for kind in own_classes(module):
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
        return {shown: self.contents(value) for shown, value in values.items()}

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
        if isinstance(value, (*CONTAINERS, tuple)):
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
            homes: list[Mapping[str, Any]] = list(map(vars, own_classes(self.module)))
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


def own_classes(module: nn.Module) -> list[type]:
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
