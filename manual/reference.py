"""The generated pages: each subpackage's public names, and each recipe's config keys."""

import html
import importlib
import json
from collections.abc import Iterator
from typing import Any

from trl_explore.recipes.cli.catalog import RECIPES
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.cli.scripts import recipe_named
from trl_explore.recipes.common.bonus_config import keys_of
from trl_explore.recipes.common.settings import groups_of, walk
from trl_explore.transforms.bonuses import BONUSES

SUBPACKAGES = ["transforms", "objectives", "modules", "data", "envs", "integrations", "testing"]
SUBPACKAGES += ["functional", "runs", "runs.report", "recipes"]


def api_page(name: str) -> str:
    module = importlib.import_module(f"trl_explore.{name}")
    parts = [f"# trl_explore.{name}", str(module.__doc__)]
    for public in module.__all__:
        thing = getattr(module, public)
        # Some names are imported on first use, so Griffe must be told where each is defined.
        home = getattr(thing, "__module__", module.__name__)
        parts.append(f"::: {home.replace('trl_explore.recipes', 'recipes')}.{public}")
    return "\n\n".join(parts)


def keys_page(recipe: str) -> str:
    config = load_config(recipe)
    parts = [
        f"# {recipe}",
        f"This recipe trains {RECIPES[recipe]}. The values are those of its default run, and other "
        f"choices change them: `trl-explore {recipe} CHOICE=VALUE --help` shows how. Keys marked "
        "with * may change when a run is resumed.",
        "## Choices",
        "| key | default | choices |\n| --- | --- | --- |\n"
        + "\n".join(
            f"| `{group}` | `{getattr(config, group).name}` | {_listed(options)} |"
            for group, options in groups_of(config).items()
        ),
    ]
    sections: dict[str, list[str]] = {}
    for key, row in (rows := dict(_rows(config))).items():
        sections.setdefault(key.split(".")[0] if "." in key else "General", []).append(row)
    for group, options in groups_of(recipe_named(recipe).config).items():
        for choice, node in options.items():
            own = dict(_rows(node, f"{group}."))
            if any(key not in rows for key in own):
                chosen = dict(_rows(load_config(recipe, [f"{group}={choice}", *_needed(choice)])))
                sections[f"With {group}={choice}"] = [chosen[key] for key in own if key not in rows]
    for title, lines in sections.items():
        parts += [
            f"## {title}",
            "\n".join(["| key | default | meaning |", "|---|---|---|", *lines]),
        ]
    return "\n\n".join(parts)


def _needed(choice: str) -> list[str]:
    return ["env.id=module:Class"] if choice == "torchrl" else []


def _listed(options: Any) -> str:
    return ", ".join(f"`{option}`" for option in options)


def _users_of(key: str) -> str:
    """Name the bonuses that read a key, unless it is one that all of them share."""
    users = [x for x, kind in BONUSES.items() if key in (f"bonus.{own}" for own in keys_of(kind))]
    return f"; for {_listed(users)}" if users else ""


def _rows(config: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value, rules in walk(config, prefix):
        shown = value if isinstance(value, str) else json.dumps(value, default=str)
        meaning = html.escape(rules["meaning"], quote=False).replace("|", "\\|")
        meaning += f" ({_listed(rules['choices'])})" if rules["choices"] else ""
        meaning += _users_of(key)
        yield key, f"| `{key}`{' *' * rules['resumable']} | `{shown}` | {meaning} |"
