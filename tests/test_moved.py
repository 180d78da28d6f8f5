"""What the first release's users hold still works: its module paths, and copies of its recipes."""

import importlib
import pickle
import runpy
from pathlib import Path

import pytest

from tests.recipes.driving import run, same_weights
from trl_explore import envs, transforms
from trl_explore.recipes import load_agent

HERE = Path(__file__).parent
# Each module of the first release and the names that it defined, less the Inductor patches.
RELEASED = [line.split() for line in (HERE / "released_modules.txt").read_text().splitlines()]


def test_every_released_module_imports_with_its_names():
    assert len(RELEASED) > 150
    modules = {path: importlib.import_module(path) for path, *_ in RELEASED}
    missing = [
        (path, x) for path, *names in RELEASED for x in names if not hasattr(modules[path], x)
    ]
    assert missing == []


def test_a_released_path_gives_todays_class_however_it_is_reached():
    assert (
        pickle.loads(b"ctrl_explore.transforms.distillation\nRNDReward\n.") is transforms.RNDReward
    )
    assert envs.labyrinth.Labyrinth is envs.Labyrinth
    exec("from trl_explore.transforms.dynamics import *", names := {})
    assert names["RIDEReward"] is transforms.RIDEReward
    with pytest.raises(ImportError, match="Nothing"):
        from trl_explore.modules.scan import Nothing  # noqa: F401


@pytest.mark.parametrize(
    "recipe", sorted(x.stem for x in HERE.glob("recipes/released_scripts/*.py"))
)
@pytest.mark.slow_except(recipe=["curious_dreamer", "curl_dqn", "dqn"])
def test_a_copy_of_a_released_script_trains_as_todays_does(recipe, tmp_path, monkeypatch):
    # With single batches, a copy samples for the Q-network before the bonus, and we do so after.
    extra = ["bonus=lwm", "env=catch", "replay.draw_together=2"] if recipe == "dqn" else []
    # A copy does not update the running statistics, which the release did not have.
    extra += ["env.normalize_rewards=false"] if recipe == "curious_dreamer" else []
    run(tmp_path / "today", *extra, recipe=recipe)
    for name in ("save_curves", "save_episode"):
        monkeypatch.setattr(f"trl_explore.runs.run.{name}", lambda *arguments: None)
    words = ["preset=smoke", "device=cpu", f"out={tmp_path / 'copy'}", *extra]
    monkeypatch.setattr("sys.argv", ["copy.py", *words])
    runpy.run_path(str(HERE / "recipes/released_scripts" / f"{recipe}.py"), run_name="__main__")
    assert same_weights(tmp_path / "today", tmp_path / "copy")


@pytest.mark.parametrize("recipe", ["r2d2_curiosity", "ppo_bonus", "dqn"])
@pytest.mark.slow_except(recipe="r2d2_curiosity")
def test_a_copy_of_a_released_script_takes_structure_and_masks_too(recipe, tmp_path, monkeypatch):
    room = ["env=gym", "env.id=tests.own_envs:Room-v0", "env.kwargs={camera:true,mask:info}"]
    monkeypatch.setattr("sys.argv", ["copy.py", "preset=smoke", f"out={tmp_path}", *room])
    runpy.run_path(str(HERE / "recipes/released_scripts" / f"{recipe}.py"), run_name="__main__")
    agent = load_agent(tmp_path)
    assert "action_mask" in agent.policy.in_keys and len(agent.env.rollout(2, agent.policy))
