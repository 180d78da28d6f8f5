"""Building and calling our C++ loops.

They include no torch header, so they build in about a second and work with any torch version. Each
is built once per process, on first use, for the machine at hand.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Sequence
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
def library(name: str) -> ctypes.CDLL | None:
    """Return ``<name>.cpp``, built, or None: loops in plain torch give the same results."""
    if os.environ.get("TRL_EXPLORE_KERNELS") == "0":
        return None
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, built = Path(__file__).with_name(f"{name}.cpp"), Path(folder, f"{name}.so")
            command = [os.environ.get("CXX", "g++"), *_FLAGS, str(source), "-o", str(built)]
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(str(built))
    except (OSError, subprocess.CalledProcessError):
        return None


def call(name: str, function: str, sizes: Sequence[int], arrays: Sequence[Tensor]) -> None:
    """Pass torch's thread count, the sizes, and the arrays. Outputs must be contiguous."""
    packed = [array.contiguous() for array in arrays]  # Kept alive until the call returns.
    getattr(library(name), function)(
        *map(ctypes.c_int64, (torch.get_num_threads(), *sizes)),
        *(ctypes.c_void_p(array.data_ptr() if array.numel() else None) for array in packed),
    )
