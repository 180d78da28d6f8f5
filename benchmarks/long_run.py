"""Whether time per frame and memory stay flat: the default R2D2 run, ten times as long.

python benchmarks/long_run.py
"""

import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records
from trl_explore.recipes import r2d2_curiosity
from trl_explore.recipes.launch import load_config
from trl_explore.runs import Run

_LENGTHS = 10


def main() -> None:
    usual = load_config(r2d2_curiosity.NAME, []).total_frames
    readings: list[dict[str, float]] = []

    def tick(run: Run) -> None:
        stock_tick(run)
        # The first reading follows the first updates, and so leaves out compiling.
        if run.just_passed_every(usual) or (run.updates and not readings):
            megabytes = psutil.Process().memory_info().rss / 1e6
            readings.append({"frames": run.frames, "cpu": time.process_time(), "mb": megabytes})

    stock_tick, Run.tick = Run.tick, tick  # type: ignore[method-assign,assignment]
    with tempfile.TemporaryDirectory() as folder:
        keys = [f"out={folder}", f"total_frames={_LENGTHS * usual}", "seed=3", "threads=1"]
        summary = r2d2_curiosity.train(load_config(r2d2_curiosity.NAME, keys))
    records.save(f"speed_{summary['device']}/long_run", {"readings": readings, "summary": summary})


if __name__ == "__main__":
    main()
