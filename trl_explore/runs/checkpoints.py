"""A run's checkpoints: TorchRL's format, flushed to the disk and checked when read."""

import shutil
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torchrl.checkpoint import (
    Checkpoint,
    CheckpointError,
    CheckpointRotation,
    StateDictCheckpointAdapter,
)

from trl_explore.data.files import flush_to_disk
from trl_explore.runs.errors import RunError
from trl_explore.runs.files import read_tensors, writing
from trl_explore.runs.folder import FORMAT_VERSION, check_format
from trl_explore.runs.migrations import upgrade_checkpoint
from trl_explore.runs.progress import say


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Saved(NamedTuple):
    """A checkpoint that passed its checks. Its tensors are mapped from the files."""

    path: Path
    frames: int
    states: dict[str, Any]


class Checkpoints:
    """The ``checkpoints/`` of a run folder: one folder each, with one file for each part."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"

    def paths(self) -> list[Path]:
        """Return all checkpoints, whether intact or not, newest first."""
        return sorted(self.folder.glob("checkpoint-" + "[0-9]" * 12), reverse=True)

    def save(self, parts: Mapping[str, Stateful], number: int, keep: int) -> None:
        """Add a checkpoint under its final name once it is whole, and only then drop old ones."""
        checkpoint = _FlushedCheckpoint()
        for name, part in parts.items():
            checkpoint.register(name, part, adapter=_OneFile(payload_format="torch"))
        with writing(self.folder):
            CheckpointRotation(self.folder, keep_last=keep).save(
                checkpoint, step=number, metadata={"format_version": FORMAT_VERSION}
            )

    def newest_intact(self, only: Collection[str] | None = None) -> Saved | None:
        """Read the newest checkpoint whose parts, or ``only`` those, are undamaged."""
        paths = self.paths()
        for path in paths:
            try:
                manifest = Checkpoint.manifest(path)
                version, parts = manifest["metadata"]["format_version"], manifest["components"]
                names = ["run", *(only or parts)]
                files = {name: path / parts[name]["path"] / "state.pt" for name in names}
            except (CheckpointError, OSError, ValueError, KeyError, TypeError, AttributeError):
                say(f"Skipping the damaged {path.name}: its manifest cannot be read.")
                continue
            check_format(version, path)
            try:
                states = {name: read_tensors(file) for name, file in files.items()}
            except RunError as error:
                say(f"Skipping the damaged {path.name}: {error}")
                continue
            if version < FORMAT_VERSION:
                upgrade_checkpoint(states)
            return Saved(path, states["run"]["frames"], states)
        if paths:
            raise RunError(f"Every checkpoint in {self.folder} is damaged. None was changed.")
        return None

    def tidy(self, intact: Saved | None) -> None:
        """Remove what a killed save left, and put damaged checkpoints out of the rotation."""
        with writing(self.folder):
            for leftover in self.folder.glob(".checkpoint-*"):
                say("Removing the remains of a save that was cut short.")
                shutil.rmtree(leftover)
            for path in self.paths():
                if intact is not None and path.name > intact.path.name:
                    path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:6]}"))


class _OneFile(StateDictCheckpointAdapter):
    def save(self, component: Stateful, path: Path, **_: Any) -> None:
        path.mkdir(parents=True)
        # Through Python's file, since torch's own writer does not say why a write failed.
        with (path / self.state_torch).open("wb") as file:
            torch.save(component.state_dict(), file)


class _FlushedCheckpoint(Checkpoint):
    """Without this, a power cut could lose the new checkpoint after the old one is gone."""

    def save(self, path: Path, **options: Any) -> Path:
        saved = super().save(path, **options)
        for file in saved.rglob("*"):
            if file.is_file():
                flush_to_disk(file)
        return saved
