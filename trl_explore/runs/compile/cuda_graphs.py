"""Capturing a function of tensors as a CUDA graph, at a few launches a call."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CudaGraphModule
from torch import Tensor

CALLS_BEFORE_CAPTURE = 3
_ALIGNMENT = 16  # Inductor's GPU kernels copy an input that does not begin on such a byte.


class Captured:
    """Replay ``function``, from tensors of fixed shapes to named tensors.

    Each replay overwrites the graph's outputs, so the caller gets a copy. Inside the graph, the
    outputs are packed into one buffer for each dtype, so that few copies serve any number of them.

    Attributes:
        calls: how often it has been called.
    """

    def __init__(self, function: Callable[..., dict[Any, Tensor]], device: torch.device) -> None:
        self._function, self._device, self.calls = function, device, 0
        self._layout: dict[Any, tuple[str, int, torch.Size]] = {}
        self._graph = CudaGraphModule(self._packed, CALLS_BEFORE_CAPTURE, [], [], device)

    def _packed(self, given: TensorDictBase) -> TensorDictBase:
        outputs = self._function(*[given[str(i)] for i in range(len(list(given.keys())))])
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for key, value in outputs.items():
            dtype, gap = str(value.dtype), -value.nbytes % _ALIGNMENT // value.itemsize
            self._layout[key] = (dtype, sum(map(len, parts[dtype])), value.shape)
            parts[dtype] += [value.detach().flatten(), value.new_empty(gap)]
        buffers = {dtype: torch.cat(values) for dtype, values in parts.items()}
        return TensorDict(buffers, device=self._device)

    def __call__(self, *tensors: Tensor) -> dict[Any, Tensor]:
        self.calls += 1
        given = TensorDict({str(i): x for i, x in enumerate(tensors)}, device=self._device)
        buffers = self._graph(given)
        return {
            key: buffers.get(dtype).narrow(0, first, shape.numel()).view(shape)
            for key, (dtype, first, shape) in self._layout.items()
        }
