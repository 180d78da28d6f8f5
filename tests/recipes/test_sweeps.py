"""Sweeps through the real command, with Hydra's joblib and submitit launchers."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import yaml

from tests.recipes.driving import R2D2, command, run, same_weights, wait_for
from trl_explore.runs.checkpoints import Checkpoints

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
    assert "[0] env.size=1 is not allowed" in result.stderr
    assert yaml.safe_load((tmp_path / "a swéep/3/config.yaml").read_bytes())["threads"] == 1
    assert cli("report", "a swéep")[1].count("1 of 1 runs finished") == 2
    assert "Name one at a time" in cli(R2D2, "resume=a swéep")[1]
    assert "already holds files" in cli(*SWEEP, "seed=0,1", "out=a swéep")[1]
    run(tmp_path / "alone", "env.size=3", "bonus=ride", "threads=1")
    assert same_weights(tmp_path / "alone", tmp_path / "a swéep/3")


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
        wait_for(lambda: all((tmp_path / job / "metrics.csv").exists() for job in "01"))
        send(main.pid, sent)
        said = main.communicate(timeout=120)[1]
    assert main.returncode == 128 + sent and "Traceback" not in said
    assert [bool(Checkpoints(tmp_path / job).paths()) for job in "0123"] == [1, 1, 0, 0]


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


def test_the_slurm_config_requeues(cli):
    status, said = cli(R2D2, "hydra/launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher")
    launcher = yaml.safe_load(said)
    assert status == 0 and launcher["_target_"].endswith("SlurmLauncher")
    assert launcher["max_num_timeout"] > 0


@pytest.mark.slow
def test_runs_of_a_sweep_may_have_actors(tmp_path):
    result = command(*SWEEP, "collector=process,ray", f"out={tmp_path}")
    assert result.returncode == 0, result.stderr
    assert same_weights(tmp_path / "0", tmp_path / "1")
