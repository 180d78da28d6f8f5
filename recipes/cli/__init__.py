"""The ``trl-explore`` command. It imports nothing heavy until it has work to do."""

import importlib
import sys

from trl_explore.recipes.cli import before_torch  # noqa: F401
from trl_explore.recipes.cli.catalog import RECIPES, recipe_module

_TOOLS = {
    "evaluate": "score a run's agent, and draw its episodes",
    "report": "compare runs in one HTML page",
}


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(_usage())
    elif name in RECIPES or name in _TOOLS:
        try:
            _run(name, arguments)
        except KeyboardInterrupt:  # While torch loads.
            sys.exit(130)
    else:
        sys.exit(f"There is no command {name!r}: choose from {', '.join([*RECIPES, *_TOOLS])}.")


def _run(name: str, arguments: list[str]) -> None:
    from trl_explore.recipes.cli.launch import launch, without_traceback

    if name in RECIPES:
        launch(name, recipe_module(name).train, arguments)
    else:
        with without_traceback():
            getattr(importlib.import_module("trl_explore.recipes.cli.tools"), name)(arguments)


def _usage() -> str:
    width = max(map(len, [*RECIPES, *_TOOLS]))
    recipes, tools = (
        "\n".join(f"  {name:{width}}  {purpose}" for name, purpose in commands.items())
        for commands in (RECIPES, _TOOLS)
    )
    return (
        f"Train: trl-explore RECIPE [key=value ...]\n{recipes}\n\n"
        f"Use runs: trl-explore TOOL RUN ...\n{tools}\n\n"
        "Add --help to any of them."
    )
