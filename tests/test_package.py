import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import tables
from benchmarks.learning_tables import frames_to
from tests.recipes.driving import run

ROOT = Path(__file__).parents[1]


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


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/bonuses.md",
        "docs/dqn.md",
        "docs/dreamer.md",
        "docs/encoders.md",
        "docs/latent_ode.md",
        "docs/ppo.md",
        "docs/r2d2.md",
        "docs/runs.md",
    ],
)
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page == "docs/runs.md":
        run("runs/maze")
    blocks = [part.split("```")[0] for part in (ROOT / page).read_text().split("```python")[1:]]
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_manuals_tables_are_those_of_the_result_files(page):
    assert "<!-- table:" in page.read_text() == tables.filled(page)


def test_a_level_counts_as_reached_only_once_it_is_kept():
    curve = {"10": 0.9, "20": 0.1, "30": 0.8, "40": 0.9}
    assert [frames_to(level, curve) for level in (0.1, 0.8, 1.0)] == [10, 30, None]
