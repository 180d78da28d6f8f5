"""Timing contenders in turns, each in a process of its own."""

import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import records


def our_modes(turns: int, device: str, recipe: str, overrides: list[str]) -> dict[str, list[str]]:
    """The compiled mode is what ``compiler=auto`` takes, named so that it cannot step down."""
    modes = {"eager": ["compile=false"]}
    if device == "cuda":
        modes |= {
            "compiled": ["compiler=torch", "cuda_graphs=false"],
            "graphed": ["compiler=torch"],
        }
    else:
        modes |= {"torch.compile": ["compiler=torch"], "compiled": ["compiler=traced"]}
    shared = ["ours", str(turns), recipe, f"device={device}", *overrides]
    return {name: [*shared, *mode] for name, mode in modes.items()}


def race(
    contenders: dict[str, list[str]],
    bursts: int,
    limits_of: Sequence[str] = (),
    at_once: int = 1,
) -> dict[str, Any]:
    """Start each contender in turn, then let them take turns. Return each one's median burst.

    Those in ``limits_of`` take one more, in which their arithmetic alone is timed. Starting
    several ``at_once`` saves time, and adds a little to each one's compiling.
    """

    def next_burst(name: str, process: subprocess.Popen) -> dict[str, Any]:
        for line in process.stdout or ():
            if line.startswith("burst "):
                return json.loads(line.removeprefix("burst "))
        raise RuntimeError(f"The contender {name!r} ended early, with status {process.wait()}.")

    processes: dict[str, subprocess.Popen] = {}
    reports: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}

    def start(name: str) -> None:
        module, *arguments = contenders[name]
        command = [sys.executable, "-m", f"benchmarks.contenders.{module}", *arguments]
        processes[name] = subprocess.Popen(
            command, cwd=records.ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        next_burst(name, processes[name])

    try:
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(start, contenders))
        for _ in range(bursts):
            for name in contenders:
                print(file=processes[name].stdin, flush=True)
                reports[name].append(next_burst(name, processes[name]))
        for name in limits_of:
            print("profile", file=processes[name].stdin, flush=True)
            reports[name][-1]["arithmetic_ms"] = next_burst(name, processes[name])["arithmetic_ms"]
    finally:
        for process in processes.values():
            process.communicate()
    return {
        name: runs[-1]
        | {
            "ms": {
                stage: statistics.median(r["ms"].get(stage, 0) for r in runs)
                for stage in runs[0]["ms"]
            }
        }
        for name, runs in reports.items()
    }
