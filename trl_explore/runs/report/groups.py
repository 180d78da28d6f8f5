"""Finding runs, and grouping them by what differs in their configs."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trl_explore.runs.errors import RunError
from trl_explore.runs.files import as_path
from trl_explore.runs.folder import is_run, read_config, read_summary
from trl_explore.runs.metrics import Row, read_rows
from trl_explore.runs.progress import say
from trl_explore.runs.report.statistics import curve

# Runs that differ only in these are repeats of one experiment.
_BOOKKEEPING = (
    "seed",
    "out",
    "script",
    "resume",
    "logger",
    "report_every",
    "replay.memmap_dir",
    "env.asynchronous",
    "eval.every",
    "eval.objective",
)
_BOOKKEEPING_SECTIONS = ("checkpoint_", "coverage.", "env.info_keys")
# Which code made a run: the package's version, and hashes of the script and the user's modules.
_VERSION, _CODE = "versions.trl_explore", "code."
# Scores under different values of these cannot share an axis.
_TASK_KEYS = ("env.name", "env.id", "env.size")


@dataclass
class SavedRun:
    folder: Path
    seed: Any
    settings: dict[str, str]
    rows: list[Row]
    summary: dict[str, Any] | None


@dataclass
class Group:
    label: str
    runs: list[SavedRun]

    @property
    def settings(self) -> dict[str, str]:
        return self.runs[0].settings

    def curve(self, across: str, figure: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the curve of its finished runs, or if it has none, of the others."""
        finished = [run.rows for run in self.runs if run.summary is not None]
        runs = finished or [run.rows for run in self.runs]
        return curve(runs, across, figure, have_ended=bool(finished))


@dataclass
class Task:
    title: str
    groups: list[Group]
    differing_keys: list[str]
    name: str = ""
    """A short one, such as its env's id."""


def read_runs(paths: Iterable[Path]) -> tuple[list[SavedRun], list[str]]:
    """Return the runs in or under ``paths``, and why any that were found there are left out."""
    runs, faults, seen = [], [], set()
    for path in map(as_path, paths):
        if not (folders := list(_run_folders(path))):
            raise RunError(f"{path} {'holds no run' if path.exists() else 'does not exist'}.")
        for folder in folders:
            if folder.resolve() not in seen:
                seen.add(folder.resolve())
                try:
                    runs.append(_read(folder))
                except RunError as error:
                    if folder == path:
                        raise
                    faults.append(str(error))
    if not runs:
        raise RunError(faults[0])
    for fault in faults:
        say(f"Left out: {fault}")
    _note_versions(runs)
    return runs, faults


def _note_versions(runs: list[SavedRun]) -> None:
    """An unfinished run has no summary, and takes the version of the run that is most like it."""
    versions = [(run, (run.summary or {}).get("versions", {}).get("trl_explore")) for run in runs]
    known = [(run.settings, version) for run, version in versions if version is not None]
    for run, version in versions if known else ():
        if version is None:
            _, version = max(known, key=lambda x: len(x[0].items() & run.settings.items()))
        run.settings[_VERSION] = str(version)


def without_repeats(runs: list[SavedRun]) -> tuple[list[SavedRun], list[str]]:
    """Keep each experiment's first finished run of a seed, and say which others repeat it."""
    first: dict[Any, SavedRun] = {}
    repeats = {}
    for run in sorted(runs, key=lambda run: run.summary is None):
        experiment = (frozenset(run.settings.items()), str(run.seed))
        if (kept := first.setdefault(experiment, run)) is not run and run.seed is not None:
            repeats[run.folder] = f"{run.folder}: it repeats seed {run.seed} of {kept.folder}."
            say(f"Left out: {repeats[run.folder]}")
    return [run for run in runs if run.folder not in repeats], list(repeats.values())


def _run_folders(path: Path) -> Iterator[Path]:
    for folder, children, _ in os.walk(path, followlinks=True):
        children[:] = sorted((x for x in children if not x.startswith(".")), key=_by_number)
        # Other programs call their files config.yaml too.
        if is_run(Path(folder)) and b"format_version" in Path(folder, "config.yaml").read_bytes():
            children.clear()
            yield Path(folder)
        elif "checkpoints" in children and Path(folder, "metrics.csv").exists():
            children.clear()
            yield Path(folder)  # It was a run, and reading it will say what has become of it.


def _by_number(name: str) -> list[Any]:
    """So that a sweep's run 10 comes after its run 9."""
    return [int(x) if place % 2 else x for place, x in enumerate(re.split(r"([0-9]+)", name))]


def _read(folder: Path) -> SavedRun:
    recipe, config = read_config(folder)
    settings = {
        key: value
        for key, value in _flat({"recipe": recipe, **config})
        if key not in _BOOKKEEPING and not key.startswith(_BOOKKEEPING_SECTIONS)
    }
    rows = read_rows(folder / "metrics.csv")
    return SavedRun(folder, config.get("seed"), settings, rows, read_summary(folder))


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            yield f"{prefix}{key}", text


def by_task(
    runs: list[SavedRun], ignore: Collection[str] = (), task_keys: Collection[str] = ()
) -> list[Task]:
    """Split runs into tasks and those into groups, overlooking the keys under ``ignore``."""
    for ignored in ignore:
        found = [
            (x, key) for x in runs for key in x.settings if f"{key}.".startswith(f"{ignored}.")
        ]
        if not found:
            raise RunError(f"No run has the key {ignored}, so it cannot be ignored.")
        for run, key in found:
            del run.settings[key]
    for key in task_keys:
        if not any(key in run.settings for run in runs):
            raise RunError(f"No run has the key {key}, so it cannot tell tasks apart.")
    tasks, task_keys = [], [*_TASK_KEYS, *task_keys]
    # Runs that train only an encoder are never compared with agents.
    kinds = [[run for run in runs if ("probe.frames" in run.settings) == x] for x in (False, True)]
    for same_task in (part for kind in kinds for part in _split(kind, task_keys)):
        keys = list({key: None for run in same_task for key in run.settings})
        differing = [key for key in keys if len(_split(same_task, [key])) > 1]
        telling = _telling_keys(same_task, differing)
        groups = [
            Group(_method_label(alike[0], telling), alike) for alike in _split(same_task, differing)
        ]
        first = same_task[0]
        name = first.settings.get("env.id") or first.settings.get("env.name", "")
        name = f"{name} {_label(first, task_keys[2:])}".strip()
        tasks.append(Task(_label(first, task_keys), groups, differing, name))
    names = [task.name for task in tasks]
    for task in tasks:
        task.name = task.name if names.count(task.name) == 1 else task.title
    return tasks


def method_labels(tasks: list[Task]) -> list[list[str]]:
    """Name each task's groups alike in all tasks, though their tuned values may differ."""
    keys: list[str] = []
    for task in tasks:
        runs = [group.runs[0] for group in task.groups]
        candidates = sorted([*keys, *_choices_first(task.differing_keys)], key=_is_origin)
        keys += [key for key in _fewest_keys(runs, candidates) if key not in keys]
    # What other code made is another method, even on another task.
    runs = [group.runs[0] for task in tasks for group in task.groups]
    for key in _choices_first(list({key: None for run in runs for key in run.settings})):
        if (key == "recipe" or _is_origin(key)) and key not in keys:
            having = [run for run in runs if key in run.settings]
            if len(_split(having, [*keys, key])) > len(_split(having, keys)):
                keys.append(key)
    return [[_method_label(group.runs[0], keys) for group in task.groups] for task in tasks]


def _split(runs: list[SavedRun], keys: Iterable[str]) -> list[list[SavedRun]]:
    parts: dict[tuple[str | None, ...], list[SavedRun]] = {}
    for run in runs:
        parts.setdefault(tuple(run.settings.get(key) for key in keys), []).append(run)
    return list(parts.values())


def _is_origin(key: str) -> bool:
    return key == _VERSION or key.startswith(_CODE)


def _telling_keys(runs: list[SavedRun], differing: list[str]) -> list[str]:
    """All settings if they are few, and whatever else is needed to tell the groups apart."""
    ordered = _choices_first(differing)
    settings = [key for key in ordered if not _is_origin(key)]
    return _fewest_keys(runs, ordered, settings if len(settings) <= 3 else [])


def _choices_first(keys: list[str]) -> list[str]:
    """Each choice moves many keys. Hashes come last, since they say the least."""

    def rank(key: str) -> tuple[bool, ...]:
        is_choice = key == "recipe" or key.endswith(".name")
        return key.startswith(_CODE), key == _VERSION, not is_choice

    return sorted(keys, key=rank)


def _fewest_keys(
    runs: list[SavedRun], candidates: list[str], given: Iterable[str] = ()
) -> list[str]:
    telling = list(given)
    for key in candidates:
        if len(_split(runs, [*telling, key])) > len(_split(runs, telling)):
            telling.append(key)
    return telling


def _method_label(run: SavedRun, keys: list[str]) -> str:
    """Return a label such as ``bonus=rnd``, or ``ppo_bonus (code 3fa2c1)``."""
    label = _label(run, [x for x in keys if not _is_origin(x)]) or run.settings.get("recipe", "all")
    origins = [
        f"{'version' if key == _VERSION else 'code'} {run.settings[key]}"
        for key in keys
        if _is_origin(key) and key in run.settings
    ]
    return f"{label} ({', '.join(origins)})" if origins else label


def _label(run: SavedRun, keys: Iterable[str]) -> str:
    known = [key for key in keys if key in run.settings]
    return " ".join(f"{key.removesuffix('.name')}={run.settings[key]}" for key in known)
