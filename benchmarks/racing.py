"""Timing contenders in turns, each in a process of its own."""

import json
import statistics
import subprocess
import sys
from typing import Any

from benchmarks import records


def race(contenders: dict[str, list[str]], bursts: int) -> dict[str, Any]:
    """Start each contender in turn, then let them take turns. Return each one's median burst."""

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
            next_burst(name, processes[name])
        for _ in range(bursts):
            for name, process in processes.items():
                print(file=process.stdin, flush=True)
                reports[name].append(next_burst(name, process))
    finally:
        for process in processes.values():
            process.communicate()
    return {
        name: runs[-1]
        | {
            "ms": {
                stage: statistics.median(r["ms"][stage] for r in runs) for stage in runs[0]["ms"]
            }
        }
        for name, runs in reports.items()
    }
