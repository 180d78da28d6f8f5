"""Room for replay: on a device, or in memory-mapped files."""

import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def allocate(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, memmap_dir: Path | None
) -> Tensor:
    """Return an uninitialised tensor, which is a file in ``memmap_dir`` if that is given."""
    if memmap_dir is None:
        return torch.empty(shape, dtype=dtype, device=device)
    memmap_dir.mkdir(parents=True, exist_ok=True)
    # The mapping outlives the file's name, so the space is freed however the process ends.
    with tempfile.NamedTemporaryFile(dir=memmap_dir) as file:
        _reserve(file, math.prod(shape) * dtype.itemsize)
        mapped = torch.from_file(file.name, shared=True, size=math.prod(shape), dtype=dtype)
    return mapped.view(*shape)


def _reserve(file: Any, size: int) -> None:
    """Claim a file's space now. A mapped page that the disk has no room for kills the process."""
    if size and hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.path.dirname(file.name)) from error
