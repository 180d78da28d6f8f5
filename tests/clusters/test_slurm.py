"""Sweeps through a real Slurm, which `slurm.sh` starts for each test."""

import re
import sys
from pathlib import Path

import pytest

from tests.clusters.machine import needs, run_beside
from tests.clusters.slurm_sweep import KEYS, log_of
from tests.recipes.driving import run, same_weights

pytestmark = [pytest.mark.slow, needs("slurmctld", "slurmd", "slurmdbd", "mariadbd")]


def through_slurm(scenario, folder):
    return run_beside(
        "slurm.sh", sys.executable, "-m", "tests.clusters.slurm_sweep", scenario, folder
    )


def has_the_weights_of_an_unbroken_run(folder, seed):
    run(folder / f"whole{seed}", *KEYS, f"seed={seed}")
    return same_weights(folder / f"whole{seed}", folder / "sweep" / f"{seed}_seed={seed}")


def test_a_preempted_job_and_one_out_of_time_end_as_if_nothing_had_happened(tmp_path):
    assert "Traceback" not in through_slurm("interrupt_two_of_four", tmp_path)
    logs = [log_of(tmp_path / "sweep", x) for x in range(4)]
    assert sum("Resuming after" in x for x in logs) == 2
    assert all(has_the_weights_of_an_unbroken_run(tmp_path, x) for x in range(4))


def test_a_cancelled_job_saves_is_not_requeued_and_can_be_finished(tmp_path):
    said = through_slurm("cancel_and_finish", tmp_path)
    assert "Traceback" not in said and "ended as CANCELLED" in said and "resume=" in said
    assert "Resuming after" in log_of(tmp_path / "sweep", 0)
    assert has_the_weights_of_an_unbroken_run(tmp_path, 0)


def test_an_unknown_partition_and_replay_beyond_the_jobs_own_memory_are_refused(tmp_path):
    if ":memory:" not in Path("/proc/self/cgroup").read_text():
        pytest.skip("a private Slurm limits memory only under cgroup v1")
    said = through_slurm("ask_for_too_much", tmp_path)
    assert "Slurm refused the sweep" in said and "partition" in said and "Traceback" not in said
    assert re.search(r"replay.capacity needs .*, but 1\.\d+GB is free in memory", said), said
