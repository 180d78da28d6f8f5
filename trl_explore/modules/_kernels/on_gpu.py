"""Deciding whether a Triton kernel may run: each is compared with the plain loop on first use."""

import importlib
import os
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

# Runs some loops, a kernel's module or the plain one, on a small fixed problem.
Trial = Callable[..., Sequence[Tensor]]

_TOLERANCE = 5e-3  # Of the largest value. It allows for TF32 in the plain loop's products.
_verdicts: dict[tuple, ModuleType | None] = {}


def serves(tensor: Tensor) -> bool:
    is_allowed = os.environ.get("TRL_EXPLORE_KERNELS") != "0"
    return is_allowed and tensor.is_cuda and tensor.dtype == torch.float32


def checked(name: str, plain: ModuleType, trial: Trial, device: torch.device, *sizes: Any) -> Any:
    """Return the module ``name`` if ``trial(loops, device, *sizes)`` agrees with ``plain``'s.

    Otherwise return ``plain``, and warn once.
    """
    if (key := (name, device, sizes)) not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return plain  # A capture cannot read the comparison's result.
        _verdicts[key] = _tried(name, plain, lambda loops: trial(loops, device, *sizes))
    return _verdicts[key] or plain


def _tried(name: str, plain: ModuleType, trial: Trial) -> ModuleType | None:
    expected = trial(plain)
    try:
        kernel = importlib.import_module(f"{__package__}.{name}")
        pairs = zip(trial(kernel), expected, strict=True)
        if all((x - y).abs().max() <= _TOLERANCE * y.abs().max() for x, y in pairs):
            return kernel
        reason = "its results differ from the plain loop's"
    except Exception as error:  # Triton, its compiler and the driver each have their own.
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"
    warnings.warn(
        f"The GPU kernel {name} is not used ({reason}), so slower loops in plain torch take its "
        "place. Set TRL_EXPLORE_KERNELS=0 to accept this.",
        RuntimeWarning,
        stacklevel=1,
    )
    return None


def examples(device: torch.device, *shapes: Sequence[int]) -> list[Tensor]:
    """Return fixed numbers in [-1, 1), without moving the global generator."""
    fixed = torch.Generator().manual_seed(0)
    return [(2 * torch.rand(*x, generator=fixed, device="cpu") - 1).to(device) for x in shapes]
