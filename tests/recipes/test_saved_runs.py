"""What each release stored still opens, whole. `saved.py` recorded it."""

import json
import shutil

import pytest
import torch
from torch.testing import assert_close

from tests.recipes.driving import contents, resume, rows, weights
from tests.recipes.saved import EPISODES, SAVED, play_on, saved_runs
from trl_explore.data import Trajectories
from trl_explore.recipes import load_agent
from trl_explore.recipes.cli.catalog import RECIPES
from trl_explore.runs.checkpoints import Checkpoints
from trl_explore.runs.folder import read_config, read_summary


@pytest.fixture(params=saved_runs(), ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "run")


def test_every_recipe_has_a_run_of_the_newest_format():
    assert {f"{recipe}_format_2" for recipe in RECIPES} <= {x.name for x in saved_runs()}


def test_a_saved_run_loads_is_evaluated_and_trains_on(folder, cli, capsys):
    (recipe, config), before = read_config(folder), rows(folder)
    checkpoint = Checkpoints(folder).newest_intact()
    saved = weights(folder) if read_summary(folder) else checkpoint.states["networks"]
    loaded = load_agent(folder).networks.state_dict()
    assert saved and all(value.equal(loaded[name]) for name, value in saved.items())

    status, said = cli("evaluate", folder, "--episodes", 2, "--json")
    assert status == 0 and len(json.loads(said.splitlines()[0])["returns"]) == 2

    frames = config["total_frames"] + 96
    summary = resume(folder, f"total_frames={frames}", recipe=recipe)
    assert summary["frames"] == frames and summary["updates"] > checkpoint.states["run"]["updates"]
    kept = [row for row in before if int(row["frames"]) <= checkpoint.frames]
    assert kept and all(
        new.items() >= old.items() for new, old in zip(rows(folder), kept, strict=False)
    )
    assert "restart" not in capsys.readouterr().err


def test_a_saved_runs_episodes_go_on_as_they_did_in_its_release(folder):
    expected = torch.load(folder / "future.pt", weights_only=True)
    assert (expected["next"]["terminated"] | expected["next"]["truncated"]).any()
    assert_close(play_on(folder, expected["action"]), expected)


def test_a_saved_sweep_is_finished_and_reported(tmp_path, cli):
    sweep = shutil.copytree(SAVED / "sweep_format_2", tmp_path / "sweep")
    first = contents(sweep / "0_seed=0")
    assert cli("dqn", f"resume={sweep}")[0] == 0
    assert contents(sweep / "0_seed=0") == first
    assert read_summary(sweep / "1_seed=1")["frames"] == 384
    assert cli("report", sweep)[0] == 0


def test_saved_trajectories_load_with_their_missing_values():
    data = Trajectories.load(SAVED / "trajectories_format_2.pt")
    assert data.lengths.tolist() == [2, 1]
    assert data.steps["next", "elapsed"].flatten().tolist() == [0.5, 1.5, 3.0]
    assert data.steps["next", "observation"].tolist() == [[3, 4], [5, 6], [9, 8]]
    assert data.steps["next", "observed"].tolist() == [[True, True], [True, True], [True, False]]
    assert (data.steps == Trajectories.from_episodes(EPISODES).steps).all()


@pytest.mark.parametrize("version", [1, 2])
def test_the_trajectories_that_a_run_collected_load(version):
    data = Trajectories.load(SAVED / f"latent_ode_format_{version}/trajectories.pt")
    assert len(data.steps) == data.lengths.sum() == 192


@pytest.mark.parametrize("name", ["representations_format_1", "representations_format_2"])
def test_a_saved_encoder_gets_no_augmentation_that_its_method_did_not_read(name):
    encoder = read_config(SAVED / name)[1]["encoder"]
    assert encoder["name"] not in ("wmse", "curl")
    assert not (encoder["max_shift"] or encoder["intensity"] or encoder["colour_jitter"])
