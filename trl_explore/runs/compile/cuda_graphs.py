"""Capturing functions of tensors as CUDA graphs, and deciding when that would be wrong."""

import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CudaGraphModule
from torch import Tensor

from trl_explore.runs.compile.compilers import (
    Compiler,
    Named,
    Outputs,
    gc_paused,
    reason_of,
    split_arguments,
)
from trl_explore.runs.compile.user_parts import Fault, Snapshot
from trl_explore.runs.errors import RunError
from trl_explore.runs.progress import say

_CALLS_BEFORE_CAPTURE = 3
_ALIGNMENT = 16  # Inductor's GPU kernels copy an input that does not begin on such a byte.

# `CudaGraphModule` announces every step of every capture, in the middle of the progress bar.
logging.getLogger("tensordict").addFilter(
    lambda record: record.module != "cudagraphs" or record.levelno > logging.INFO
)


class Captures:
    """A run's CUDA graphs. All are given up once one fails, or a user's part would make one wrong.

    Attributes:
        are_on: whether functions are still captured.
        is_on_trial: whether a first call is being watched, and so must not be compiled.
        slow_calls: how many calls have gone into warming up and capturing.
    """

    def __init__(self, compiler: Compiler, *, are_on: bool) -> None:
        self._compiler, self._parts, self.are_on = compiler, compiler.user_parts, are_on
        self.is_on_trial = self._is_in_one = False
        self.slow_calls = 0
        self._graphs: dict[Hashable, _Graph] = {}
        self._parts_when_captured: Snapshot | None = None

    def call(self, function: Named, *arguments: Any) -> Outputs:
        """Return ``function(*arguments)``, through its graph unless it is inside a larger one."""
        if self._is_in_one or not self._are_still_right():
            return function(*arguments)
        self._is_in_one = True
        try:
            return self._replay(function, arguments)
        finally:
            self._is_in_one = False

    def _replay(self, function: Named, arguments: tuple) -> Outputs:
        tensors, others, kind = split_arguments(arguments)
        if (graph := self._graphs.get((function, kind))) is None:
            graph = _Graph(lambda *given: function(*given, *others), self._compiler.device)
            self._graphs[function, kind] = graph
            if self._parts:
                return self._try_user_parts(lambda: function(*arguments))
        self.slow_calls += graph.calls < _CALLS_BEFORE_CAPTURE
        outputs = graph(*tensors)
        if graph.failure is not None:
            fault = f"A CUDA graph could not be captured ({graph.failure})"
            if not self._compiler.steps_down:
                advice = "use compiler=auto, which falls back, or cuda_graphs=false"
                raise RunError(f"{fault}: {advice}.")
            self._give_up(fault)
        return outputs

    def _try_user_parts(self, call: Callable[[], Outputs]) -> Outputs:
        """Watch a first call, uncompiled, since a compiler hides what a part does in Python."""
        self.is_on_trial = True
        try:
            outputs, fault = self._parts.tried(call, self._compiler.device)
        finally:
            self.is_on_trial = False
        self._parts_when_captured = self._parts_when_captured or self._parts.snapshot()
        self._refuse(fault)
        return outputs

    def _are_still_right(self) -> bool:
        """A replay runs no Python, and so cannot notice that a user's part has changed."""
        if self.are_on and self._parts:
            # Tracing sees more of a part's code than watching it does.
            if self._compiler.name == "eager":
                self._refuse((self._parts.names, "no compiler has checked it"))
            elif self._compiler.eager_parts:
                self._refuse((self._compiler.eager_parts[0], "it cannot be compiled"))
            elif self._parts_when_captured:
                self._refuse(self._parts.changed_since(self._parts_when_captured))
        return self.are_on

    def _refuse(self, fault: Fault | None) -> None:
        if fault is not None:
            self._give_up("{} cannot be captured ({})".format(*fault))

    def _give_up(self, cause: str) -> None:
        say(f"{cause}, so this run goes on without CUDA graphs.")
        self.are_on = False
        self._graphs.clear()
        gc.collect()  # The graphs, and so their memory, are in reference cycles.


class _Graph:
    """Replay ``function``, from tensors of fixed shapes to named tensors.

    Each replay overwrites the graph's outputs, so the caller gets a copy. Inside the graph, the
    outputs are packed into one buffer for each dtype, so that few copies serve any number of them.

    Attributes:
        calls: how often it has been called.
        failure: why it could not be captured. That call still ran once and gave its result, and
            must be the last.
    """

    def __init__(self, function: Named, device: torch.device) -> None:
        self._function, self._device, self.calls = function, device, 0
        self._layout: dict[Any, tuple[str, int, torch.Size]] = {}
        self.failure: str | None = None
        self._runs: list[TensorDictBase | None] = []
        self._graph = CudaGraphModule(self._packed, _CALLS_BEFORE_CAPTURE, [], [], device)

    def _packed(self, given: TensorDictBase) -> TensorDictBase:
        self._runs.append(None)
        outputs = self._function(*[given[str(i)] for i in range(len(list(given.keys())))])
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for key, value in outputs.items():
            dtype, gap = str(value.dtype), -value.nbytes % _ALIGNMENT // value.itemsize
            self._layout[key] = (dtype, sum(map(len, parts[dtype])), value.shape)
            parts[dtype] += [value.detach().flatten(), value.new_empty(gap)]
        buffers = {dtype: torch.cat(values) for dtype, values in parts.items()}
        self._runs[-1] = packed = TensorDict(buffers, device=self._device)
        return packed

    def _capture(self, given: TensorDictBase) -> TensorDictBase:
        """``CudaGraphModule`` runs the function, and then calls it again to record it."""
        # A capture that fails leaves its own stream as the current one, unless this restores ours.
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        try:
            # Freeing an older graph, as Python's collector may, would spoil the capture.
            with gc_paused(), torch.cuda.stream(stream):
                return self._graph(given)
        except Exception as error:
            if self._runs and self._runs[0] is None:  # The function's own fault.
                raise
            # Ending a spoilt capture raises an error of its own, which hides the cause.
            self.failure = reason_of(error.__context__ or error)
            for generator in torch.cuda.default_generators:
                # torch 2.11 leaves it marked as capturing, and then refuses to sample from it.
                generator.graphsafe_set_state(generator.clone_state())
            return self._runs[0] if self._runs else self._packed(given)

    def __call__(self, *tensors: Tensor) -> Outputs:
        self.calls += 1
        given = TensorDict({str(i): x for i, x in enumerate(tensors)}, device=self._device)
        buffers = (
            self._capture(given) if self.calls == _CALLS_BEFORE_CAPTURE else self._graph(given)
        )
        self._runs.clear()
        return {
            key: buffers.get(dtype).narrow(0, first, shape.numel()).view(shape)
            for key, (dtype, first, shape) in self._layout.items()
        }
