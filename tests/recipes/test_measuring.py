"""What recipes measure as they train: evaluations, the env's info, and coverage."""

import json

import pytest
import torch

from tests.recipes.driving import R2D2, killed_at, resume, rows, run, same_weights, weights
from tests.recipes.test_every_recipe import ENVS
from trl_explore.recipes import load_agent
from trl_explore.recipes.cli.catalog import RECIPES
from trl_explore.runs import RunError, SettingError
from trl_explore.runs.folder import read_summary

TALKS = ("env=gym", "env.id=tests.own_envs:Talks-v0")


def column(folder, name):
    return {int(row["frames"]): float(row[name]) for row in rows(folder) if row.get(name)}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow_except(recipe="r2d2_curiosity")
def test_evaluating_changes_nothing_that_is_learned_or_reported(tmp_path, trained, recipe):
    plain = read_summary(trained(recipe))
    summary = run(tmp_path / "scored", f"eval.every={plain['frames'] // 3}", recipe=recipe)
    assert same_weights(trained(recipe), tmp_path / "scored")
    assert summary["eval_return_mean"] == plain["eval_return_mean"]
    scores = column(tmp_path / "scored", "eval_return_mean")
    assert len(scores) >= 3 and max(scores) == summary["frames"]
    assert "best_return_mean" in summary and "best_return_mean" not in plain


def test_the_best_weights_are_those_of_the_best_evaluation(tmp_path, cli):
    task = ("env=gym", "env.id=CartPole-v1", "eval.epsilon=1", "eval.every=32")
    summary = run(tmp_path / "run", *task, recipe="dqn")
    scores = column(tmp_path / "run", "eval_return_mean")
    assert scores[summary["best_frames"]] == max(scores.values()) > scores[summary["frames"]]
    with killed_at(summary["best_frames"]):
        run(tmp_path / "cut", *task, "checkpoint_every=1", recipe="dqn")
    best, then = load_agent(tmp_path / "run", best=True), load_agent(tmp_path / "cut")
    torch.testing.assert_close(best.networks.state_dict(), then.networks.state_dict())
    assert cli("evaluate", "run", "--best")[0] == 0


def test_a_run_without_evaluations_has_no_best_weights(reference):
    with pytest.raises(RunError, match=r"eval\.every"):
        load_agent(reference, best=True)


@pytest.mark.parametrize("recipe", ["ppo_bonus", *(x for x in RECIPES if x != "ppo_bonus")])
@pytest.mark.slow_except(recipe="ppo_bonus")
def test_a_solved_run_stops_and_can_go_on_as_if_it_had_not(tmp_path, trained, recipe):
    env = ENVS.get(recipe, ["env=labyrinth"])[0].split()
    whole = read_summary(trained(recipe, *env))
    every = f"eval.every={whole['frames'] // 2}"
    summary = run(tmp_path / "run", *env, every, "eval.stop_at=-1e30", recipe=recipe)
    assert summary["solved_frames"] == summary["frames"] < whole["frames"]
    assert resume(tmp_path / "run", recipe=recipe)["frames"] == summary["frames"]
    assert "solved_frames" not in resume(tmp_path / "run", "eval.stop_at=null", recipe=recipe)
    ended, expected = weights(tmp_path / "run"), weights(trained(recipe, *env))
    torch.testing.assert_close(ended, expected, rtol=0, atol=0)


def test_stop_at_needs_evaluations(tmp_path):
    with pytest.raises(SettingError, match=r"eval\.every"):
        run(tmp_path, "eval.stop_at=1")


@pytest.mark.parametrize(
    ("recipe", "more"),
    [
        ("ppo_bonus", []),
        (R2D2, ["collector=process"]),
        ("dqn", ["env.asynchronous=true"]),
        ("curious_dreamer", []),
        ("multitask_dqn", []),
    ],
)
@pytest.mark.slow_except(recipe="ppo_bonus")
def test_the_envs_own_metrics_reach_the_log_the_summary_and_the_report(tmp_path, cli, recipe, more):
    keys = ("env.info_keys={t:sum,more.half:last}", "coverage.keys=[info.t]")
    summary = run(tmp_path / "run", *TALKS, *keys, *more, recipe=recipe)
    assert set(column(tmp_path / "run", "info_t").values()) == {28}
    assert set(column(tmp_path / "run", "info_more.half").values()) == {3.5}
    assert set(column(tmp_path / "run", "episode_cells").values()) == {7}
    assert 0.2 < torch.tensor([*column(tmp_path / "run", "success").values()]).mean() < 0.8
    assert (summary["eval_info_t"], summary["cells_visited"]) == (28, 7)
    assert summary["eval_success"] >= 0.5
    assert cli("report", "run", "--score", "eval_info_t")[1].count("IQM 28,") == 1
    assert "<th>more.half</th>" in (tmp_path / "report.html").read_text()
    assert json.loads(cli("evaluate", "run", "--json")[1])["eval_info_t"] == 28


def test_a_key_that_never_comes_is_named_and_one_that_is_text_refused(tmp_path, capsys):
    run(tmp_path / "misspelt", *TALKS, "env.info_keys=[tt]", recipe="dqn")
    assert capsys.readouterr().err.count("no step's info has had tt") == 1
    with pytest.raises(RunError, match="note"):
        run(tmp_path / "text", *TALKS, "env.info_keys=[note]", recipe="dqn")


def test_a_resumed_run_measures_what_a_whole_one_does(tmp_path):
    keys = (*TALKS, "env.info_keys=[t]", "coverage.keys=[observation]", "eval.every=100")
    whole = run(tmp_path / "whole", *keys)
    with killed_at(270):
        run(tmp_path / "cut", *keys, "checkpoint_every=48")
    summary = resume(tmp_path / "cut")
    assert rows(tmp_path / "cut") == rows(tmp_path / "whole")
    for key in ("coverage", "best_return_mean", "best_frames"):
        assert summary[key] == whole[key]


@pytest.mark.parametrize(
    ("recipe", "env"),
    [
        (R2D2, "env=labyrinth"),
        ("ppo_bonus", "env=minigrid"),
        ("dqn", "env=gym env.id=MountainCar-v0 bonus=rnd"),
        ("sac_bonus", "env.id=gymnasium_robotics:PointMaze_UMaze-v3"),
    ],
)
@pytest.mark.slow_except(env=["env=labyrinth", "env=minigrid"])
def test_an_agent_with_a_position_gets_coverage_and_heat_maps_unasked(tmp_path, cli, recipe, env):
    summary = run(tmp_path / "run", *env.split(), recipe=recipe, draws=True)
    counts = list(column(tmp_path / "run", "cells_visited").values())
    assert counts == sorted(counts) and 1 < counts[0] <= summary["cells_visited"]
    if recipe != "ppo_bonus":  # MiniGrid's layouts differ in their numbers of free cells.
        assert 0 < summary["coverage"] <= 1
    assert cli("report", "run")[0] == 0
    assert "Where seed 0 has been" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_rooms_are_counted_in_montezumas_revenge(tmp_path):
    assert (
        run(tmp_path, "env=atari", "env.id=MontezumaRevenge", "coverage.keys=[info.room]")[
            "rooms_visited"
        ]
        == 1
    )


@pytest.mark.slow
def test_a_bonus_that_drowns_the_task_is_told_in_the_run_and_its_report(tmp_path, cli):
    often = ("total_frames=1200", "report_every=100", "bonus=rnd")
    summary = run(tmp_path / "run", *TALKS, *often, "bonus.scale=1e3", recipe="dqn")
    assert [x for x in summary["warnings"] if "outweighs the task" in x]
    assert cli("report", "run")[0] == 0
    assert "outweighs the task" in (tmp_path / "report.html").read_text()
    assert "warnings" not in run(tmp_path / "fine", *TALKS, *often, recipe="dqn")


@pytest.mark.parametrize(("alone", "key"), [(False, "_at"), (True, "observation")])
def test_a_box_of_integers_has_a_cell_for_each_value(tmp_path, capsys, alone, key):
    keys = ("env.id=tests.own_envs:Board-v0", f"env.kwargs.alone={alone}", f"coverage.keys=[{key}]")
    summary = run(tmp_path, "env=gym", *keys, "bonus=rnd", "total_frames=600", recipe="dqn")
    assert (summary["cells_visited"], summary["coverage"]) == (36, 1.0)
    assert "The exploration bonus is rnd, with bonus.scale=0.01." in capsys.readouterr().err
