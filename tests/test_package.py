import ast
import graphlib
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from trl_explore.recipes.cli.catalog import RECIPES
from trl_explore.transforms.bonuses import BONUSES

ROOT = Path(__file__).parents[1]
LAYERS = ["functional", "modules", "transforms", "objectives", "data", "envs"]
LAYERS += ["integrations", "runs", "testing"]


def test_the_parts_import_nothing_heavy():
    script = """
import sys, torchrl.envs, torchrl.objectives
before = set(sys.modules)
import trl_explore.data, trl_explore.envs, trl_explore.objectives, trl_explore.transforms
print(*{name.split(".")[0] for name in set(sys.modules) - before})
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert set(result.stdout.split()) <= {"trl_explore", "torch", *sys.stdlib_module_names}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{name.name}" for name in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_only_upwards_and_hydra_stays_in_the_recipes(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    for file in (ROOT / "trl_explore" / layer).rglob("*.py"):
        for package, *inside in (name.split(".") for name in imports_of(file)):
            assert package not in ("hydra", "omegaconf", "benchmarks", "tests"), file
            assert package != "trl_explore" or inside[0] in allowed, file


def test_no_modules_import_one_another_in_a_circle():
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    files = {}
    for folder, package in (("trl_explore", "trl_explore"), ("recipes", "trl_explore.recipes")):
        for file in (ROOT / folder).rglob("*.py"):
            parts = file.relative_to(ROOT / folder).with_suffix("").parts
            files[".".join([package, *parts]).removesuffix(".__init__")] = file
    graph = {
        module: {x if x in files else x.rpartition(".")[0] for x in imports_of(file)}
        for module, file in files.items()
    }
    graphlib.TopologicalSorter(graph).prepare()  # Its error lists the circle.


def test_the_layers_are_all_the_subpackages():
    assert {x.parent.name for x in ROOT.glob("trl_explore/*/__init__.py")} == set(LAYERS)


def test_the_recipes_folder_shows_the_recipes_and_they_import_only_public_names():
    assert {x.stem for x in ROOT.glob("recipes/*.py")} == {"__init__", *RECIPES}
    for recipe in RECIPES:
        for name in imports_of(ROOT / "recipes" / f"{recipe}.py"):
            module, _, thing = name.rpartition(".")
            if module.startswith("trl_explore.") and ".recipes" not in module:
                assert thing in importlib.import_module(module).__all__ and module.count(".") == 1


def test_each_bonus_is_in_the_file_of_its_name():
    assert [kind.__module__.rpartition(".")[2] for kind in BONUSES.values()] == list(BONUSES)
