"""From the values that a user gives to a checked config.

Hydra composes what the user gives. Under that go the tuned values of a new run, or the saved ones
of a resumed run. Those depend on values such as ``env.size``, by which Hydra cannot choose a file.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from trl_explore.recipes.cli.arguments import flattened, nested, whole_numbers
from trl_explore.recipes.cli.messages import explained, keys_in, unknown_choice
from trl_explore.recipes.cli.scripts import Recipe
from trl_explore.recipes.cli.user_files import read_yaml
from trl_explore.recipes.common import RunConfig
from trl_explore.recipes.common.bonus_config import bonus_class, keys_of, own_arguments, shortest
from trl_explore.recipes.common.classes import forbid_imports_from, is_class_name
from trl_explore.recipes.common.settings import (
    check_are_arguments,
    check_value,
    groups_of,
    holds,
    value_at,
    walk,
)
from trl_explore.runs import SettingError, say
from trl_explore.runs.files import as_path
from trl_explore.runs.folder import read_config

Values = dict[str, Any]  # By dotted key.

_CONFIGS = Path(__file__).parents[1] / "configs"
_MOST_PASSES = 5


def compose(recipe: Recipe, given: Mapping[str, Any], swept: Sequence[str] = ()) -> RunConfig:
    """Return the config of a new or resumed run. ``swept`` names a sweep's bonuses."""
    values = dict(flattened(whole_numbers(given)))
    is_repeat = values.pop("origin", None)  # A run's own config has every key, and chose none.
    with explained(recipe.config):
        _read_bonus_keys(recipe.config, values, swept)
        if values.get("resume") is not None:
            config = resumed(recipe, as_path(str(values["resume"])), values)
        else:
            config = _checked(_with_tuned(recipe, values))
            config.fill_in({".".join(key.split(".")[:2]) for key in values}, recipe.name)
    bonus = getattr(config, "bonus", None)
    unused = {} if bonus is None else bonus.fit_to_sweep(swept)
    config.check_together()
    typed = [] if is_repeat else [f"{key}." for key in values if "." in key]
    for key, reason in (config.unused_keys() | unused).items():
        if any(x.startswith(f"{key}.") or key.startswith(x) for x in typed):
            say(f"Warning: {key} has no effect, since {reason}.")
    config.origin = config.origin or recipe.origin(config)
    return config


def _read_bonus_keys(schema: type[RunConfig], values: Values, swept: Sequence[str]) -> None:
    """Give our own classes their short names, and let a user's ``bonus.width`` be an argument."""
    if "bonus" not in groups_of(schema):
        return
    if is_class_name(values.get("bonus.name")):
        values["bonus.name"] = shortest(values["bonus.name"])
    check_are_arguments("bonus.kwargs", values.get("bonus.kwargs"))
    plus = values.get("bonus.plus")
    named = dict.fromkeys(plus if isinstance(plus, dict) else (), "bonus.plus")
    named |= dict.fromkeys([values.get("bonus.name"), *swept], "bonus")
    kinds = [bonus_class(name, key) for name, key in named.items() if is_class_name(name)]
    own = {x for kind in kinds for x in own_arguments(kind)}
    for name in own:
        if f"bonus.{name}" in values and not hasattr(groups_of(schema)["bonus"]["none"], name):
            kwargs = values.get("bonus.kwargs") or {}
            values["bonus.kwargs"] = {**kwargs, name: values.pop(f"bonus.{name}")}


def _typed(schema: type[RunConfig], values: Values) -> DictConfig:
    """Return the defaults of the choices that ``values`` make, with ``values`` on top."""
    chosen = {}
    for group, options in groups_of(schema).items():
        name = values.get(f"{group}.name", value_at(schema(), group))
        if name not in options:
            raise unknown_choice(group, "null" if name is None else name, options)
        chosen[group] = options[name]
    typed: Any = OmegaConf.merge(schema(**chosen), nested(values))
    return typed


def _checked(typed: DictConfig) -> RunConfig:
    config: Any = OmegaConf.to_object(typed)
    for key, value, rules in walk(config):
        check_value(key, value, rules)
    return config


# A new run.


def _with_tuned(recipe: Recipe, given: Values) -> DictConfig:
    """Later values win: the env's file, the preset's file, and what is given."""
    schema, folder = recipe.config, recipe.config.TUNED
    preset = f"{folder}/preset/{given.get('preset.name', value_at(schema(), 'preset'))}"
    blocks = list(_blocks(recipe, preset))
    if not _read(recipe, preset).get("ignore_env_file"):
        plain = {key: x for when, block in blocks for key, x in block.items() if not when}
        env = (plain | given).get("env.name", value_at(schema(), "env"))
        if not _read(recipe, f"{folder}/env/{env}"):
            env = getattr(groups_of(schema)["env"].get(env), "TUNED_LIKE", None) or env
        blocks = [*_keeping_the_usual_bonus(recipe, f"{folder}/env/{env}", given), *blocks]
    if "env.observation_keys" in given:  # The tuned picks may name entries that are now gone.
        picks = ("network.observation_keys", "bonus.observation_keys")
        blocks = [(when, {k: x for k, x in own.items() if k not in picks}) for when, own in blocks]
    tuned = {k: x for when, block in blocks for k, x in block.items() if not when}
    for _ in range(_MOST_PASSES):  # A condition may be on a value that another one decides.
        choices = {k: x for k, x in (tuned | given).items() if k.endswith(".name")}
        # Such as a preset's `env.id` under another env, or a key that a user's copy has dropped.
        known = set(keys_in(OmegaConf.to_object(_typed(schema, choices))))
        typed = _typed(schema, {k: x for k, x in tuned.items() if k in known} | given)
        last, tuned = tuned, {k: x for w, b in blocks if holds(w, typed) for k, x in b.items()}
        if tuned == last:
            break
    if not recipe.is_ours:
        _warn_of_unknown_keys(recipe, tuned)
    return typed


def _keeping_the_usual_bonus(
    recipe: Recipe, file: str, given: Values
) -> Iterator[tuple[str, Values]]:
    """An env's file may choose a bonus, unless the user sets a key that only the usual one has."""
    for condition, values in _blocks(recipe, file):
        if "bonus.name" in values and "bonus" in groups_of(recipe.config):
            usual = value_at(recipe.config(), "bonus")
            own = {} if usual == "none" else keys_of(bonus_class(usual))
            only_usual = own.keys() - keys_of(bonus_class(values["bonus.name"]))
            if any(f"bonus.{key}" in given for key in only_usual):
                del values["bonus.name"]
        yield condition, values


def _blocks(recipe: Recipe, name: str) -> Iterator[tuple[str, Values]]:
    """Yield a file's values, each block after its condition, which may be empty."""
    file = dict(_read(recipe, name))
    if like := file.pop("like", None):
        yield from _blocks(recipe, like)
    file.pop("ignore_env_file", None)
    conditional = file.pop("when", {})
    for condition, values in {"": file, **conditional}.items():
        yield condition, dict(flattened(values))


def _read(recipe: Recipe, name: str) -> Mapping[str, Any]:
    """A file in ``configs/`` beside the script wins over ours. A choice need not have one."""
    paths = (x / f"{name}.yaml" for x in (recipe.path.with_name("configs"), _CONFIGS))
    return next((whole_numbers(read_yaml(path)) for path in paths if path.is_file()), {})


def _warn_of_unknown_keys(recipe: Recipe, keys: Iterable[str]) -> None:
    """A tuned key may be for another choice. One that no choice has is misspelt, or was dropped."""
    known = set(keys_in(recipe.config()))
    for group, options in groups_of(recipe.config).items():
        known.update(key for node in options.values() for key in keys_in(node, f"{group}."))
    for key in sorted(set(keys) - known):
        say(f"Warning: a tuned file sets {key}, but {recipe.name} has no such key.")


# A saved run.


def saved_config(recipe: Recipe, folder: Path, changes: Values) -> RunConfig:
    """Return a run's own config, with ``changes``. A dictionary among them replaces its own."""
    forbid_imports_from(folder)
    name, values = read_config(folder)
    origin = {"recipe": name, "script": values.pop("script"), "code": values.pop("code")}
    if not recipe.made(origin):
        raise SettingError(
            f"resume={folder} is a run of {origin['script'] or name}: use that recipe."
        )
    saved = {key: as_literal(value) for key, value in flattened(values)}
    with explained(recipe.config):
        config = _checked(_typed(recipe.config, saved | changes))
    config.origin = origin
    return config


def as_literal(value: Any) -> Any:
    """Keep OmegaConf from reading resolved text as an interpolation again."""
    if isinstance(value, Mapping):
        return {key: as_literal(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(as_literal, value))
    return value.replace("${", "\\${") if isinstance(value, str) else value


def resumed(recipe: Recipe, folder: Path, given: Values) -> RunConfig:
    """Refuse, by name, whatever differs from the saved config and cannot."""
    saved = saved_config(recipe, folder, {})
    for group in groups_of(saved):  # First, since another choice's keys would not even merge.
        name = value_at(saved, group)
        _refuse_change(group, name, given.get(f"{group}.name", name))
    for key in (key for key, x in given.items() if key.endswith("kwargs") and isinstance(x, dict)):
        if isinstance(had := value_at(saved, key), dict):  # Naming one argument drops no other.
            given[key] = as_literal(had) | given[key]
    config = saved_config(recipe, folder, {"out": None} | given)
    if config.out and as_path(config.out).resolve() != folder.resolve():
        raise SettingError(
            f"out={config.out} cannot apply, since a resumed run goes on in its own folder: "
            "copy the folder first, or use init_from=."
        )
    for (key, asked, rules), (_, had, _) in zip(walk(config), walk(saved), strict=True):
        if not rules["resumable"] and key not in ("out", "resume"):
            _refuse_change(key, had, asked)
    # Two versions of a file that both trained a run make it a method of its own.
    before, origin = saved.origin["code"], recipe.origin(config)
    recipe.say_what_changed(config, before)
    for name, digest in origin["code"].items():
        earlier = before.get(name, "unknown")
        origin["code"][name] = earlier if earlier.endswith(digest) else f"{earlier}+{digest}"
    return dataclasses.replace(config, resume=str(folder), origin=origin)


def _refuse_change(key: str, saved: Any, asked: Any) -> None:
    if asked != saved:
        raise SettingError(
            f"{key}={asked} cannot apply to a resumed run, which has {key}={saved}: leave it "
            "out, or start a new run from this one with init_from=."
        )
