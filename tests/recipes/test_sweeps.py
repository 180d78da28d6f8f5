"""Sweeps through the real command, with Hydra's joblib and submitit launchers."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import yaml

from tests.recipes.driving import (
    R2D2,
    ROOT,
    command,
    contents,
    killed_at,
    run,
    same_weights,
    wait_for,
)
from trl_explore.recipes.cli.sweep_folder import run_name
from trl_explore.runs import Run
from trl_explore.runs.checkpoints import Checkpoints
from trl_explore.runs.errors import request_stop
from trl_explore.runs.resources import kill_all

SWEEP = (R2D2, "-m", "preset=smoke", "device=cpu")


@contextmanager
def started(*arguments):
    words = [Path(sys.executable).with_name("trl-explore"), *SWEEP, *arguments]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True) as main:
        try:
            yield main
        finally:
            if main.poll() is None:
                os.killpg(main.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_sweep_outlives_a_failed_run_and_feeds_the_report(cli, tmp_path):
    (tmp_path / "mine.yaml").write_text("out: a swéep\n", encoding="utf-8-sig")
    sweep = (*SWEEP, "env.size=1,3", "bonus=rnd,ride", "--config-dir=.", "--config-name=mine")
    result = command(*sweep, cwd=tmp_path)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    last = tmp_path / "a swéep/3_env.size=3_bonus=ride"
    assert "[0] env.size=1 is not allowed" in result.stderr
    assert yaml.safe_load((last / "config.yaml").read_bytes())["threads"] == 1
    assert cli("report", "a swéep")[1].count("1 of 1 runs finished") == 2
    assert "already holds files" in cli(*SWEEP, "seed=0,1", "out=a swéep")[1]
    run(tmp_path / "alone", "env.size=3", "bonus=ride", "threads=1")
    assert same_weights(tmp_path / "alone", last)


@pytest.mark.slow
def test_a_sweep_whose_runs_were_all_refused_leaves_its_folder_usable(cli):
    for _ in range(2):
        status, said = cli(*SWEEP, "env.size=0,1", "out=study", "hydra/launcher=basic")
        assert status == 1 and "env.size=1 is not allowed" in said


@pytest.mark.parametrize(
    ("send", "sent"),
    [(os.killpg, signal.SIGINT), pytest.param(os.kill, signal.SIGTERM, marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_runs_go_side_by_side_and_a_signal_saves_them_and_starts_no_more(tmp_path, send, sent):
    endless = ("total_frames=1e7", "checkpoint_every=1e7", "hydra.launcher.n_jobs=2")
    with started("seed=0,1,2,3", *endless, f"out={tmp_path}") as main:
        wait_for(lambda: len(list(tmp_path.glob("[01]_*/metrics.csv"))) == 2)
        send(main.pid, sent)
        said = main.communicate(timeout=120)[1]
    assert main.returncode == 128 + sent and "Traceback" not in said
    saved = [bool(Checkpoints(tmp_path / f"{x}_seed={x}").paths()) for x in "0123"]
    assert saved == [1, 1, 0, 0] and "Finish it with resume=" in said


@pytest.mark.slow
@pytest.mark.parametrize("warning", [signal.SIGUSR2, signal.SIGTERM])
def test_a_preempted_job_saves_is_requeued_and_ends_as_if_nothing_had_happened(tmp_path, warning):
    sweep, longer = tmp_path / "sweep", ("total_frames=3000", "checkpoint_every=1e6", "threads=1")
    with started("hydra/launcher=submitit_local", "seed=1", *longer, f"out={sweep}") as main:
        wait_for((sweep / "0" / "metrics.csv").exists)
        children = psutil.Process(main.pid).children(recursive=True)
        (job,) = [x for x in children if "submitit.core._submit" in x.cmdline()]
        job.send_signal(warning)
        run(tmp_path / "whole", "seed=1", *longer)
        assert main.wait(200) == 0
    (log,) = sweep.glob(".submitit/*/*.err")
    assert f"Stopped by {warning.name}" in log.read_text() and "Resuming after" in log.read_text()
    assert same_weights(tmp_path / "whole", sweep / "0")


@pytest.mark.slow
def test_killing_a_sweep_ends_its_workers(tmp_path):
    endless = ("total_frames=1e7", "hydra.launcher.n_jobs=2")
    with started("seed=0,1", *endless, f"out={tmp_path}") as main:
        wait_for(lambda: len(list(tmp_path.glob("*/metrics.csv"))) == 2)
        children = psutil.Process(main.pid).children(recursive=True)
        main.kill()
        alive = psutil.wait_procs(children, timeout=15)[1]
        alive = [x for x in alive if x.status() != psutil.STATUS_ZOMBIE]
        kill_all(alive)
    assert len(children) >= 2 and not alive


def test_the_slurm_config_requeues(cli):
    status, said = cli(R2D2, "hydra/launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher")
    launcher = yaml.safe_load(said)
    assert status == 0 and launcher["_target_"].endswith("SlurmLauncher")
    assert launcher["max_num_timeout"] > 0


@pytest.mark.slow
def test_runs_of_a_sweep_may_have_actors(tmp_path):
    result = command(*SWEEP, "collector=process,ray", f"out={tmp_path}")
    assert result.returncode == 0, result.stderr
    assert same_weights(tmp_path / "0_collector=process", tmp_path / "1_collector=ray")


def test_a_runs_folder_says_what_differs_in_any_file_systems_letters():
    given = ["seed=1", "env.id=ALE/Pong-v5", "learner.lr=0.000123456789", "a=[1,2]", "b='../..'"]
    assert run_name(3, given, ["env.id", "seed"]) == "3_env.id=ALE-Pong-v5_seed=1"
    assert run_name(0, given, ["learner.lr", "a", "b"]) == "0_learner.lr=0.000123_a=1-2_b=..-"
    assert len(run_name(7, [f"a='{'é' * 300}'"], ["a"]).encode()) <= 150


@pytest.mark.slow
def test_one_command_finishes_a_sweep_from_wherever_it_is_now(cli, tmp_path, monkeypatch):
    sweep = (*SWEEP, "hydra/launcher=basic", "seed=0,1,2", "checkpoint_every=100")
    for name in ("save_curves", "save_episode"):
        monkeypatch.setattr(f"trl_explore.runs.run.{name}", lambda *arguments: None)
    assert cli(*sweep, "out=whole")[0] == 0
    cut, names = tmp_path / "moved" / "cut", [f"{x}_seed={x}" for x in range(3)]
    shutil.copytree(tmp_path / "whole", cut, ignore=shutil.ignore_patterns("[12]_*"))
    with killed_at(250):
        run(cut / names[1], "seed=1", "checkpoint_every=100")
    first = contents(cut / names[0])
    monkeypatch.chdir(cut.parent)
    assert "seed cannot change" in cli(R2D2, "resume=cut", "seed=4")[1]
    assert "is a sweep of r2d2_curiosity" in cli("dqn", "resume=cut")[1]
    assert "finish that sweep with resume=" in cli(*sweep, "out=cut")[1]
    status, said = cli(R2D2, "resume=cut")
    assert status == 0 and "[0] It has finished already" in said and "[1] Resuming" in said
    assert contents(cut / names[0]) == first
    assert all(same_weights(cut / x, tmp_path / "whole" / x) for x in names)


@pytest.mark.slow
def test_a_stopped_parallel_sweep_is_finished_with_another_budget(tmp_path):
    with started("seed=0,1,2", "total_frames=1e7", f"out={tmp_path}") as main:
        wait_for(lambda: any(tmp_path.glob("*/metrics.csv")))
        main.terminate()
        main.communicate(timeout=120)
    result = command(R2D2, f"resume={tmp_path}", "total_frames=4000")
    assert result.returncode == 0, result.stderr
    summaries = sorted(tmp_path.glob("*/summary.json"))
    assert [json.loads(path.read_bytes())["frames"] for path in summaries] == [4000] * 3


SEARCH = ("ppo_bonus", "-m", f"--config-dir={ROOT / 'examples/configs'}", "--config-name=search")
BRIEFLY = ("total_frames=512", "eval.episodes=4", "compile=false", "hydra.sweeper.n_trials=3")


@pytest.mark.slow
def test_the_example_search_finds_the_highest_return(cli, tmp_path):
    status, said = cli(*SEARCH, *BRIEFLY, "hydra/launcher=basic", "out=search")
    assert status == 0, said
    trials = sorted(tmp_path.glob("search/*learner.lr=*/summary.json"))
    scores = [json.loads(path.read_bytes())["eval_return_mean"] for path in trials]
    result = yaml.safe_load((tmp_path / "search/optimization_results.yaml").read_bytes())
    assert len(set(scores)) == 3 and result["best_value"] == max(scores)
    assert "The best trial scored" in said and "is a search" in cli("ppo_bonus", "resume=search")[1]


@pytest.mark.slow
def test_a_parallel_search_outlives_a_trial_that_diverges(tmp_path):
    grid = ("hydra/sweeper/sampler=grid", "learner.lr=1e-3,1e30", "hydra.sweeper.n_jobs=2")
    search = ("dqn", "-m", "preset=smoke", "hydra/sweeper=optuna", *grid)
    result = command(*search, f"out={tmp_path}")
    assert result.returncode == 0 and "with learner.lr=0.001" in result.stderr, result.stderr
    result = command(*search, "eval.objective=reward", f"out={tmp_path / 'other'}")
    assert result.returncode == 1 and "choose from" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_mistake_in_a_grids_last_trial_is_one_message(cli):
    grid = ("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "learner.lr=choice(1e-3)")
    status, said = cli("dqn", "-m", "hydra/launcher=basic", *grid, "env.id=Nowhere-v0", "out=grid")
    assert status == 1 and "Nowhere" in said


def test_a_stop_in_a_runs_last_moments_is_left_for_the_other_workers(cli, tmp_path, monkeypatch):
    finish = Run.finish

    def finish_and_stop(*arguments):
        summary = finish(*arguments)
        request_stop(signal.SIGTERM)
        return summary

    monkeypatch.setattr(Run, "finish", finish_and_stop)
    status, said = cli(*SWEEP, "hydra/launcher=basic", "seed=0", "out=study")
    assert status == 0 and "[0] Return " in said and (tmp_path / "study/.stopped").exists()
