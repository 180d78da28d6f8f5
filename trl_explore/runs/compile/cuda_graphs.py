"""Capturing a function of tensors as a CUDA graph, at a few launches a call."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CudaGraphModule
from torch import Tensor

from trl_explore.runs.compile.compilers import reason_of
from trl_explore.runs.compile.inductor import gc_paused

CALLS_BEFORE_CAPTURE = 3
_ALIGNMENT = 16  # Inductor's GPU kernels copy an input that does not begin on such a byte.


class Captured:
    """Replay ``function``, from tensors of fixed shapes to named tensors.

    Each replay overwrites the graph's outputs, so the caller gets a copy. Inside the graph, the
    outputs are packed into one buffer for each dtype, so that few copies serve any number of them.

    Attributes:
        calls: how often it has been called.
        failure: why it could not be captured. That call still ran once and gave its result, and
            must be the last.
    """

    def __init__(self, function: Callable[..., dict[Any, Tensor]], device: torch.device) -> None:
        self._function, self._device, self.calls = function, device, 0
        self._layout: dict[Any, tuple[str, int, torch.Size]] = {}
        self.failure: str | None = None
        self._runs: list[TensorDictBase | None] = []
        self._graph = CudaGraphModule(self._packed, CALLS_BEFORE_CAPTURE, [], [], device)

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

    def __call__(self, *tensors: Tensor) -> dict[Any, Tensor]:
        self.calls += 1
        given = TensorDict({str(i): x for i, x in enumerate(tensors)}, device=self._device)
        buffers = self._capture(given) if self.calls == CALLS_BEFORE_CAPTURE else self._graph(given)
        self._runs.clear()
        return {
            key: buffers.get(dtype).narrow(0, first, shape.numel()).view(shape)
            for key, (dtype, first, shape) in self._layout.items()
        }
