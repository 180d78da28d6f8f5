"""The package as pip builds it, run from an empty folder with the checkout out of sight."""

import json
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.recipes.driving import edit_as_the_guide_does
from tests.test_manual import blocks_of, commands_in

ROOT = Path(__file__).parents[1]
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--quiet")


def call(*words, cwd):
    result = subprocess.run(words, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_under(folder):
    return {p.relative_to(folder) for p in folder.rglob("*") if p.is_file() and p.suffix != ".pyc"}


def packaged(tmp_path, source):
    """Return a copy of the sources, and what pip installs them from: a wheel or a git URL."""
    tree = tmp_path / source
    for name in ("trl_explore", "recipes"):
        shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tree)
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", *OFFLINE, tree, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test commit -m test"):
            call("git", *words.split(), cwd=tree)
        target = f"git+{tree.as_uri()}"
    return tree, target


def install(tmp_path, source):
    """Return the programs of a new venv that has the package, and an empty folder."""
    home, empty = tmp_path / "venv", tmp_path / "an empty földer"
    tree, target = packaged(tmp_path, source)

    # The new venv borrows this one's dependencies, but not its editable install.
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    pip = (home / "bin" / "python", "-m", "pip")
    call(*pip, "install", *OFFLINE, "--ignore-installed", target, cwd=tmp_path)
    recipes = {"recipes" / path for path in files_under(tree / "recipes")}
    assert files_under(packages / "trl_explore") == files_under(tree / "trl_explore") | recipes

    shutil.rmtree(tree)
    empty.mkdir()
    return home / "bin", empty


@pytest.mark.slow
def test_a_copy_from_git_is_whole_and_trains(tmp_path):
    programs, empty = install(tmp_path, "git")
    command = programs / "trl-explore"
    assert "fresh episodes" in call(command, "r2d2_curiosity", "preset=smoke", cwd=empty)
    assert "1 of 1 runs finished" in call(command, "report", "runs", cwd=empty)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.11", "3.13"])
def test_the_main_job_runs_compiled_on_the_newest_dependencies(tmp_path, version, monkeypatch):
    monkeypatch.setenv("PYENV_VERSION", version)  # Or pyenv's shim refuses to run.
    python, home = shutil.which(f"python{version}"), tmp_path / "venv"
    if python is None or subprocess.run([python, "-m", "venv", home]).returncode:
        pytest.skip(f"There is no Python {version} that can make a venv.")
    pip = (home / "bin" / "python", "-m", "pip")
    if subprocess.run([*pip, "index", "versions", "--retries=0", "torch"]).returncode:
        pytest.skip("pip reaches no index that has torch.")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    try:
        for source, options in (("wheel", ()), ("git", ("--force-reinstall", "--no-deps"))):
            target, out = packaged(tmp_path, source)[1], tmp_path / f"run_from_{source}"
            call(*pip, "install", "--quiet", "--no-compile", *options, target, cwd=home)
            keys = ("total_frames=2e4", "eval.episodes=4", f"out={out}")
            call(home / "bin" / "trl-explore", "r2d2_curiosity", *keys, cwd=home)
            summary = json.loads((out / "summary.json").read_text())
            assert summary["compiled"] and summary["updates"] > 0
    finally:
        shutil.rmtree(home)  # It takes gigabytes, and pytest would keep it.


@pytest.mark.parametrize("commands", [2, None])
@pytest.mark.slow_except(commands=2)
def test_the_guide_to_a_users_own_recipe_works_from_a_wheel(tmp_path, commands):
    programs, empty = install(tmp_path, "wheel")
    copying, running = (x for _, kind, x in blocks_of("docs/own_recipe.md") if kind == "sh")
    call(programs / "trl-explore", *copying.split()[1:], cwd=empty)
    edit_as_the_guide_does(empty / "my_ppo.py")
    for command in commands_in(running)[:commands]:
        program, *words = command.replace("2e4", "192").replace("4e4", "384").split()
        said = call(programs / program, *words, *["preset=smoke"] * ("env=gym" in words), cwd=empty)
    assert "loss_reward" in (empty / "runs/study/mine/metrics.csv").read_text()
    assert "fresh episodes" in said if commands else said.count("1 of 1 runs finished") == 2
