"""The command line as people type it, put as Hydra's grammar needs it."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from trl_explore.recipes.cli.typed_config import offer
from trl_explore.recipes.configs.shared.bonus import bonus_class, own_arguments, shortest
from trl_explore.recipes.configs.shared.classes import CLASS_NAME, is_class_name
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.runs import SettingError
from trl_explore.runs.files import SWEEP_RECORD, as_path

# An argument of the user's own class is theirs to name, so its name says nothing of its type.
_OWN_ARGUMENT = r"(.*[.+_])?(kwargs|wrappers)\..*"
PATH_KEY = re.compile(rf"(?!{_OWN_ARGUMENT})\+*(out|resume|init_from|(.*\.)?load|.*[._]dir)")
_IN_PLUS = re.compile(rf"(?<![\w.])(['\"]?)({CLASS_NAME})\1\s*:")
_NOTES = ("multirun.yaml", SWEEP_RECORD)
_SCIENTIFIC = re.compile(r"\d[\d_]*(\.\d*)?[eE]\+?\d\d?")


def split_arguments(recipe: str, argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Parse Hydra's options, which may stand among the overrides. Return them, and their words."""
    parser = get_args_parser()
    parser.prog, parser.usage = recipe, "%(prog)s [key=value ...]; see --help"
    options = parser.parse_intermixed_args(list(argv))
    return options, [word for word in argv if word not in (*options.overrides, "-h", "--help")]


def tidy(
    overrides: Sequence[str],
    schema: type[RunConfig],
    *,
    is_sweep: bool = False,
    folder: Path | None = None,
) -> list[str]:
    """Quote paths, so that they may hold any character, and let ``1e3`` be a whole number.

    In a sweep, a plain ``out=`` names the folder that holds its runs. If the sweep is being
    resumed, that is now ``folder``.
    """
    tidied, named = [], bonuses_named(overrides) if "bonus" in schema.GROUPS else []
    for name in map(shortest, named):
        if name in schema.GROUPS["bonus"]:
            offer(schema, "bonus", name)
    for override in overrides:
        key, equals, value = override.partition("=")
        if key.removesuffix(".name") in schema.GROUPS:  # Or it would change only the label.
            key = key.removesuffix(".name")
        # In a dictionary's key, a colon needs a backslash.
        if key.lstrip("+") in ("bonus.plus", "env.wrappers"):
            value = _IN_PLUS.sub(lambda found: found[2].replace(":", "\\:") + ":", value)
        key = _as_argument(key, schema, named)
        choices = value.split(",") if is_sweep else [value]
        if key == "encoder" and is_class_name(value):
            raise SettingError(
                f"encoder={value} is not allowed: your own network goes in network.encoder or "
                "bonus.encoder."
            )
        choices = list(map(shortest, choices)) if key == "bonus" else choices
        if is_sweep and key == "out" and len(choices) == 1 and "${" not in value:
            if folder is None:
                _check_sweep_folder(as_path(value.strip("'\"")))
            key, choices = "hydra.sweep.dir", [str(as_path(value))]
        if key == "hydra.sweep.dir" and folder is not None:
            continue
        if PATH_KEY.fullmatch(key):
            is_plain = value not in ("", "null") and value[0] not in "'\""
            choices = [quoted(choice) for choice in choices] if is_plain else [value]
        elif re.fullmatch(_OWN_ARGUMENT, key):
            choices = [_text_unless_it_parses(choice) for choice in choices]
        else:
            choices = [_whole_if_it_is(choice) for choice in choices]
        tidied.append(key + equals + ",".join(choices))
    return tidied if folder is None else [*tidied, f"hydra.sweep.dir={quoted(str(folder))}"]


def bonuses_named(overrides: Sequence[str]) -> list[str]:
    """Return each choice of ``bonus=``, and the classes in ``bonus.plus``."""
    names = []
    for key, _, value in (override.partition("=") for override in overrides):
        if key in ("bonus", "bonus.name"):
            names += re.findall(r"[^,()'\"\s]+", value.removeprefix("choice("))
        elif key.lstrip("+") == "bonus.plus":
            names += [found[2] for found in _IN_PLUS.finditer(value.replace("\\", ""))]
    return names


def _as_argument(key: str, schema: type[RunConfig], bonuses: list[str]) -> str:
    """Let ``bonus.kwargs.width=3`` need no ``+``, and let a user's ``bonus.width=3`` mean that."""
    section, _, name = key.partition(".")
    if section == "bonus" and bonuses and not hasattr(schema.GROUPS["bonus"]["none"], name):
        own = (own_arguments(bonus_class(x)) for x in bonuses if is_class_name(x))
        key = f"bonus.kwargs.{name}" if any(name in x for x in own) else key
    return (
        f"++{key.lstrip('+')}"
        if re.search(r"(kwargs|read_as|info_keys)(\.|$)", key) and key[0] != "~"
        else key
    )


def parsed(overrides: Sequence[str]) -> dict[str, Any]:
    """Return each key's value, or for a swept key its text."""
    return {
        override.key_or_group: override.get_value_string()
        if override.is_sweep_override()
        else override.value()
        for override in OverridesParser.create().parse_overrides(list(overrides))
    }


def _check_sweep_folder(folder: Path) -> None:
    """A sweep whose runs were all refused leaves empty folders and notes. Those may stay."""
    if any(path.is_file() and path.name not in _NOTES for path in folder.rglob("*")):
        other_way = ", or finish that sweep with resume=" * (folder / SWEEP_RECORD).exists()
        raise SettingError(f"out={folder} already holds files: choose a new folder{other_way}.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingError(f"out={folder} cannot be made: {error.strerror}.") from error


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _text_unless_it_parses(value: str) -> str:
    """Hydra's grammar refuses ``~/maps`` and ``données``, which can only be text."""
    if not re.search(r"[][{}(),'\"]", value):
        try:
            OverridesParser.create().parse_override(f"key={value}")
        except HydraException:
            return quoted(value)
    return value


def _whole_if_it_is(text: str) -> str:
    if text.startswith("[") or text.endswith("]"):  # A list, or in a sweep a piece of one.
        return re.sub(r"[^\[\],\s]+", lambda found: _whole_if_it_is(found[0]), text)
    is_whole = _SCIENTIFIC.fullmatch(text) and float(text).is_integer() and float(text) < 2**53
    return str(int(float(text))) if is_whole else text
