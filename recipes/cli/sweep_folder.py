"""A sweep's folder: the names of its runs, and the record from which it is finished."""

import json
import os
import re
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from trl_explore.recipes.cli.arguments import parsed
from trl_explore.recipes.cli.resume import Resumed
from trl_explore.recipes.configs.shared.conditions import value_at
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.recipes.configs.shared.settings import walk
from trl_explore.runs import SettingError
from trl_explore.runs.files import SWEEP_RECORD, as_path, writing
from trl_explore.runs.folder import FORMAT_VERSION, check_format, is_run, read_summary

_LONGEST_NAME = 150  # In bytes. Most file systems allow 255.


def swept_keys(overrides: Sequence[str], sweeper: Any) -> list[str]:
    """Return the keys with several values, on the command line or in ``hydra.sweeper.params``."""
    in_file = [f"{key}={values}" for key, values in (sweeper.get("params") or {}).items()]
    given = OverridesParser.create().parse_overrides([*in_file, *overrides])
    is_swept = {x.key_or_group: x.is_sweep_override() for x in given}
    return [key for key in is_swept if is_swept[key]]


def run_name(number: int, overrides: Sequence[str], swept: Sequence[str]) -> str:
    """Return a name such as ``3_bonus=rnd_seed=1``. The number keeps it unique when it is cut."""
    values = parsed(overrides)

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
    """

    recipe: str
    arguments: list[str]
    working_directory: str
    changes: list[str] = field(default_factory=list)
    swept: list[str] = field(default_factory=list)
    is_search: bool = False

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


def sweep_to_finish(
    recipe: str, schema: type[RunConfig], overrides: Sequence[str]
) -> tuple[Path, SweepRecord] | None:
    """If ``resume=`` names a sweep, return its folder, and its record with the other overrides."""
    given = parsed(overrides)
    folder = as_path(str(given.pop("resume", None)))
    if "resume" not in parsed(overrides) or not (folder / SWEEP_RECORD).is_file():
        return None
    record = SweepRecord.read(folder)
    if record.recipe != recipe:
        raise SettingError(f"resume={folder} is a sweep of {record.recipe}: use that recipe.")
    if record.is_search:
        raise SettingError(
            f"resume={folder} is a search, whose sweeper chose each trial's values. Resume its "
            "runs one at a time, or search again in a new folder."
        )
    resumable = {key for key, _, entry in walk(schema()) if entry.metadata["resumable"]}
    for key in given:
        is_launching = key.startswith(("hydra.launcher.", "hydra/launcher"))
        if key in record.swept or not (key in resumable or is_launching):
            raise SettingError(
                f"{key} cannot change when a sweep is resumed. Only hydra.launcher.* and the keys "
                "that --help marks with * can, unless the sweep is over them."
            )
    if swept := swept_keys(overrides, {}):
        raise SettingError(f"{swept[0]} takes one value when a sweep is resumed.")
    kept = [x for x in record.changes if not parsed([x]).keys() & given.keys()]
    record.changes = kept + [x for x in overrides if "resume" not in parsed([x])]
    if os.path.isdir(record.working_directory):  # Its relative paths begin there.
        folder = folder.absolute()
        os.chdir(record.working_directory)
    return folder, record


def left_to_do(recipe: str, config: RunConfig, changed: Collection[str]) -> RunConfig | None:
    """Return the config that starts or resumes a sweep's run, or None if it has finished.

    A run that has begun keeps its saved config, apart from the keys in ``changed``.
    """
    if not is_run(folder := as_path(str(config.out))):
        return config
    saved: Any = Resumed.of_folder(recipe, type(config), folder).saved
    goal = saved.total_frames, saved.eval.stop_at
    for key, holder, entry in walk(saved):
        if key in changed:
            setattr(holder, entry.name, value_at(config, key))
    if goal == (saved.total_frames, saved.eval.stop_at) and read_summary(folder) is not None:
        return None
    saved.resume = str(folder)
    saved.check_together()
    return saved
