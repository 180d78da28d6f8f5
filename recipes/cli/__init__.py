"""The ``trl-explore`` command. It imports nothing heavy until it has work to do."""

import difflib
import sys

from trl_explore.recipes.cli.catalog import RECIPES, TOOLS, parse


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    commands = [*RECIPES, *TOOLS]
    if name in ("-h", "--help"):
        print(_usage())
    elif name == "--version":
        print(_versions())
    elif name in commands:
        try:
            _run(name, arguments)
        except KeyboardInterrupt:  # While torch loads.
            sys.exit(130)
    else:
        close = difflib.get_close_matches(name, commands, n=1)
        guess = f" Did you mean {close[0]}?" if close else ""
        sys.exit(f"There is no command {name!r}: choose from {', '.join(commands)}.{guess}")


def _run(name: str, arguments: list[str]) -> None:
    options = parse(name, arguments) if name in TOOLS else None  # --help need not wait for torch.
    from trl_explore.recipes.cli import launch, scripts, tools

    with launch.without_traceback():
        if options is None:
            launch.launch(scripts.recipe_named(name), arguments)
        else:
            getattr(tools, name)(options)


def _versions() -> str:
    from importlib.metadata import version

    others = ", ".join(f"{x} {version(x)}" for x in ("torch", "torchrl", "tensordict", "gymnasium"))
    return f"trl-explore {version('trl_explore')} ({others})"


def _usage() -> str:
    width = max(map(len, [*RECIPES, *TOOLS]))
    recipes, tools = (
        "\n".join(f"  {name:{width}}  {purpose}" for name, purpose in commands.items())
        for commands in (RECIPES, TOOLS)
    )
    return (
        f"Train: trl-explore RECIPE [key=value ...]\n{recipes}\n\n"
        f"Tools: trl-explore TOOL ...\n{tools}\n\n"
        "Add --help to any of them. --version prints the versions in use."
    )
