"""The ``trl-explore`` command."""

import runpy
import sys

RECIPES = {"r2d2_curiosity": "R2D2 with latent-world-model curiosity"}


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in RECIPES:
        del sys.argv[1]
        runpy.run_module(f"trl_explore.recipes.{name}", run_name="__main__", alter_sys=True)
    elif name in ("-h", "--help"):
        print("Usage: trl-explore RECIPE [key=value ...]\n")
        for recipe, summary in RECIPES.items():
            print(f"  {recipe}  {summary}")
    else:
        sys.exit(f"There is no recipe {name!r}: choose from {', '.join(RECIPES)}.")
