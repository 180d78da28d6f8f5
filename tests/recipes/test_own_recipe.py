"""A user's copy of a recipe, edited as the guide shows."""

import runpy
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.recipes.driving import (
    edit_as_the_guide_does,
    killed_at,
    run,
    same_weights,
    skip_plots,
    weights,
)
from trl_explore.recipes import load_agent
from trl_explore.recipes.cli.arguments import tidy
from trl_explore.recipes.cli.catalog import RECIPES
from trl_explore.recipes.cli.scripts import recipe_named
from trl_explore.recipes.cli.sweep_folder import SweepRecord
from trl_explore.recipes.common import classes
from trl_explore.runs import RunError
from trl_explore.runs.report import load_runs

SMALL = ("preset=smoke", "env=gym", "bonus=none", "total_frames=192", "checkpoint_every=96")


@pytest.fixture
def script(cli, tmp_path, monkeypatch):
    assert cli("copy", "ppo_bonus", "project/my_ppo.py")[0] == 0
    edit_as_the_guide_does(path := tmp_path / "project/my_ppo.py")
    skip_plots(monkeypatch)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return path


def python(script, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [str(script), *arguments])
        runpy.run_path(str(script), run_name="__main__")


def test_a_copy_trains_resumes_loads_and_is_reported_as_itself(script, cli, tmp_path, capsys):
    python(script, *SMALL, "learner.reward_weight=2", "out=study/mine")
    with killed_at(128):
        python(script, *SMALL, "learner.reward_weight=2", "out=cut")
    python(script, "resume=cut")
    assert same_weights(tmp_path / "cut", mine := tmp_path / "study/mine")
    assert load_agent(mine).networks.reward_head.weight.equal(weights(mine)["reward_head.weight"])
    assert "has changed" not in capsys.readouterr().err
    assert f"is a run of {script}" in cli("ppo_bonus", "resume=cut")[1]
    run(tmp_path / "study/stock", *SMALL[1:], "seed=1", recipe="ppo_bonus")
    assert len(load_runs("study").groups) == 2

    script.write_text(script.read_text() + "# Another idea.\n")
    assert f"{script} has changed since" in cli("evaluate", mine)[1]
    python(script, "resume=cut", "total_frames=224")
    assert "+" in yaml.safe_load((tmp_path / "cut/config.yaml").read_text())["code"]["script"]

    script.rename(tmp_path / "elsewhere.py")
    assert "which is not there now" in cli("evaluate", mine)[1]
    (tmp_path / "elsewhere.py").rename(tmp_path / "my_ppo.py")
    assert cli("evaluate", mine)[0] == 0


def test_a_copy_owns_its_tuned_values_and_takes_plain_fields(script, cli, capsys):
    (script.parent / "configs/ppo_bonus/env/gym.yaml").write_text("learner: {lr: 0.125, gone: 1}")
    plain = "class LearnerConfig:\n    mine: int = 3\n"
    script.write_text(script.read_text().replace("class LearnerConfig:\n", plain))
    python(script, "env=gym", "learner.mine=1e1", "--help")
    said = capsys.readouterr()
    assert "a tuned file sets learner.gone, but my_ppo has no such key" in said.err
    main, others = said.out.split("The other keys")
    assert "learner.lr=0.125" in main and "learner.reward_weight=0.1" in main
    assert "learner.mine=10" in others
    assert "exists already" in cli("copy", "dqn", script)[1]


@pytest.mark.parametrize("place", ["run/inside.py", "no_recipe.py"])
def test_a_run_cannot_name_a_script_of_its_own_or_any_other_program(finished, tmp_path, place):
    folder, marker = shutil.copytree(finished, tmp_path / "run"), tmp_path / "ran"
    mention = "# trl_explore.recipes\n" * place.startswith("run")
    (tmp_path / place).write_text(f"{mention}open({str(marker)!r}, 'w')")
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("script: null", f"script: {tmp_path / place}"))
    with pytest.raises(RunError, match=r"no code in a run's folder is run|is no recipe"):
        load_agent(folder)
    assert not marker.exists()


def test_a_changed_module_of_the_users_makes_another_method(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_count", raising=False)
    code = "from trl_explore.transforms import EpisodicCountReward as Count\nclass Mine(Count): ..."
    for seed in range(2):
        (tmp_path / "my_count.py").write_text(f"{code}  # {seed}")
        keys = ["env=gym", "bonus=my_count:Mine", "total_frames=32", f"seed={seed}"]
        run(tmp_path / f"study/{seed}", *keys, recipe="ppo_bonus")
    assert len(load_runs("study").groups) == 2


@pytest.mark.slow
def test_a_copy_has_actors_on_ray(script, tmp_path):
    words = [sys.executable, script, *SMALL, "collector=ray", "out=run"]
    subprocess.run(words, check=True, timeout=280)
    assert "reward_head.weight" in weights(tmp_path / "run")


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow_except(recipe="dqn")
def test_a_copy_of_any_recipe_trains_as_the_original(recipe, cli, tmp_path, trained, monkeypatch):
    skip_plots(monkeypatch)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert cli("copy", recipe, f"{recipe}.py")[0] == 0
    python(tmp_path / f"{recipe}.py", "preset=smoke", "device=cpu", "out=mine")
    assert same_weights(tmp_path / "mine", trained(recipe))
    assert type(load_agent("mine").networks).__module__.startswith("_recipe")


def test_a_parameter_of_the_agent_itself_is_trained_and_loaded(script, tmp_path):
    text = script.read_text().replace(
        "        self.reward_head =",
        "        self.knob = nn.Parameter(torch.ones(()))\n        self.reward_head =",
    )
    text = text.replace("{agent.reward_head: learner.lr}", "{agent.knob: 0.1}")
    script.write_text(text.replace("learner.reward_weight * error", "agent.knob.square()"))
    python(script, *SMALL, "out=first")
    assert load_agent("first").networks.knob == weights(tmp_path / "first")["knob"] < 0.9
    python(script, *SMALL, "init_from=first", "out=second")


def test_no_command_runs_a_module_that_came_with_a_run_or_its_sweep(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    run(folder := tmp_path / "got/0", "env=gym", "bonus=none")
    (tmp_path / "got/sweep.json").write_text("{}")
    (tmp_path / "got/theirs.py").write_text("open('ran', 'w')")
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config["bonus"]["name"] = "got.theirs:Bonus"
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    for command in (
        "r2d2_curiosity preset=smoke encoder.load=got/0",
        "r2d2_curiosity --config-dir got/0 --config-name config",
        "evaluate got/0",
    ):
        monkeypatch.setattr(classes._RUN_FOLDERS, "folders", set())
        assert "no code in a run's folder is run" in cli(*command.split())[1]
    assert not (tmp_path / "ran").exists()


def test_a_sweep_is_finished_only_by_the_script_that_began_it(cli, tmp_path):
    record = SweepRecord("dqn", ["-m", "seed=0,1"], str(tmp_path), is_ours=False)
    record.write(tmp_path / "sweep")
    assert "is a sweep of your dqn.py" in cli("dqn", "resume=sweep")[1]


def test_hydras_glob_and_cfg_see_the_choices_and_the_tuned_values(cli):
    schema = recipe_named("dqn").config
    (swept,) = tidy(["bonus=glob(r*,exclude=re3)"], schema, is_sweep=True)
    assert sorted(swept.removeprefix("bonus.name=").split(",")) == ["ride", "rnd"]
    assert yaml.safe_load(cli("dqn", "--cfg", "job")[1])["learner"]["n_step"] == 20
