"""Tuned values: reading a recipe's ``env/`` and ``preset/`` files, and handing them to Hydra.

A file holds plain values, and may have these entries beside them:

- ``like``: another file, whose values come first.
- ``when``: conditions such as ``bonus=rnd,icm`` or ``env.size>4``, each with its values.
- ``choose``: a preset's default choices, such as its env; or an env's default bonus.
- ``ignore_env_file``: a preset starts from the schema's defaults, and not from the env's values.

``shared/own_env.yaml`` comes before them all. Later values win, and where no condition holds a
key has the schema's default.
Hydra cannot choose a file by a value such as ``env.size``, so a key that depends on one
becomes a call of the ``tuned`` resolver.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from importlib import resources
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from trl_explore.recipes.configs.shared.bonus import bonus_class, keys_of
from trl_explore.recipes.configs.shared.conditions import holds, value_at
from trl_explore.recipes.configs.shared.run import RunConfig

_NOT_VALUES = ("like", "when", "choose", "ignore_env_file")

# A key's values, each after its condition, which may be empty.
Cases = list[tuple[str, Any]]
_SCHEMAS: dict[str, type[RunConfig]] = {}


def register_tuned(recipe: str, schema: type[RunConfig]) -> None:
    """Store the values for each env and preset, as the group ``<recipe>_tuned``."""
    store, _SCHEMAS[recipe] = ConfigStore.instance(), schema
    for preset in schema.GROUPS["preset"]:
        choices = _read(f"{recipe}/preset/{preset}").get("choose", {})
        defaults = ["_self_", *({f"override /{group}": x} for group, x in choices.items())]
        node = {"defaults": defaults, "preset": {"name": preset}}
        store.store(preset, node, group="preset", package="_global_")
        for env in schema.GROUPS["env"]:
            if f"{env}_{preset}.yaml" not in store.repo.get(f"{recipe}_tuned", ()):
                store.store(f"{env}_{preset}", _node(recipe, env, preset), group=f"{recipe}_tuned")
    OmegaConf.register_new_resolver("tuned", _tuned, replace=True)
    register_env_bonus(tuple)
    # For people's copies of the first release's files.
    OmegaConf.register_new_resolver("if_above", lambda x, y, a, b: a if x > y else b, replace=True)
    OmegaConf.register_new_resolver("by", lambda x, table, y: table.get(x, y), replace=True)


def register_env_bonus(given: Callable[[], Iterable[str]]) -> None:
    """Let a recipe's defaults take the bonus that the env's file chooses.

    The recipe's usual bonus stays if one of the keys that the user has ``given`` is only for that
    one, so that a command such as ``bonus.counted=view`` means the same on every env.
    """

    def env_bonus(recipe: str, env: str, usual: str) -> str:
        chosen = _read(f"{recipe}/env/{env}").get("choose", {}).get("bonus", usual)
        only_usual = keys_of(bonus_class(usual)).keys() - keys_of(bonus_class(chosen))
        return usual if {f"bonus.{key}" for key in only_usual} & set(given()) else chosen

    OmegaConf.register_new_resolver("env_bonus", env_bonus, replace=True)


@functools.cache
def _read(name: str) -> Any:
    text = (resources.files("trl_explore.recipes.configs") / f"{name}.yaml").read_text("utf-8")
    return OmegaConf.to_container(OmegaConf.create(text))


def _blocks(name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    file = _read(name)
    if "like" in file:
        yield from _blocks(file["like"])
    yield "", {key: value for key, value in file.items() if key not in _NOT_VALUES}
    yield from file.get("when", {}).items()


@functools.cache
def _cases(recipe: str, env: str, preset: str) -> dict[str, Cases]:
    files = [f"{recipe}/env/{env}", f"{recipe}/preset/{preset}"]
    cases: dict[str, Cases] = {}
    files = files[1:] if _read(files[1]).get("ignore_env_file") else files
    for file in ["shared/own_env", *files]:
        for condition, values in _blocks(file):
            on_env = [term for term in condition.split() if term.startswith("env=")]
            rest = " ".join(term for term in condition.split() if term not in on_env)
            for key, value in flattened(values) if holds(" ".join(on_env), lambda _: env) else ():
                cases[key] = [*cases.get(key, ()), (rest, value)] if rest else [("", value)]
    return cases


def _node(recipe: str, env: str, preset: str) -> dict[str, Any]:
    node: dict[str, Any] = {}
    for key, cases in _cases(recipe, env, preset).items():
        *sections, name = key.split(".")
        holder = functools.reduce(lambda x, section: x.setdefault(section, {}), sections, node)
        condition, value = cases[-1]
        holder[name] = f"${{tuned:{recipe},{env},{preset},{key}}}" if condition else value
    return node


def _tuned(recipe: str, env: str, preset: str, key: str, *, _root_: DictConfig) -> Any:
    lookup = functools.partial(value_at, _root_)
    for condition, value in reversed(_cases(recipe, env, preset)[key]):
        if holds(condition, lookup):
            is_another_key = isinstance(value, str) and value.startswith("${")
            return lookup(value[2:-1]) if is_another_key else value
    schema, (section, _, rest) = _SCHEMAS[recipe], key.partition(".")
    if section in schema.GROUPS:
        return value_at(schema.GROUPS[section][lookup(section)], rest)
    return value_at(schema(), key)


def flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
