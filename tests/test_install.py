"""The package as pip builds it, run from an empty folder with the checkout out of sight."""

import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--quiet")


def call(*words, cwd):
    result = subprocess.run(words, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_under(folder):
    return {p.relative_to(folder) for p in folder.rglob("*") if p.is_file() and p.suffix != ".pyc"}


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_is_whole_and_trains(tmp_path, source):
    tree, home, empty = (tmp_path / name for name in ("tree", "venv", "an empty földer"))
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
    command = home / "bin" / "trl-explore"
    assert "fresh episodes" in call(command, "r2d2_curiosity", "preset=smoke", cwd=empty)
    assert "1 of 1 runs finished" in call(command, "report", "runs", cwd=empty)
