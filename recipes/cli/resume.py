"""``resume=``: the saved config goes on top of the tuned values, and few keys may differ."""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from trl_explore.recipes.cli.arguments import PATH_KEY, parsed, quoted, split_arguments
from trl_explore.recipes.cli.typed_config import check_is_whole, from_values, literal, offer
from trl_explore.recipes.configs.shared.classes import forbid_imports_from
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.recipes.configs.shared.settings import walk
from trl_explore.runs import SettingError
from trl_explore.runs.files import as_path
from trl_explore.runs.folder import read_config

# Hydra's other keys can name a function to call, or a shell command.
_PLAIN_HYDRA = re.compile(
    r"hydra/(launcher|sweeper)=\w+|hydra\.(mode|sweeper\.max_batch_size)=\w+|hydra\.sweep\.\w+=.*"
    r"|hydra\.launcher\.(?!_|python|setup|teardown)\w+=[\w.:-]+"
)


class Resumed:
    """The run, if any, that a command line resumes.

    Attributes:
        overrides: what to put before the user's own.
    """

    def __init__(self, recipe: str, schema: type[RunConfig], overrides: Sequence[str]) -> None:
        given = parsed(overrides)
        self.saved: RunConfig | None = None
        self.overrides: list[str] = []
        if given.get("resume") is None:
            return
        self.folder = as_path(str(given["resume"]))
        made_by, values = read_config(self.folder)
        forbid_imports_from(self.folder)
        if made_by != recipe:
            raise SettingError(f"resume={self.folder} is a run of {made_by}: use that recipe.")
        check_is_whole(schema, values, self.folder)
        self.saved = from_values(schema, values | {"out": None})
        values, choices = literal(asdict(self.saved)), []
        for key, holder, field in walk(self.saved):
            if key in given and isinstance(getattr(holder, field.name), dict):
                # A dictionary that is given replaces the saved one. Hydra would merge them.
                functools.reduce(dict.__getitem__, key.split(".")[:-1], values)[field.name] = None
        for group in schema.GROUPS:
            # Checked now, since another choice's keys would not even merge with the saved ones.
            choice = values[group].pop("name")
            _refuse_change(group, choice, given.get(group, choice))
            offer(schema, group, choice)
            choices.append({f"override /{group}": choice})
        node = {"defaults": ["_self_", *choices], **values}
        ConfigStore.instance().store("config", node, group="saved", package="_global_")
        self.overrides = ["saved@_global_=config"]

    @classmethod
    def of_folder(cls, recipe: str, schema: type[RunConfig], folder: Path) -> "Resumed":
        return cls(recipe, schema, [f"resume={quoted(str(folder))}"])

    def check(self, config: RunConfig) -> None:
        """Refuse, by name, whatever differs from the saved config and cannot."""
        if self.saved is None:
            if config.resume is not None:
                raise SettingError("resume= belongs on the command line.")
            return
        if config.out and as_path(config.out).resolve() != self.folder.resolve():
            raise SettingError(
                f"out={config.out} cannot apply, since a resumed run goes on in its own folder: "
                "copy the folder first, or use init_from=."
            )
        for group in config.GROUPS:
            _refuse_change(group, getattr(self.saved, group).name, getattr(config, group).name)
        for (key, holder, field), (_, saved, _) in zip(walk(config), walk(self.saved), strict=True):
            if not field.metadata["resumable"] and key not in ("out", "resume"):
                _refuse_change(key, getattr(saved, field.name), getattr(holder, field.name))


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
    options = split_arguments(recipe, words)[0]
    start = Path(directory if Path(directory).is_dir() else ".")
    configs = start / (options.config_dir or "")
    faults = [f"--{x}" for x in ("config_path", "experimental_rerun") if getattr(options, x)]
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


def _refuse_change(key: str, saved: Any, asked: Any) -> None:
    if asked != saved:
        raise SettingError(
            f"{key}={asked} cannot apply to a resumed run, which has {key}={saved}: leave it "
            "out, or start a new run from this one with init_from=."
        )
