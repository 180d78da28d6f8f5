"""Building, caching and calling our C++ loops.

They include no torch header, so they build in a second or two and work with any torch version. A
build is kept in the user's cache folder, under a name that depends on the source, the compiler and
the CPU, since the nodes of a cluster often share one home folder.
"""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

_FLAGS: tuple[str, ...] = ("-std=c++17", "-shared", "-fPIC", "-march=native", "-fno-math-errno")
_KERNEL_FLAGS = ("-O3", "-ffp-contract=fast")
# GCC 12 can leave a local array unaligned, and then crash on its own aligned store to it. The
# unaligned instructions are as fast. Only GNU's assembler has this option, from version 2.38.
_UNALIGNED_MOVES = "-Wa,-muse-unaligned-vector-move"
_MOST_SECONDS = 600


class Array(NamedTuple):
    """A tensor, with the shape and dtype that a kernel will take it to have."""

    tensor: Tensor
    shape: Sequence[int]
    dtype: torch.dtype = torch.float32


@functools.cache
def library(name: str) -> ctypes.CDLL | None:
    """Return ``<name>.cpp``, built, or None: loops in plain torch give the same results."""
    if os.environ.get("TRL_EXPLORE_KERNELS") == "0":
        return None
    try:
        return load_kernel(name)
    except OSError as error:
        warnings.warn(
            f"{name}.cpp could not be built ({error}), so slower loops in plain torch "
            "take its place. Set CXX to a C++17 compiler, or TRL_EXPLORE_KERNELS=0 to accept this.",
            RuntimeWarning,
            stacklevel=1,
        )
        return None


def call(name: str, function: str, sizes: Sequence[int], **arrays: Array) -> None:
    """Pass torch's thread count, the sizes, and the arrays. Outputs must be contiguous."""
    for label, (tensor, shape, dtype) in arrays.items():
        if tensor.shape != tuple(shape) or tensor.dtype != dtype or not tensor.is_cpu:
            raise ValueError(
                f"{name} needs {label} as {list(shape)} {dtype} on the CPU, but got "
                f"{list(tensor.shape)} {tensor.dtype} on {tensor.device}."
            )
    packed = [x.tensor.contiguous() for x in arrays.values()]  # Kept alive until the call returns.
    getattr(library(name), function)(
        *map(ctypes.c_int64, (torch.get_num_threads(), *sizes)),
        *(ctypes.c_void_p(array.data_ptr() if array.numel() else None) for array in packed),
    )


def load_kernel(name: str) -> ctypes.CDLL:
    """Return ``<name>.cpp``, built."""
    source = Path(__file__).with_name(f"{name}.cpp")
    return load(name, source.read_text(), [source.with_name("vectors.h")], _KERNEL_FLAGS)


def load(name: str, source: str, headers: Sequence[Path], flags: Sequence[str]) -> ctypes.CDLL:
    """Return C++ text as a library, from the cache if it is there. A failure is an ``OSError``."""
    asked = os.environ.get("CXX", "g++")
    if (compiler := shutil.which(asked)) is None:
        raise FileNotFoundError(f"the C++ compiler {asked} was not found")
    command = [compiler, *_FLAGS, *flags]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trl_explore")
    kept = cache / f"{name}-{_fingerprint(command, source, headers)}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as folder:
        built, file = Path(folder, kept.name), Path(folder, f"{name}.cpp")
        file.write_text(source)
        _build([*command, *(f"-I{x.parent}" for x in headers), str(file), "-o", str(built)])
        with suppress(OSError):  # With a read-only cache, each process builds its own.
            _keep(built, kept)
        return ctypes.CDLL(str(built))


def _fingerprint(command: list[str], source: str, headers: Sequence[Path]) -> str:
    program = os.stat(command[0])
    parts = (
        (source, [path.read_bytes() for path in headers]),
        (os.path.realpath(command[0]), program.st_size, program.st_mtime_ns, command[1:]),
        sorted(torch.cpu.get_capabilities().items()),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _build(command: list[str]) -> None:
    run = functools.partial(
        subprocess.run, capture_output=True, errors="replace", timeout=_MOST_SECONDS
    )
    wishes = [["-fopenmp", _UNALIGNED_MOVES]] * (platform.machine() == "x86_64") + [["-fopenmp"]]
    try:
        if all(run([*command, *flags]).returncode for flags in wishes):
            run(command, check=True)  # Apple's clang has no OpenMP. The loops then use one thread.
    except subprocess.SubprocessError as error:
        raise OSError(_reason(error)) from None


def _keep(built: Path, kept: Path) -> None:
    """Add the file in one step, so that no other process loads half of it."""
    kept.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
        partial = Path(shutil.copy(built, folder))
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(kept)


def _reason(error: Exception) -> str:
    lines = (getattr(error, "stderr", None) or str(error)).splitlines()
    return next((line for line in lines if "error" in line), lines[0]).strip()
