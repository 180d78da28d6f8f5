"""Handing a user's own YAML files to Hydra."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf._utils import get_yaml_loader

from trl_explore.recipes.cli.arguments import PATH_KEY, flattened, nested
from trl_explore.recipes.cli.scripts import Recipe
from trl_explore.recipes.common.classes import forbid_imports_from
from trl_explore.recipes.common.settings import groups_of
from trl_explore.runs import SettingError
from trl_explore.runs.folder import upgraded_config


class _Loader(get_yaml_loader()):  # type: ignore[misc]
    """OmegaConf's loader, except that ``010`` is ten and not octal, and a path is always text."""

    def construct_document(self, node: yaml.Node) -> Any:
        self._mark(node, "")
        return super().construct_document(node)

    def _mark(self, node: yaml.Node, key: str) -> None:
        if isinstance(node, yaml.MappingNode):
            for name, value in node.value:
                self._mark(value, f"{key}.{name.value}".lstrip("."))
        elif node.tag.endswith((":int", ":float", ":bool")) and PATH_KEY.fullmatch(key):
            node.tag = "tag:yaml.org,2002:str"
        elif node.tag.endswith(":int") and node.value.isdecimal():
            node.value = str(int(node.value))


class UserFiles:
    """The files under ``--config-dir``, which go into Hydra's store as they are named.

    A file may have dotted keys, and may make a choice as ``env: atari``. A run's ``config.yaml``
    is such a file.

    Attributes:
        swept: the overrides that the files' ``hydra.sweeper.params`` hold.
    """

    def __init__(self, recipe: Recipe, folder: str | None) -> None:
        self._recipe, self._folder = recipe, None if folder is None else Path(folder).expanduser()
        self._offered: set[Path] = set()
        self.swept: list[str] = []
        if self._folder is not None and not self._folder.is_dir():
            raise SettingError(f"The config folder '{folder}' not found.")

    def offer(self, name: str) -> bool:
        """Store a file, or each file of a group, with those that it includes. Is there any?"""
        if self._folder is None:
            return False
        stems = (glob.escape(name.lstrip("/")), f"{glob.escape(name.lstrip('/'))}/*")
        patterns = [f"{stem}.{suffix}" for stem in stems for suffix in ("yaml", "yml")]
        paths = [path for pattern in patterns for path in self._folder.glob(pattern)]
        for path in set(paths) - self._offered:
            self._offered.add(path)
            self._store(path, path.parent.relative_to(self._folder).as_posix())
        return bool(paths)

    def check_were_used(self) -> None:
        if self._folder is not None and not self._offered:
            raise SettingError(f"No file in {self._folder} was used: name one with --config-name.")

    def _store(self, path: Path, group: str) -> None:
        values = read_yaml(path)
        header = re.search(rb"# *@package +([\w.]+)", path.read_bytes().replace(b"\0", b""))
        package = header[1].decode() if header else None
        if package == "_global_" or (package is None and group == "."):
            values = self._as_whole_config(values, path)
        for entry in values.get("defaults", ()):
            name = str(next(iter(entry)) if isinstance(entry, dict) else entry)
            name = name.split()[-1].partition("@")[0]
            self.offer(name[1:] if name.startswith("/") else f"{group}/{name}")
        store = ConfigStore.instance()
        store.store(path.stem, values, None if group == "." else group, package)

    def _as_whole_config(self, values: dict[str, Any], path: Path) -> dict[str, Any]:
        recipe, groups = self._recipe, groups_of(self._recipe.config)
        if "format_version" in values:
            made_by, values = upgraded_config(values, path)
            if path.with_name("metrics.csv").exists():  # It still lies in its run's folder.
                forbid_imports_from(path.parent)
            dropped = ("out", "script", "code", "hydra", "defaults")
            values = {key: x for key, x in values.items() if key.split(".")[0] not in dropped}
            values |= {"origin": True, "recipe": made_by}
        if (name := values.pop("recipe", recipe.name)) not in (recipe.name, recipe.config.TUNED):
            raise SettingError(f"{path} is for {name}: use that recipe.")
        if not isinstance(defaults := values.pop("defaults", None) or [], list):
            raise SettingError(f"In {path}, defaults must be a list.")
        flat, includes, overrides = {}, list[Any](), list[Any]()
        for entry in defaults:
            key = str(next(iter(entry), "") if isinstance(entry, dict) else entry)
            if (group := key.removeprefix("override ").lstrip("/")) in groups and entry != key:
                flat[f"{group}.name"] = entry[key]
            elif group != recipe.config.TUNED:
                (overrides if key.startswith("override ") else includes).append(entry)
        sections = {x for x, y in vars(recipe.config()).items() if hasattr(y, "__dict__")}
        for key, value in flattened(values):
            # A heading whose keys are commented out. But `bonus: null` may be meant as `none`.
            if not (value is None and key in sections and "none" not in groups.get(key, ())):
                flat[f"{key}.name" if key in groups else key] = value
        if "resume" in flat and flat["resume"] is not None:
            raise SettingError("resume= belongs on the command line.")
        values = nested(flat)
        sweeper = values.get("hydra", {}).get("sweeper", {})
        if params := sweeper.get("params"):
            sweeper["params"] = {f"{k}.name" if k in groups else k: x for k, x in params.items()}
            self.swept += [f"{key}={value}" for key, value in sweeper["params"].items()]
        own = [] if "_self_" in includes else ["_self_"]
        return values | {"defaults": [*includes, *own, *overrides]}  # Hydra wants overrides last.

    def placeholders(self, keys: Iterable[str]) -> dict[str, Any]:
        """Return a config in which Hydra finds each of ``keys``, unless that names a group."""
        own = [key for key in keys if not self.offer(key) and not re.match("hydra[./]", key)]
        return nested(dict.fromkeys(own, "???"))


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = yaml.load(path.read_bytes(), _Loader)
    except yaml.reader.ReaderError as error:
        raise SettingError(f"{path} cannot be read as text: save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        raise SettingError(f"{path}, line {line}, is not valid YAML: {error.problem}.") from error
    except (OSError, ValueError) as error:
        raise SettingError(f"{path} cannot be read: {error}") from error
    if not isinstance(values, dict):
        raise SettingError(f"{path} must hold `key: value` lines, but has none.")
    return values
