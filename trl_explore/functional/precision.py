"""Stepping out of autocast."""

from contextlib import AbstractContextManager, nullcontext

import torch


def full_precision(device: torch.device) -> AbstractContextManager:
    """Switch autocast off. Meta tensors have none, and torch refuses to be asked about it."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def at_least_float32(value: torch.Tensor) -> torch.Tensor:
    """Undo autocast's halving, and leave float64 as it is."""
    return value if value.dtype == torch.float64 else value.float()
