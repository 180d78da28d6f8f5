"""A user's own YAML files, however they were saved."""

import argparse
import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader

from trl_explore.recipes.cli.arguments import PATH_KEY, bonuses_named
from trl_explore.recipes.cli.tuning import flattened
from trl_explore.recipes.cli.typed_config import offer
from trl_explore.recipes.configs.shared.bonus import shortest
from trl_explore.recipes.configs.shared.classes import is_class_name
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.runs import SettingError
from trl_explore.runs.folder import check_format, check_not_cut_short


class _Loader(get_yaml_loader()):  # type: ignore[misc]
    """OmegaConf's loader, except that ``010`` is ten and not octal, and a path is always text."""

    def construct_document(self, node: yaml.Node) -> Any:
        self._mark_paths(node, "")
        return super().construct_document(node)

    def _mark_paths(self, node: yaml.Node, key: str) -> None:
        if isinstance(node, yaml.MappingNode):
            for name, value in node.value:
                self._mark_paths(value, f"{key}.{name.value}".lstrip("."))
        is_text = isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null")
        if is_text and PATH_KEY.fullmatch(key):
            node.tag = "tag:yaml.org,2002:str"

    def decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.decimal)


class UserFiles:
    """Read the files under ``--config-dir``.

    The file that ``--config-name`` names needs no ``defaults`` list, and may make a choice as
    ``env: atari`` or ``env: {name: atari}``. A run's ``config.yaml`` is such a file.

    Attributes:
        keys: those that the files set. A run's own config has every key, and adds none.
        all_keys: those, and the keys of a run's own config too.
    """

    def __init__(self, recipe: str, schema: type[RunConfig], options: argparse.Namespace) -> None:
        self.recipe, self.groups, self.options = recipe, schema.GROUPS, options
        self.schema, self._were_used = schema, False
        self.keys: list[str] = []
        self.all_keys: list[str] = []
        fields = dataclasses.fields(schema)
        self._sections = [field.name for field in fields if dataclasses.is_dataclass(field.type)]

    def check_were_used(self) -> None:
        if self.options.config_dir is not None and not self._were_used:
            raise SettingError(
                f"No file in {self.options.config_dir} was used: name one with --config-name, and "
                f"call it something other than {self.recipe}."
            )

    def read(self, path: Path, name: str) -> tuple[dict[str, Any], dict[str, str | None]]:
        """Return a file's values, and its ``# @package`` header."""
        self._were_used = True
        try:
            # YAML's own reader knows the byte-order marks.
            text = yaml.reader.Reader(path.read_bytes()).buffer.strip("\ufeff\0")
            check_not_cut_short(text.encode(), path)
            header = file_config_source.FileConfigSource._get_header_dict(text)
            values = yaml.load(text, _Loader)
        except yaml.reader.ReaderError as error:
            raise SettingError(f"{path} cannot be read as text: save it as UTF-8.") from error
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1
            raise SettingError(
                f"{path}, line {line}, is not valid YAML: {error.problem}."
            ) from error
        except (OSError, ValueError) as error:
            raise SettingError(f"{path} cannot be read: {error}") from error
        if not isinstance(values, dict):
            raise SettingError(f"{path} must hold `key: value` lines, but has none.")
        values, is_primary = _tidied(values), _stem(name) == _stem(self.options.config_name or "")
        if is_primary or header["package"] == "_global_" or not (header["package"] or "/" in name):
            self._make_choices(values, path, is_primary=is_primary)
        return values, header

    def _make_choices(self, values: dict[str, Any], path: Path, *, is_primary: bool) -> None:
        self.all_keys += [key for key, _ in flattened(values)]
        if "format_version" not in values:
            self.keys += [key for key, _ in flattened(values)]
        else:
            check_format(values.pop("format_version"), path)
            values.pop("out", None)
        if (recipe := values.pop("recipe", self.recipe)) != self.recipe:
            raise SettingError(f"{path} is for {recipe}: use that recipe.")
        defaults = values.get("defaults") or []
        if not isinstance(defaults, list):
            raise SettingError(f"In {path}, defaults must be a list.")
        includes, overrides, choices = [self.recipe] if is_primary else [], [], {}
        for entry in defaults:
            key = next(iter(entry), "") if isinstance(entry, dict) else entry
            if (
                group := str(key).removeprefix("override ").lstrip("/")
            ) in self.groups and entry != key:
                choices[group] = entry[key]
            elif str(key).startswith("override "):
                overrides.append(entry)
            elif str(entry).lstrip("/") != self.recipe:
                includes.append(entry)
        for section in self._sections:
            # A heading whose keys are commented out. But `bonus: null` may be meant as `none`.
            if values.get(section, {}) is None and "none" not in self.groups.get(section, ()):
                del values[section]
        for group in self.groups:
            if not isinstance(values.get(group, {}), dict):
                choices[group] = values.pop(group)
            elif "name" in values.get(group, {}):
                choices[group] = values[group].pop("name")
        for group, choice in choices.items():
            choice = "null" if choice is None else shortest(str(choice))
            offer(self.schema, group, choice)
            overrides.append({f"override /{group}": choice})
        swept = dict(flattened(values)).get("hydra.sweeper.params.bonus", "")
        for name in filter(is_class_name, bonuses_named([f"bonus={swept}"])):
            offer(self.schema, "bonus", name)
        # Hydra wants the overrides last.
        values["defaults"] = [*includes, *([] if "_self_" in includes else ["_self_"]), *overrides]


def _tidied(value: Any) -> Any:
    """Nest dotted keys, and let ``1e6`` be a whole number."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if isinstance(value, list):
        return [x if isinstance(x, dict) else _tidied(x) for x in value]
    if not isinstance(value, dict):
        return value
    nested: dict[str, Any] = {}
    for key, entry in value.items():
        # Hydra's sweeps and classes' names have dots of their own, and arguments are as typed.
        if (
            key == "hydra"
            or is_class_name(key)
            or re.fullmatch(r"\w*kwargs|read_as|info_keys", str(key))
        ):
            nested[key] = entry
            continue
        first, dot, rest = str(key).partition(".")
        parts = [nested.get(first), _tidied({rest: entry} if dot else entry)]
        if parts[0] is None:
            nested[first] = parts[1]
        else:  # Such as `env: atari` beside `env.id: Pong`.
            mappings = [part if isinstance(part, dict) else {"name": part} for part in parts]
            nested[first] = OmegaConf.to_container(OmegaConf.merge(*mappings))
    return nested


def _stem(name: str) -> str:
    return name.removesuffix(".yaml").removesuffix(".yml")


@contextmanager
def reading_user_files(
    recipe: str, schema: type[RunConfig], options: argparse.Namespace
) -> Iterator[UserFiles]:
    """Have Hydra read folders through :class:`UserFiles`. It has no public hook for that."""
    files, stock = UserFiles(recipe, schema, options), file_config_source.FileConfigSource

    # Hydra keeps a registered source as long as it has the stock one's name.
    class FileConfigSource(file_config_source.FileConfigSource):
        def _find(self, name: str) -> Path | None:
            paths = (Path(self.path, _stem(name) + suffix) for suffix in (".yaml", ".yml"))
            return next((path for path in paths if path.is_file()), None)

        def is_config(self, config_path: str) -> bool:
            return self._find(config_path) is not None

        def load_config(self, config_path: str) -> ConfigResult:
            if (path := self._find(config_path)) is None:
                return super().load_config(config_path)
            values, header = files.read(path, config_path)
            return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), header)

    SourcesRegistry.instance().types["file"] = FileConfigSource
    try:
        yield files
    finally:
        SourcesRegistry.instance().types["file"] = stock
