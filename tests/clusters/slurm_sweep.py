"""Interrupt a sweep's jobs in each way that Slurm can. `test_slurm.py` runs this in `slurm.sh`."""

import os
import subprocess
import sys
from pathlib import Path

from tests.recipes.driving import R2D2, wait_for

KEYS = ["preset=smoke", "device=cpu", "threads=1", "checkpoint_every=1e6", "total_frames=4000"]
KEYS += ["env=gym", "env.id=tests.clusters.held_env:Held-v0", "report_every=16"]
JOBS = ["hydra/launcher=slurm", "hydra.launcher.cpus_per_task=1", "hydra.launcher.mem_gb=2"]
PRODUCT = Path(sys.executable).with_name("trl-explore")


def said_by(*command):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout


def log_of(sweep, number):
    logs = [x.read_text() for x in sweep.glob(".submitit/*/*.err")]
    return "".join(x for x in logs if f"[{number}] " in x)


def start(sweep, seeds):
    """Return the sweep's process and its job array's id, once every run is training."""
    main = subprocess.Popen(
        [PRODUCT, R2D2, "-m", *KEYS, *JOBS, f"seed=range({seeds})", f"out={sweep}"]
    )
    wait_for(lambda: all("frames," in log_of(sweep, x) for x in range(seeds)), 240)
    return main, said_by("squeue", "--noheader", "--format=%F").split()[0]


def interrupt_two_of_four(sweep, hold):
    hold.touch()
    main, array = start(sweep, 4)
    # The node is full, so Slurm must pre-empt one job.
    said_by("sbatch", "--partition=urgent", "--mem=100M", "--output=/dev/null", "--wrap=sleep 1")
    stopped = lambda: [x for x in range(4) if "Stopped by" in log_of(sweep, x)]  # noqa: E731
    wait_for(stopped, 120)
    late = f"JobId={array}_{(stopped()[0] + 1) % 4}"
    # The launcher asks for a warning five minutes before the limit, and so that is now due.
    said_by("scontrol", "update", late, "TimeLimit=5")
    wait_for(lambda: len(stopped()) == 2, 120)
    said_by("scontrol", "update", late, "TimeLimit=60")
    hold.unlink()
    assert main.wait(400) == 0


def cancel_and_finish(sweep, hold):
    hold.touch()
    main, array = start(sweep, 1)
    said_by("scancel", array)
    status = main.wait(120)
    assert status != 0 and not said_by("squeue", "--noheader", "--states=pending,running")
    hold.unlink()
    said_by(PRODUCT, R2D2, f"resume={sweep}")


def ask_for_too_much(sweep, _):
    keys = ["preset=smoke", "device=cpu", "env.pixels=true", "replay.capacity=2e6", f"out={sweep}"]
    elsewhere = [*JOBS, "hydra.launcher.partition=nowhere", f"out={sweep}_refused"]
    subprocess.run([PRODUCT, R2D2, "-m", *elsewhere], check=False)
    subprocess.run(["srun", "--mem=2G", PRODUCT, R2D2, *keys], check=False)


if __name__ == "__main__":
    scenario, folder = globals()[sys.argv[1]], Path(sys.argv[2])
    os.environ["HOLD"] = str(folder / "hold")
    scenario(folder / "sweep", folder / "hold")
