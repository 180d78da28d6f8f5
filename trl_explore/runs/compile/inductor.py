"""What Inductor needs, and its options for steps that are made of many small operators."""

import functools
import gc
import os
import shutil
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch


def missing_build_tool() -> str | None:
    """Name what Inductor needs and this machine lacks, if anything."""
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", default)
    if shutil.which(compiler) is None:
        return f"A C++ compiler ({compiler})"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python.h, which the C++ compiler needs,"
    return None


def inductor_options(device: torch.device) -> dict[str, Any]:
    """Return ``torch.compile``'s ``options``. A GPU keeps the defaults, stride checks included."""
    # Inductor warns of its own code when it compiles `diagonal`.
    warnings.filterwarnings("ignore", "`torch._prims_common.check`", FutureWarning)
    warnings.filterwarnings("ignore", r"Using lock_\(\) inside")  # TorchRL's SACLoss does.
    if device.type != "cpu":
        return {}
    options = {
        # Checking each intermediate tensor would take a sixth of a small step.
        "size_asserts": False,
        "alignment_asserts": False,
        # The patterns are slow to load, and would undo the tracer's choice of matrix products.
        "pattern_matcher": False,
        "cpp.use_decompose_tanh": True,
        "aot_inductor.enable_line_tables": False,  # They are for debuggers, and slow every build.
    }
    if sys.platform == "linux":
        # Or it builds a test program for each vector width that the CPU says it has.
        options["cpp.vec_isa_ok"] = True
    return {name: value for name, value in options.items() if _is_known(name, value)}


@functools.cache
def _is_known(name: str, value: bool) -> bool:
    """Options come and go between torch's versions."""
    try:
        torch.compile(lambda: None, options={name: value})
    except RuntimeError:
        return False
    return True


@contextmanager
def gc_paused() -> Iterator[None]:
    """Compiling makes so many objects that Python would search all of torch again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
