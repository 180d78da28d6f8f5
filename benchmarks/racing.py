"""Timing contenders in turns, each in a process of its own."""

import json
import statistics
import subprocess
import sys
from typing import Any

from benchmarks import records


def our_modes(turns: int, device: str, recipe: str, overrides: list[str]) -> dict[str, list[str]]:
    modes = {"eager": ["compile=false"], "compiled": ["cuda_graphs=false"]}
    if device == "cuda":
        modes["graphed"] = []
    shared = ["ours", str(turns), recipe, f"device={device}", *overrides]
    return {name: [*shared, *mode] for name, mode in modes.items()}


def race(
    contenders: dict[str, list[str]],
    bursts: int,
    limit_of: str | None = None,
    together: bool = False,
) -> dict[str, Any]:
    """Start each contender in turn, then let them take turns. Return each one's median burst.

    The contender ``limit_of`` takes one more, in which its arithmetic alone is timed. With
    ``together`` they all start at once, which saves time and adds a little to the compiling.
    """

    def next_burst(name: str, process: subprocess.Popen) -> dict[str, Any]:
        for line in process.stdout or ():
            if line.startswith("burst "):
                return json.loads(line.removeprefix("burst "))
        raise RuntimeError(f"The contender {name!r} ended early, with status {process.wait()}.")

    processes = {}
    reports: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}
    try:
        for name, (module, *arguments) in contenders.items():
            command = [sys.executable, "-m", f"benchmarks.contenders.{module}", *arguments]
            processes[name] = subprocess.Popen(
                command, cwd=records.ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            if not together:
                next_burst(name, processes[name])
        for name in processes if together else ():
            next_burst(name, processes[name])
        for _ in range(bursts):
            for name, process in processes.items():
                print(file=process.stdin, flush=True)
                reports[name].append(next_burst(name, process))
        if limit_of is not None:
            print("profile", file=processes[limit_of].stdin, flush=True)
            profiled = next_burst(limit_of, processes[limit_of])
            reports[limit_of][-1]["arithmetic_ms"] = profiled["arithmetic_ms"]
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
