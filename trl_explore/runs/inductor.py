"""How Inductor is set up for steps that are made of many small operators."""

import functools
import gc
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from trl_explore.runs.bundling import bundled_kernels


@contextmanager
def tuned_for(device: torch.device) -> Iterator[None]:
    """What is compiled inside can run only once the block has ended."""
    # Loaded whole before `bundled_kernels` starts a thread that needs parts of it.
    from torch._inductor import compile_fx, config  # noqa: F401

    # Inductor warns of its own code when it compiles `diagonal`.
    warnings.filterwarnings("ignore", "`torch._prims_common.check`", FutureWarning)
    # Checking each intermediate tensor would take a sixth of a small step.
    options: dict[str, Any] = {"size_asserts": False, "alignment_asserts": False}
    if is_cpu := device.type == "cpu":
        # The patterns are slow to load, and would undo `plain_products`.
        options |= {"pattern_matcher": False, "cpp.use_decompose_tanh": True}
        options["aot_inductor.enable_line_tables"] = False  # For debuggers. They slow every build.
    if is_cpu and sys.platform == "linux":
        # Or it builds a test program for each vector width that the CPU says it has.
        options["cpp.vec_isa_ok"] = True
    known = {name: x for name, x in options.items() if _has(config, name)}
    with config.patch(known), bundled_kernels() if is_cpu else nullcontext():
        yield


def _has(config: Any, name: str) -> bool:
    """Settings come and go between torch's versions."""
    *sections, key = name.split(".")
    return hasattr(functools.reduce(lambda x, part: getattr(x, part, None), sections, config), key)


@contextmanager
def garbage_left_alone() -> Iterator[None]:
    """Compiling makes so many objects that Python would search all of torch again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
