import json
import os
import subprocess

import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import Check
from tests.recipes.driving import ROOT
from trl_explore.recipes.cli.catalog import RECIPES
from trl_explore.recipes.cli.launch import load_config


def test_it_goes_on_past_failures_and_hangs_and_writes_one_file(tmp_path):
    figures = tmp_path / "figures.json"
    figures.write_text('{"ms": 3}')
    phases = [
        ([Check("hangs", ["-c", "import time; time.sleep(600)"]), Check("late", ["-V"])], 1, 1),
        ([Check("fails", ["-c", "1 / 0"]), Check("works", ["-V"], figures)], 2, 120),
    ]
    out = tmp_path / "out.json"
    assert not gpu_check.perform_all(phases, out, "cpu")
    checks = json.loads(out.read_text())["checks"]
    assert {name: x["status"] for name, x in checks.items()} == {
        "hangs": "timed out",
        "late": "not started",
        "fails": "failed",
        "works": "passed",
    }
    assert "ZeroDivisionError" in checks["fails"]["output"][-1] and checks["works"]["ms"] == 3


@pytest.mark.parametrize(("graphs", "status"), [(True, "passed"), (False, "stepped down")])
def test_a_run_that_lost_its_graphs_does_not_pass(tmp_path, graphs, status):
    summary = dict.fromkeys(gpu_check._SUMMARY_KEYS, 1) | {"compiled": True, "device": "cuda:0"}
    (file := tmp_path / "summary.json").write_text(json.dumps(summary | {"cuda_graphs": graphs}))
    assert gpu_check.perform(Check("run", ["-V"], file), 60)["status"] == status


def test_it_runs_every_recipe_on_an_env_that_needs_no_extra(tmp_path):
    runs = {x.arguments[1].split(".")[-1]: x for x in gpu_check.short_runs("cpu", tmp_path)}
    assert runs.keys() == RECIPES.keys()
    for recipe, check in runs.items():
        config = load_config(recipe, check.arguments[2:])
        assert config.compile and config.env.name not in ("minigrid", "dmc", "mujoco", "crafter")


@pytest.mark.parametrize(("cuda", "is_asked_for"), [("12.4", True), ("13.0", False)])
def test_make_asks_for_a_cuda_12_build_only_for_a_cuda_12_driver(tmp_path, cuda, is_asked_for):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '| CUDA Version: {cuda} |'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    variables = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    plan = subprocess.check_output(["make", "-nB", "install"], cwd=ROOT, env=variables, text=True)
    assert ("whl/cu126" in plan) == is_asked_for
