"""Claiming a run's folder, and reading what describes it."""

import itertools
import json
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from filelock import BaseFileLock, FileLock, Timeout

from trl_explore.runs import migrations
from trl_explore.runs.errors import RunError, SettingError
from trl_explore.runs.files import SWEEP_RECORD, as_path, replacing, writing

FORMAT_VERSION = 3

_LOCK = ".lock"
_LEFT_BY_A_FAILED_START = {_LOCK, ".config.yaml.partial"}


def claim_new(out: str | None, recipe: str) -> tuple[Path, BaseFileLock]:
    """Make and lock a run folder: ``out``, or else ``runs/<recipe>/<time>``."""
    try:
        folder = _unused_folder(recipe) if out is None else as_path(out)
        folder.mkdir(parents=True, exist_ok=True)
        check_is_unused(folder)
    except OSError as error:
        raise SettingError(f"The run folder cannot be made ({error}): set out=.") from error
    held = lock(folder)
    check_is_unused(folder)  # Again, since another run may have come and gone before the lock.
    return folder, held


def check_is_unused(folder: Path) -> None:
    if folder.is_dir() and {path.name for path in folder.iterdir()} - _LEFT_BY_A_FAILED_START:
        other_way = ", or continue that run with resume=" if is_run(folder) else ""
        raise SettingError(f"out={folder} already holds files: choose a new folder{other_way}.")


def lock(folder: Path) -> BaseFileLock:
    """Keep other runs out of ``folder``. The system frees the lock however this process ends."""
    held = FileLock(folder / _LOCK)
    with writing(folder):
        try:
            held.acquire(blocking=False)
        except Timeout:
            raise RunError(f"{folder} is in use by another run: stop that one first.") from None
    return held


def _unused_folder(recipe: str) -> Path:
    stem = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    for number in itertools.count():
        folder = Path("runs", recipe, f"{stem}_{number}" if number else stem)
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return folder


def is_run(folder: Path) -> bool:
    return (folder / "config.yaml").is_file()


def title_of(folder: Path, config: Mapping[str, Any]) -> str:
    """Name a run in its plots. In a sweep, its folder's name says what sets it apart."""
    recipe, env = config["recipe"], config.get("env", {})
    task = env.get("id") or env.get("name")
    title = f"{recipe} on {task}" if task else recipe
    apart = folder.name.partition("_")[2] if (folder.parent / SWEEP_RECORD).exists() else ""
    return f"{title}: {apart}" if apart else title


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    # The version goes last, since most of a YAML file is valid YAML too.
    saved = {**config, "out": str(folder), "resume": None, "format_version": FORMAT_VERSION}
    with replacing(folder / "config.yaml") as file:
        yaml.safe_dump(saved, file, encoding="utf-8", allow_unicode=True, sort_keys=False)


def read_config(folder: Path) -> tuple[str, dict[str, Any]]:
    """Return the name of a run's recipe, and its config."""
    path = folder / "config.yaml"
    if not is_run(folder):
        fault = "has no config.yaml" if folder.exists() else "does not exist"
        if (inner := next(folder.glob("*/config.yaml"), None)) is not None:
            fault = f"holds runs. Name one at a time, such as {inner.parent}"
        raise RunError(f"{folder} is not a run folder: it {fault}.")
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise RunError(f"{path} cannot be read: {' '.join(str(error).split())}") from error
    return upgraded_config(config, path)


def upgraded_config(config: Any, path: Path) -> tuple[str, dict[str, Any]]:
    """Return the recipe's name, and the config in the present format, from a file's contents."""
    if not isinstance(config, dict) or not {"recipe", "format_version"} <= config.keys():
        raise RunError(
            f"{path} was cut short, or is not a run's config: it lacks recipe or format_version."
        )
    check_format(version := config.pop("format_version"), path)
    if version < FORMAT_VERSION:
        migrations.upgrade_config(config, path)
    return str(config.pop("recipe")), config


def read_summary(folder: Path) -> dict[str, Any] | None:
    """Return a run's summary, or None unless it is solved or has reached its ``total_frames``."""
    path = folder / "summary.json"
    if not path.exists():
        return None
    try:
        summary = json.loads(path.read_bytes())
        check_format(summary["format_version"], path)
        config = read_config(folder)[1]
        is_solved = "stop_at" in summary and summary["stop_at"] == config["eval"]["stop_at"]
        return summary if is_solved or summary["frames"] >= config["total_frames"] else None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RunError(f"{path} cannot be read ({error}): resume= writes it again.") from error


def check_format(version: Any, path: Path) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise RunError(
            f"{path} has format_version {version}, and this trl_explore reads up to "
            f"{FORMAT_VERSION}: upgrade trl_explore."
        )
