"""Building, caching and calling our C++ loops.

They include no torch header, so they build in a second or two and work with any torch version. A
build is kept in the user's cache folder, under a name that depends on the source, the compiler and
the CPU, since the nodes of a cluster often share one home folder.
"""

import ctypes
import functools
import hashlib
import os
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

_FLAGS: tuple[str, ...] = ("-std=c++17", "-shared", "-fPIC", "-O3", "-march=native")
_FLAGS += ("-ffp-contract=fast", "-fno-math-errno")
_MOST_SECONDS = 120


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
        return _load(Path(__file__).with_name(f"{name}.cpp"))
    except (OSError, subprocess.SubprocessError) as error:
        warnings.warn(
            f"{name}.cpp could not be built ({_reason(error)}), so slower loops in plain torch "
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


def _load(source: Path) -> ctypes.CDLL:
    name = os.environ.get("CXX", "g++")
    if (compiler := shutil.which(name)) is None:
        raise FileNotFoundError(f"the C++ compiler {name} was not found")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trl_explore")
    kept = cache / f"{source.stem}-{_fingerprint(source, compiler)}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, kept.name)
        _build(compiler, source, built)
        with suppress(OSError):  # With a read-only cache, each process builds its own.
            _keep(built, kept)
        return ctypes.CDLL(str(built))


def _fingerprint(source: Path, compiler: str) -> str:
    program = os.stat(compiler)
    parts = (
        [path.read_bytes() for path in (source, source.with_name("vectors.h"))],
        (os.path.realpath(compiler), program.st_size, program.st_mtime_ns, _FLAGS),
        sorted(torch.cpu.get_capabilities().items()),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _build(compiler: str, source: Path, built: Path) -> None:
    command = [compiler, *_FLAGS, str(source), "-o", str(built)]
    run = functools.partial(
        subprocess.run, capture_output=True, errors="replace", timeout=_MOST_SECONDS
    )
    if run([*command, "-fopenmp"]).returncode:
        run(command, check=True)  # Apple's clang has no OpenMP. The loops then use one thread.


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
