"""Faults of a user's env, and of the machine."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image, ImageSequence

from tests.recipes.driving import R2D2, ROOT, resume, run, same_weights, wait_for
from trl_explore.recipes.cli import sweeps
from trl_explore.recipes.cli.launch import load_config
from trl_explore.runs import Interrupted, RunError, SettingError, episodes
from trl_explore.runs.errors import withdraw_stop
from trl_explore.runs.summary import as_json


def own(name, kwargs="{}"):
    return "env=gym", f"env.id=tests.own_envs:{name}-v0", f"env.kwargs={kwargs}"


@pytest.mark.parametrize(
    ("way", "reason"),
    [
        ("aborts_later", "its renderer ended the process"),
        ("raises", "RuntimeError: no screen"),
        ("aborts_when_made", "its renderer ended the process"),
        ("planes", "render() gave a ndarray of shape [3, 8, 8], not [H, W, 3]"),
        ("grows", "render() gave [2, 8, 3] after [1, 8, 3]"),
        ("nothing", "render() gave nothing"),
    ],
)
@pytest.mark.slow_except(way=["aborts_later", "raises"])
def test_a_failing_renderer_costs_only_the_picture(tmp_path, way, reason, capsys):
    summary = run(tmp_path, *own("Drawn", f"{{way:{way}}}"), recipe="dqn", draws=True)
    assert f"The episode is not drawn: {reason}" in capsys.readouterr().err
    assert summary["eval_return_mean"] == 4 and not (tmp_path / "episode.gif").exists()


@pytest.mark.parametrize("way", ["floats", "grey", "one_array"])
@pytest.mark.slow_except(way="floats")
def test_an_unusual_renderer_is_drawn_truly(tmp_path, way):
    run(tmp_path, *own("Drawn", f"{{way:{way}}}"), recipe="dqn", draws=True)
    with Image.open(tmp_path / "episode.gif") as gif:
        levels = [np.array(x.convert("RGB")).mean() for x in ImageSequence.Iterator(gif)]
    assert levels == pytest.approx(range(0, 240, 30), abs=2)


@pytest.mark.parametrize(
    ("recipe", "what"),
    [
        ("dqn", "reward"),
        ("ppo_bonus", "observation"),
        (R2D2, "reward"),
        ("curious_dreamer", "observation"),
    ],
)
@pytest.mark.slow_except(recipe="dqn")
def test_nan_is_caught_before_it_is_stored_and_the_checkpoint_resumes(
    tmp_path, recipe, what, monkeypatch
):
    settings = (
        *own("Breaks", f"{{at:60,what:{what}}}"),
        "checkpoint_every=48",
        # Or the fault would come in the random play before training.
        ("model.standardize" if recipe == "curious_dreamer" else "env.normalize_observations")
        + "=false",
    )
    run(tmp_path / "whole", *settings, recipe=recipe)
    with monkeypatch.context() as patch:
        patch.setenv("ENV_IS_BROKEN", "1")
        with pytest.raises(
            RunError, match=rf"Env 0, episode \d+, step \d: the {what} is .* is kept"
        ):
            run(tmp_path / "broken", *settings, recipe=recipe)
    resume(tmp_path / "broken", recipe=recipe)
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


def test_nan_before_training_gets_one_message(cli, monkeypatch):
    monkeypatch.setenv("ENV_IS_BROKEN", "1")
    status, said = cli("ppo_bonus", "preset=smoke", *own("Breaks", "{at:2}"))
    assert status == 1 and said.endswith(
        "episode 0, step 2: the reward is nan, but it must be finite.\n"
    )


def test_json_never_holds_nan():
    assert json.loads(as_json({"a": [float("nan"), 1.5], "b": -float("inf")})) == {
        "a": [None, 1.5],
        "b": None,
    }


def test_an_endless_env_is_announced_and_its_evaluation_shows_progress(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(episodes, "_SECONDS_BETWEEN_LINES", 0)
    run(tmp_path, "env.id=tests.toy_envs:Steady-v0", "env.max_steps=null", recipe="dqn")
    said = capsys.readouterr().err
    assert (
        "declares no time limit" in said and "0 of 4 episodes are over; one is at step 29." in said
    )


@pytest.mark.parametrize(
    ("recipe", "size"),
    [
        (R2D2, "network.hidden_size=1000000"),
        ("ppo_bonus", "env.num_envs=1000000000"),
        ("dqn", "replay.batch_size=10000000000"),
        ("dqn", "network.hidden_sizes=[1000000,1000000]"),
        ("curious_dreamer", "model.units=1000000"),
        ("representations", "encoder.batch_size=10000000000"),
        ("latent_ode", "model.latent_size=1000000"),
        ("latent_ode_mpc", "planner.candidates=10000000000"),
    ],
)
def test_a_size_that_cannot_fit_is_refused_by_its_key(cli, tmp_path, recipe, size):
    status, said = cli(recipe, size)
    assert status == 1 and size in said.replace(" ", "")
    assert said.endswith(("lower it.\n", "at most 1048576.\n")) and not list(tmp_path.iterdir())


def test_a_disk_that_fills_under_replay_gets_one_message(tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", no_room, raising=False)
    with pytest.raises(RunError, match="scratch could not be written: No space left"):
        run(tmp_path / "run", f"replay.memmap_dir={tmp_path / 'scratch'}")


@pytest.mark.parametrize("share", [0, 0.02, 0.3, 0.6, 0.9, 0.985])
def test_a_config_that_was_cut_short_is_named(finished, cli, share):
    text = (finished / "config.yaml").read_text()
    (finished / "config.yaml").write_text(text[: int(share * len(text))])
    for words in (("evaluate", finished), (R2D2, f"resume={finished}")):
        status, said = cli(*words)
        assert status == 1 and str(finished / "config.yaml") in said and said.count("\n") == 1


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_trajectories_that_were_cut_short_are_named(cli, tmp_path, share):
    whole = (Path(__file__).parent / "saved_runs/latent_ode_format_1/trajectories.pt").read_bytes()
    (tmp_path / "2024_01").write_bytes(whole[: int(share * len(whole))])
    status, said = cli("latent_ode", "preset=smoke", "env=windy", "data.load=2024_01")
    assert status == 1 and "2024_01 is damaged" in said and said.count("\n") == 1


def test_each_key_that_is_a_path_takes_any_path():
    assert load_config("multitask_dqn", ["shared.load=1e3"]).shared.load == "1e3"
    with pytest.raises(SettingError, match=r"encoder\.load: 007,b is not a run folder"):
        load_config(R2D2, ["encoder.load=007,b"])


@pytest.mark.slow
@pytest.mark.parametrize("where", ["collector=process", "collector=ray", "env.asynchronous=true"])
def test_no_process_outlives_a_killed_learner_even_if_stuck_in_its_env(tmp_path, where):
    (marks := tmp_path / "marks").mkdir()
    words = [
        R2D2,
        "preset=smoke",
        *own("Stuck", f"{{folder:{marks}}}"),
        where,
        f"out={tmp_path / 'run'}",
    ]
    words += ["env.normalize_observations=false"]  # Or the learner would take the first step.
    with subprocess.Popen(
        [Path(sys.executable).with_name("trl-explore"), *words], cwd=ROOT
    ) as learner:
        try:
            wait_for(lambda: len(list(marks.iterdir())) >= 2)
            family = psutil.Process(learner.pid).children(recursive=True)
        finally:
            learner.kill()

    def is_gone(process):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE

    wait_for(lambda: all(map(is_gone, family)))  # Ray's own agents take over a minute.
    assert {int(x.name) for x in marks.iterdir()} <= {x.pid for x in family}


@pytest.mark.parametrize(
    ("job", "is_requeued"),
    [
        ("JobState=RUNNING PreemptTime=2026-01-01T10:00:00", True),
        ("JobState=COMPLETING PreemptTime=2026-01-01T10:00:00", True),
        ("JobState=COMPLETING PreemptTime=None", False),  # scancel
        (None, True),
    ],
)
def test_on_slurm_sigterm_requeues_a_job_unless_it_was_cancelled(
    tmp_path, monkeypatch, job, is_requeued
):
    monkeypatch.setenv("PATH", str(tmp_path))
    if job is not None:
        (tmp_path / "scontrol").write_text(f"#!/bin/sh\necho {job}\n")
        (tmp_path / "scontrol").chmod(0o755)

    def train(_):
        raise Interrupted("Stopped by SIGTERM.", signal.SIGTERM)

    requeued, before = [], {x: signal.getsignal(x) for x in (signal.SIGTERM, signal.SIGUSR2)}
    signal.signal(signal.SIGUSR2, lambda *_: requeued.append(True))
    try:
        with pytest.raises(SystemExit):
            sweeps._run_until_preempted(train, load_config(R2D2, [f"out={tmp_path / 'run'}"]))
    finally:
        withdraw_stop()
        for number, handler in before.items():
            signal.signal(number, handler)
    assert bool(requeued) == is_requeued
