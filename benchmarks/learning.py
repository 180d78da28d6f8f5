"""Run one learning experiment, and write its result file.

python benchmarks/learning.py labyrinth --seed 3 --alone
python benchmarks/learning.py labyrinth --seed 4 5 --control

Settings were tuned on seeds 0 to 2, so report on others.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records

EXPERIMENTS = {
    "labyrinth": [],
    "labyrinth_long": ["total_frames=1e6"],
    "labyrinth_5x5": ["env.size=5"],
    "freeway": ["env=atari", "env.id=Freeway"],
    "cartpole": ["env=gym", "env.id=CartPole-v1"],
}


def run(name: str, seed: int, *, control: bool, alone: bool) -> None:
    overrides = [*EXPERIMENTS[name], *(["bonus=none"] if control else [])]
    label = f"{name}{'_control' if control else ''}_seed{seed}"
    folder = records.ROOT / "runs" / "benchmarks" / f"{label}_{time.strftime('%Y%m%d_%H%M%S')}"
    command = [sys.executable, "-m", "trl_explore.recipes.r2d2_curiosity", *overrides]
    with tempfile.TemporaryDirectory() as scratch:
        # Inductor keeps its precompiled headers under TMPDIR, apart from its cache.
        cold = {"TORCHINDUCTOR_CACHE_DIR": scratch, "TMPDIR": scratch}
        start = time.perf_counter()
        subprocess.run(
            [*command, f"seed={seed}", f"out='{folder}'"],
            env={**os.environ, **(cold if alone else {"OMP_NUM_THREADS": "1"})},
            cwd=records.ROOT,
            check=True,
        )
        seconds = time.perf_counter() - start
    with (folder / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["episode_return"]]
    figures = {
        "overrides": overrides,
        "seed": seed,
        "process_seconds": seconds if alone else None,
        "summary": json.loads((folder / "summary.json").read_text()),
        "training_return": {row["frames"]: float(row["episode_return"]) for row in rows},
    }
    records.save(f"learning/{label}", figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--seed", type=int, nargs="+", default=[3])
    parser.add_argument("--control", action="store_true", help="run with bonus=none")
    parser.add_argument(
        "--alone",
        action="store_true",
        help="nothing else is running: use all cores, compile from cold, and record the time",
    )
    options = parser.parse_args()
    for seed in options.seed:
        run(options.experiment, seed, control=options.control, alone=options.alone)


if __name__ == "__main__":
    main()
