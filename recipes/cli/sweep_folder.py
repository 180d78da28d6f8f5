"""A sweep's folder: the names of its runs, and the record from which it is finished."""

import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from trl_explore.recipes.cli.arguments import (
    PATH_KEY,
    parsed,
    quoted,
    split_arguments,
    whole_numbers,
)
from trl_explore.recipes.cli.composing import resumed
from trl_explore.recipes.cli.scripts import Recipe
from trl_explore.recipes.common import RunConfig
from trl_explore.recipes.common.classes import forbid_imports_from
from trl_explore.recipes.common.settings import value_at, walk
from trl_explore.runs import SettingError
from trl_explore.runs.files import SWEEP_RECORD, as_path, writing
from trl_explore.runs.folder import FORMAT_VERSION, check_format, is_run, read_config, read_summary

# Hydra's other keys can name a function to call, or a shell command.
_PLAIN_HYDRA = re.compile(
    r"hydra/(launcher|sweeper)=\w+|hydra\.(mode|sweeper\.max_batch_size)=\w+|hydra\.sweep\.\w+=.*"
    r"|hydra\.launcher\.(?!_|python|setup|teardown)\w+=[\w.:-]+"
)
_LONGEST_NAME = 150  # In bytes. Most file systems allow 255.


def swept_keys(overrides: Sequence[str]) -> list[str]:
    """Return the keys with several values. A later override replaces an earlier one."""
    given = OverridesParser.create().parse_overrides(list(overrides))
    is_swept = {x.key_or_group.removesuffix(".name"): x.is_sweep_override() for x in given}
    return [key for key in is_swept if is_swept[key]]


def in_sweep_folder(overrides: Sequence[str], finishing: Path | None) -> list[str]:
    """Let a plain ``out=`` name the folder that holds the runs, unless that is ``finishing``."""
    out, folder = str(parsed(overrides).get("out", "${")), finishing
    is_plain = "${" not in out and "out" not in swept_keys(overrides)
    if is_plain and folder is None:
        _check_is_unused(folder := as_path(out))
    if folder is None:
        return list(overrides)
    replaced = {"hydra.sweep.dir", *["out"] * is_plain}
    kept = [x for x in overrides if not parsed([x]).keys() & replaced]
    return [*kept, f"hydra.sweep.dir={quoted(str(folder))}"]


def _check_is_unused(folder: Path) -> None:
    """A sweep whose runs were all refused leaves empty folders and notes. Those may stay."""
    notes = ("multirun.yaml", SWEEP_RECORD)
    if any(path.is_file() and path.name not in notes for path in folder.rglob("*")):
        other_way = ", or finish that sweep with resume=" * (folder / SWEEP_RECORD).exists()
        raise SettingError(f"out={folder} already holds files: choose a new folder{other_way}.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)


def run_name(number: int, overrides: Sequence[str], swept: Sequence[str]) -> str:
    """Return a name such as ``3_bonus=rnd_seed=1``. The number keeps it unique when it is cut."""
    values = {k.removesuffix(".name"): x for k, x in whole_numbers(parsed(overrides)).items()}

    def shown(value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        text = f"{value:.3g}" if isinstance(value, float) and len(text) > 8 else text
        return re.sub(r"[^\w.+-]+", "-", text.strip('[]{}"')).rstrip(".")

    name = "_".join([str(number), *(f"{x}={shown(values[x])}" for x in swept if x in values)])
    return name.encode()[:_LONGEST_NAME].decode(errors="ignore")


@dataclass
class SweepRecord:
    """What ``sweep.json`` holds.

    Attributes:
        arguments: the command line that began the sweep.
        working_directory: where that was typed.
        changes: the overrides that were added when it was resumed.
        swept: the keys that differ between its runs.
        is_search: whether a sweeper chose the values, so that they cannot be listed again.
        is_ours: whether the recipe is the package's, and no copy of the same name.
    """

    recipe: str
    arguments: list[str]
    working_directory: str
    changes: list[str] = field(default_factory=list)
    swept: list[str] = field(default_factory=list)
    is_search: bool = False
    is_ours: bool = True

    @classmethod
    def read(cls, folder: Path) -> "SweepRecord":
        path = folder / SWEEP_RECORD
        try:
            values = json.loads(path.read_bytes())
            check_format(values.pop("format_version"), path)
            return cls(**values)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise SettingError(
                f"{path} cannot be read ({error}): resume the sweep's runs one at a time."
            ) from error

    def write(self, folder: Path) -> None:
        """Each of its runs writes the same record, perhaps at the same time."""
        path = folder / SWEEP_RECORD
        has_another = path.exists() and self.read(folder).arguments != self.arguments
        if has_another and any(map(is_run, folder.iterdir())):
            raise SettingError(f"{folder} already holds another sweep: choose a new folder.")
        with writing(path):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
                text = json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1)
                (partial := Path(scratch, SWEEP_RECORD)).write_text(text + "\n")
                partial.replace(path)


def sweep_to_finish(recipe: Recipe, overrides: Sequence[str]) -> tuple[Path, SweepRecord] | None:
    """If ``resume=`` names a sweep, return its folder, and its record with the other overrides."""
    given = parsed(overrides)
    folder = as_path(str(given.pop("resume", None)))
    if "resume" not in parsed(overrides) or not (folder / SWEEP_RECORD).is_file():
        return None
    record = SweepRecord.read(folder)
    if (record.recipe, record.is_ours) != (recipe.name, recipe.is_ours):
        name = record.recipe if record.is_ours else f"your {record.recipe}.py"
        raise SettingError(f"resume={folder} is a sweep of {name}: use that recipe.")
    if record.is_search:
        raise SettingError(
            f"resume={folder} is a search, whose sweeper chose each trial's values. Resume its "
            "runs one at a time, or search again in a new folder."
        )
    resumable = {key for key, _, rules in walk(recipe.config()) if rules["resumable"]}
    for key in given:
        is_launching = key.startswith(("hydra.launcher.", "hydra/launcher"))
        if key in record.swept or not (key in resumable or is_launching):
            raise SettingError(
                f"{key} cannot change when a sweep is resumed. Only hydra.launcher.* and the keys "
                "that --help marks with * can, unless the sweep is over them."
            )
    if swept := swept_keys(overrides):
        raise SettingError(f"{swept[0]} takes one value when a sweep is resumed.")
    kept = [x for x in record.changes if not parsed([x]).keys() & given.keys()]
    check_recorded_command(
        recipe.name, folder, [*record.arguments, *kept], record.working_directory, given
    )
    record.changes = kept + [x for x in overrides if "resume" not in parsed([x])]
    if os.path.isdir(record.working_directory):  # Its relative paths begin there.
        folder = folder.absolute()
        os.chdir(record.working_directory)
    return folder, record


def check_recorded_command(
    recipe: str, folder: Path, words: Sequence[str], directory: str, retyped: Collection[str]
) -> None:
    """Refuse a sweep's recorded command if it could run code of the folder's choosing.

    Args:
        recipe: the sweep's.
        folder: the sweep's.
        words: its recorded arguments.
        directory: where they were typed.
        retyped: the keys that the user has now given other values.
    """
    forbid_imports_from(folder)
    options = split_arguments(recipe, words)
    start = Path(directory if Path(directory).is_dir() else ".")
    configs = start / (options.config_dir or "")
    faults = []
    files = {"--config-name": configs / (options.config_name or ""), "directory": start}
    for override in options.overrides:
        key, _, value = override.lstrip("+~").partition("=")
        if key in retyped or (PATH_KEY.fullmatch(key) and "@" not in key):
            continue
        is_hydras = re.match(r"/?hydra\b", key) or "@" in key
        may_be_a_file = "." not in key or "/" in key
        if (is_hydras and not _PLAIN_HYDRA.fullmatch(f"{key}={value}")) or (
            may_be_a_file and (".." in override or re.search(r"(^|[=+,\['\"])/|\$", override))
        ):
            faults.append(override)
        if options.config_dir and may_be_a_file:
            files[override] = configs / key
    faults += [name for name, x in files.items() if x.resolve().is_relative_to(folder.resolve())]
    if faults:
        raise SettingError(
            f"{folder} records a command whose {faults[0]} could run code that came with the "
            "folder. Resume its runs one at a time, or type a hydra.launcher key yourself."
        )


def left_to_do(recipe: Recipe, config: RunConfig, changed: Collection[str]) -> RunConfig | None:
    """Return the config that starts or resumes a sweep's run, or None if it has finished.

    A run that has begun keeps its saved config, apart from the keys in ``changed``.
    """
    if not is_run(folder := as_path(str(config.out))):
        return config
    changes = {key: value_at(config, key) for key in changed if not key.startswith("hydra")}
    saved, now = read_config(folder)[1], resumed(recipe, folder, changes)
    has_same_goal = (saved["total_frames"], saved["eval"]["stop_at"]) == (
        now.total_frames,
        now.eval.stop_at,
    )
    if has_same_goal and read_summary(folder) is not None:
        return None
    now.check_together()
    return dataclasses.replace(now, out=config.out)
