"""Check the CUDA paths in under nine minutes, offline and without EnvPool or MuJoCo.

python benchmarks/gpu_check.py [--device cpu] [--out FILE]

It runs the CUDA tests, a short compiled run of every recipe, the default R2D2 and PPO runs, and
the eager, compiled and graphed timings. Each check is a process with a deadline, so one that fails
or hangs stops no other. The results file is written again after each. A CPU gives a rehearsal.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records
from trl_explore.recipes.cli.catalog import RECIPES
from trl_explore.runs.resources import family_of, kill_all

# Envs that need no extra, for the recipes whose default does.
_ENVS = {
    "ppo_bonus": "env=labyrinth",
    "latent_ode_mpc": "env=gym env.id=tests.toy_envs:Drift-v0",
}
_TIMED = ("r2d2_curiosity", "dqn", "ppo_bonus")
_WHOLE = ("r2d2_curiosity", "ppo_bonus")
# The second, from the start, by which each phase ends. Time that one saves goes to the next.
_SHORT_CHECKS_END, _DEFAULT_RUN_ENDS, _TIMINGS_END = 250, 430, 520
_SUMMARY_KEYS = (
    *("device", "compiler", "cuda_graphs", "frames", "updates", "wall_seconds", "compile_seconds"),
    *("frames_per_second", "eval_return_mean", "eval_length_mean"),
)


class Check(NamedTuple):
    """Python's arguments, and the JSON file that they leave, if any."""

    name: str
    arguments: list[str]
    result: Path | None = None


def cuda_tests() -> list[Check]:
    """In three shares, which run side by side."""
    shares = {
        "parts": "not through_cuda_graphs",
        "R2D2 and PPO": "through_cuda_graphs and (r2d2 or ppo)",
        "other recipes": "through_cuda_graphs and not (r2d2 or ppo)",
    }
    # Only these are loaded, since other test files may need an extra.
    files = [
        str(x) for x in records.ROOT.glob("tests/**/test_*.py") if "mark.cuda" in x.read_text()
    ]
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "cuda", *files]
    return [Check(f"CUDA tests: {name}", [*pytest, "-k", x]) for name, x in shares.items()]


def training(name: str, recipe: str, overrides: list[str], folder: Path) -> Check:
    arguments = ["-m", f"trl_explore.recipes.{recipe}", *overrides, f"out='{folder}'"]
    return Check(name, arguments, folder / "summary.json")


def short_runs(device: str, folder: Path) -> list[Check]:
    # An explicit compiler fails where `auto` would quietly step down.
    shared = ["preset=smoke", "compile=true", "compiler=torch", "threads=1", f"device={device}"]
    return [
        training(f"short run: {x}", x, [*shared, *_ENVS.get(x, "").split()], folder / x)
        for x in reversed(RECIPES)  # The slowest to compile come first.
    ]


def timings(device: str, folder: Path) -> list[Check]:
    checks = []
    for recipe in _TIMED:
        result = folder / f"{recipe}.json"
        race = ["-m", "benchmarks.contenders.modes", device, str(result), recipe]
        checks.append(Check(f"timings: {recipe}", [*race, *_ENVS.get(recipe, "").split()], result))
    return checks


def perform(check: Check, seconds: float) -> dict[str, Any]:
    """Run a check for at most ``seconds``. Return how it went."""
    if seconds <= 0:
        return {"status": "not started", "seconds": 0}
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, *check.arguments]
        process = subprocess.Popen(command, cwd=records.ROOT, stdout=log, stderr=log)
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            kill_all(family_of(process.pid))
            process.wait()
            status = "timed out"
        log.seek(0)
        lines = log.read().splitlines()
    outcome: dict[str, Any] = {"status": status, "seconds": round(time.monotonic() - start)}
    if status != "passed" or check.result is None:
        return outcome | {"output": lines[-1:] if status == "passed" else lines[-60:]}
    result = json.loads(check.result.read_text())
    if "frames" in result and _has_stepped_down(result):
        outcome |= {"status": "stepped down", "output": lines[:60]}
    return outcome | ({x: result[x] for x in _SUMMARY_KEYS} if "frames" in result else result)


def _has_stepped_down(summary: dict[str, Any]) -> bool:
    """A default run survives a failed compiler or capture, and this check must not hide that."""
    return not summary["compiled"] or summary["cuda_graphs"] != summary["device"].startswith("cuda")


def perform_all(phases: list[tuple[list[Check], int, float]], out: Path, device: str) -> bool:
    """Run each phase's checks, so many at once, until its deadline. Return whether all passed."""
    start, lock = time.monotonic(), threading.Lock()
    report: dict[str, Any] = {"machine": records.machine(), "device": device, "checks": {}}

    def record(check: Check, deadline: float) -> None:
        outcome = perform(check, start + deadline - time.monotonic())
        with lock:
            report["checks"][check.name] = outcome
            report["seconds"] = round(time.monotonic() - start)
            out.write_text(json.dumps(report, indent=1) + "\n")
            print(f"{check.name}: {outcome['status']}, {outcome['seconds']} s", flush=True)

    for checks, at_once, deadline in phases:
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(record, checks, [deadline] * len(checks)))
    return all(x["status"] == "passed" for x in report["checks"].values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default)
    parser.add_argument("--out", type=Path, help="by default, in benchmarks/results/")
    options = parser.parse_args()
    device = options.device
    out = options.out or records.RESULTS / f"gpu_check_{device}.json"
    out.parent.mkdir(parents=True, exist_ok=True)
    if device == "cpu":
        print("This is a rehearsal on the CPU. It says nothing about CUDA.", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        whole = [
            training(
                f"default run: {x}", x, [f"device={device}", "threads=1"], folder / "whole" / x
            )
            for x in _WHOLE
        ]
        cores = torch.get_num_threads()  # Unlike the machine's count, it heeds an allocation.
        phases = [
            ([*short_runs(device, folder), *cuda_tests()], cores, _SHORT_CHECKS_END),
            (whole, len(whole), _DEFAULT_RUN_ENDS),
            (timings(device, folder), 1, float(_TIMINGS_END)),
        ]
        passed = perform_all(phases, out, device)
    print(f"{'All checks passed' if passed else 'Some checks did not pass'}. See {out}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
