"""Whether time per frame and memory stay flat: the default R2D2 run, ten times as long.

python benchmarks/long_run.py

A shared machine's own speed drifts, so a fixed piece of work is timed between the turns.
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records, speed_tables
from trl_explore.recipes import r2d2_curiosity
from trl_explore.recipes.cli.launch import load_config
from trl_explore.runs import Run

_LENGTHS = 10
_TURNS_BETWEEN_YARDSTICKS = 8


def yardstick() -> float:
    """Return the CPU seconds of some products and small operators, as in a turn."""
    began, large, small = time.process_time(), torch.ones(512, 128), torch.ones(8)
    for _ in range(4):
        large.mm(large[:128])
        for _ in range(50):
            small.add(small)
    return time.process_time() - began


def main() -> None:
    usual = load_config("r2d2_curiosity", []).total_frames
    readings: list[dict[str, float]] = []
    turns, yardsticks = itertools.count(), 0.0

    def tick(run: Run) -> None:
        nonlocal yardsticks
        stock_tick(run)
        if next(turns) % _TURNS_BETWEEN_YARDSTICKS == 0:
            yardsticks += yardstick()
        # The first reading follows the first updates, and so leaves out compiling.
        if run.just_passed_every(usual) or (run.updates and not readings):
            megabytes = psutil.Process().memory_info().rss / 1e6
            seconds = {"cpu": time.process_time() - yardsticks, "yardsticks": yardsticks}
            readings.append({"frames": run.frames, "mb": megabytes} | seconds)

    stock_tick, Run.tick = Run.tick, tick  # type: ignore[method-assign,assignment]
    with tempfile.TemporaryDirectory() as folder:
        keys = [f"out={folder}", f"total_frames={_LENGTHS * usual}", "seed=3", "threads=1"]
        summary = r2d2_curiosity.train(load_config("r2d2_curiosity", keys))
    records.save(f"speed_{summary['device']}/long_run", {"readings": readings, "summary": summary})
    print(speed_tables.long_run(summary["device"]))


if __name__ == "__main__":
    main()
