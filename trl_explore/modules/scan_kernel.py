"""Building and calling the scan's C++ loops.

They include no torch header, so they build in about a second and work with any torch version. They
are built once per process, on first use, for the machine at hand.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor

_FLAGS = (
    "-std=c++17",
    "-O3",
    "-march=native",
    "-ffp-contract=fast",
    "-fopenmp",
    "-shared",
    "-fPIC",
)


@functools.cache
def _library() -> ctypes.CDLL | None:
    if os.environ.get("TRL_EXPLORE_SCAN_KERNEL") == "0":
        return None
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, built = Path(__file__).with_suffix(".cpp"), Path(folder, "scan_kernel.so")
            command = [os.environ.get("CXX", "g++"), *_FLAGS, str(source), "-o", str(built)]
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(str(built))
    except (OSError, subprocess.CalledProcessError):
        return None  # The loops in plain torch give the same results.


def serves(state: Tensor) -> bool:
    """Whether the kernel can take a scan with this ``[..., H]`` state."""
    fits = state.is_cpu and state.dtype == torch.float32 and state.shape[-1] % 16 == 0
    return fits and _library() is not None


def forward(
    inputs: Tensor,
    state: Tensor,
    starts: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
    states: Tensor,
    gates: Tensor,
) -> None:
    """As :func:`scan_loops.forward`."""
    rows, steps, size = states.shape
    arrays = (inputs, state, starts, weight_ih, weight_hh, bias_ih, bias_hh, states, gates)
    _call("forward", (rows, steps, size, inputs.shape[-1]), arrays)


def backward(
    grad: Tensor,
    previous: Tensor,
    starts: Tensor,
    gates: Tensor,
    weight_hh: Tensor,
    grad_state: Tensor,
    grad_gates: Tensor,
) -> None:
    """As :func:`scan_loops.backward`."""
    weight = weight_hh.unflatten(1, (-1, 16)).transpose(0, 1)
    _call("backward", grad.shape, (grad, previous, starts, gates, weight, grad_state, grad_gates))


def _call(name: str, sizes: tuple[int, ...], arrays: tuple[Tensor, ...]) -> None:
    packed = [array.contiguous() for array in arrays]  # Kept alive until the call returns.
    getattr(_library(), name)(
        *map(ctypes.c_int64, (torch.get_num_threads(), *sizes)),
        *(ctypes.c_void_p(array.data_ptr() if array.numel() else None) for array in packed),
    )
