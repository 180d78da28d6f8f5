"""The command line as people type it, put as Hydra's grammar needs it."""

import argparse
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Quote, QuotedString
from hydra.errors import HydraException

from trl_explore.modules.specs import INDEX
from trl_explore.recipes.common.classes import CLASS_NAME, is_class_name
from trl_explore.recipes.common.settings import groups_of
from trl_explore.runs import SettingError

# These hold dictionaries whose keys are the user's, and whose values must arrive as typed.
_FREE_FORM = r"(\w*kwargs|wrappers|plus|read_as|info_keys|labels|hydra)"
_OWN_ARGUMENT = rf"(.*[.+])?{_FREE_FORM}\..*"
PATH_KEY = re.compile(
    rf"\+*(hydra\..*dir|(?!{_OWN_ARGUMENT})(out|resume|init_from|(.*\.)?load|.*[._]dir))"
)
_PART = re.compile(rf"(?<=\w){INDEX}")  # As in stats[0:2], whose brackets need backslashes.
_CLASS_AS_KEY = re.compile(rf"(?<![\w.])(['\"]?)({CLASS_NAME})\1\s*:")


def split_arguments(recipe: str, argv: Sequence[str]) -> argparse.Namespace:
    """Parse the options, which may stand among the overrides. ``flags`` are those for Hydra."""
    parser = argparse.ArgumentParser(recipe, "%(prog)s [key=value ...]; see --help", add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    for option in ("--config-dir -cd", "--config-name -cn", "--package -p"):
        parser.add_argument(*option.split())
    parser.add_argument("--cfg", "-c", choices=("job", "hydra"))
    options = parser.parse_intermixed_args(list(argv))
    options.flags = ["--multirun"] * (options.multirun and not options.help)
    if options.cfg == "hydra":
        options.flags += ["--cfg=hydra", f"--package={options.package or 'hydra'}"]
    return options


def tidy(overrides: Sequence[str], schema: type, *, is_sweep: bool = False) -> list[str]:
    """Let ``env=atari`` set ``env.name``, and quote paths so that they may hold any character."""
    tidied = []
    for override in overrides:
        key, equals, value = override.partition("=")
        if key == "encoder" and is_class_name(value):
            raise SettingError(
                f"encoder={value} is not allowed: your own network goes in network.encoder or "
                "bonus.encoder."
            )
        if "hydra:runtime.choices" in value:
            raise SettingError(f"In {key}, write a choice as ${{bonus.name}} or ${{env.name}}.")
        if (group := key.lstrip("+")) in groups_of(schema) and equals:
            key = f"{group}.name"
            if value.startswith("glob("):
                (pattern,) = OverridesParser.create().parse_overrides([f"{key}={value}"])
                names = cast(Glob, pattern.value()).filter(list(groups_of(schema)[group]))
                value = ",".join(names) or quoted(value)
        if key.lstrip("+") in ("bonus.plus", "env.wrappers"):  # A colon in a key needs a backslash.
            value = _CLASS_AS_KEY.sub(lambda found: found[2].replace(":", "\\:") + ":", value)
        if key.endswith(("observation_keys", "read_as")) and not re.search("['\"]", value):
            value = _PART.sub(lambda found: re.sub(r"[][:,]", r"\\\g<0>", found[0]), value)
        values = value.split(",") if is_sweep else [value]
        if PATH_KEY.fullmatch(key) and value not in ("", "null") and value[0] not in "'\"":
            value = ",".join(map(quoted, values))
        elif re.fullmatch(_OWN_ARGUMENT, key):
            value = ",".join(map(_text_unless_it_parses, values))
        # Or Hydra would refuse the entries that a file's dictionary lacks.
        key = f"++{key}" if value.startswith("{") and key[:1].isalpha() else key
        tidied.append(key + equals + value)
    return tidied


def parsed(overrides: Sequence[str]) -> dict[str, Any]:
    """Return each key's value, or for a swept key its text."""
    return {
        x.key_or_group: x.get_value_string() if x.is_sweep_override() else x.value()
        for x in OverridesParser.create().parse_overrides(list(overrides))
    }


def bonuses_in_sweep(overrides: Sequence[str]) -> list[str]:
    """Return each choice of ``bonus=``."""
    text = str(parsed(overrides).get("bonus.name", ""))
    return re.findall(r"[^,()'\"\s]+", text.removeprefix("choice("))


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _text_unless_it_parses(value: str) -> str:
    """Hydra's grammar refuses ``~/maps`` and ``données``, which can only be text."""
    if not re.search(r"[][{}(),'\"]", value):
        try:
            parsed([f"key={value}"])
        except HydraException:
            return quoted(value)
    return value


def flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key with its value, but for those that are still missing."""
    for key, value in values.items():
        if isinstance(value, Mapping) and not re.fullmatch(_FREE_FORM, str(key).split(".")[-1]):
            yield from flattened(value, f"{prefix}{key}.")
        elif value != "???":
            yield f"{prefix}{key}", value


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return dotted keys as dictionaries within dictionaries."""
    whole: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        holder = functools.reduce(_section_of, sections, whole)
        holder[name] = value
    return whole


def _section_of(holder: dict[str, Any], name: str) -> dict[str, Any]:
    holder[name] = dict(holder[name]) if isinstance(holder.get(name), Mapping) else {}
    return holder[name]


def whole_numbers(value: Any) -> Any:
    """Let ``1e6`` be a whole number, except among the arguments of a user's class."""
    if isinstance(value, Mapping):
        return {
            key: entry if re.fullmatch(_FREE_FORM, str(key)) else whole_numbers(entry)
            for key, entry in value.items()
        }
    if isinstance(value, list):
        return list(map(whole_numbers, value))
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value
