"""Telling when a user's own module is what keeps a step from being compiled or captured."""

import copy
import inspect
import pickle
import random
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trl_explore.runs.compile.python_state import CONTAINERS, PythonState, own_classes

Fault = tuple[str, str]
"""A part's name, and why a graph of it would be wrong."""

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
        self._parts: dict[nn.Module, PythonState] = {}

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, networks: nn.Module) -> None:
        for module in networks.modules():
            if own_classes(module) and module not in self._parts:
                self._parts[module] = PythonState(module)

    def raised(self, error: BaseException) -> tuple[str, str] | None:
        """Return the part in whose code a compiler failed, and the place there."""
        # Dynamo reads code without running it, and so keeps a stack of its own.
        own_stack = getattr(error, "real_stack", None) or ()
        return self._found_in([*traceback.extract_tb(error.__traceback__), *own_stack])

    def _found_in(self, frames: Sequence[traceback.FrameSummary]) -> tuple[str, str] | None:
        for module in self._parts:
            for kind in own_classes(module):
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
                name: copy.copy(value) if isinstance(value, CONTAINERS) else value
                for name, value in state.attributes().items()
            }
            for state in self._parts.values()
        ]
        return Snapshot(attributes, [state.now() for state in self._parts.values()])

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

    def python_randomness(self) -> Any:
        """Return what changes when a part samples from Python's or NumPy's global generator."""
        return bool(self) and (random.getstate(), pickle.dumps(np.random.get_state()))

    def sampled_since(self, randomness: Any) -> Fault | None:
        if self.python_randomness() == randomness:
            return None
        return self.names, "it samples outside of torch"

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
