"""Writing files so that a crash or a full disk damages none, and reading them with care."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch

from trl_explore.data.files import open_replacement
from trl_explore.runs.errors import RunError

# In a sweep's folder: the command that began it.
SWEEP_RECORD = "sweep.json"


def as_path(text: str | Path) -> Path:
    """Expand ``~``, but leave an unknown ``~name`` as it is. A sweep's run may go by its number."""
    path = Path(os.path.expanduser(text))
    if path.name.isdecimal() and (path.parent / SWEEP_RECORD).is_file() and not path.exists():
        return next(path.parent.glob(f"{path.name}_*/"), path)
    return path


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report the system's refusal to write ``path`` as a :class:`RunError`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # `torch.save` answers a failed write with an error of its own, which hides the cause.
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        if cause is None:
            raise
        raise RunError(f"{path} could not be written: {cause.strerror or cause}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """As :func:`open_replacement`, with a refusal to write as a :class:`RunError`."""
    with writing(path), open_replacement(path) as file:
        yield file


def read_tensors(path: Path) -> Any:
    """Map a ``torch.save`` file onto the CPU, running none of its code. Damage is an error."""
    try:
        # torch writes a checksum for each record, but does not look at it when it loads.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise ValueError("a checksum does not match")
        return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except Exception as error:  # Damage shows as almost any kind.
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0].split(". ")[0]
        raise RunError(f"{path} cannot be read ({reason}).") from error
