"""Timing contenders in turns, each in a process of its own."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import records
from trl_explore.recipes.cli.launch import load_config

# Inductor keeps its precompiled headers under TMPDIR, as RLtools does its builds.
CACHES = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME")


def sac_settings(overrides: list[str]) -> str:
    """Return our SAC's settings as JSON, so that a peer's start-up has none of our imports."""
    cfg = load_config("sac_bonus", overrides)
    envs, steps, learner = cfg.env.num_envs, cfg.actor.steps_per_turn, cfg.learner
    settings = {"env": cfg.env.id, "envs": envs, "steps": steps, "seed": cfg.seed}
    settings |= {x: getattr(cfg.replay, x) for x in ("capacity", "warmup_frames", "batch_size")}
    settings |= {x: getattr(learner, x) for x in ("lr", "tau", "temperature")}
    settings["updates"] = round(envs * steps / learner.frames_per_update)
    return json.dumps(settings | {"hidden_sizes": cfg.network.hidden_sizes})


def ppo_settings(overrides: list[str]) -> str:
    """Likewise for our PPO on a DoorKey task, under NAVIX's names."""
    cfg = load_config("ppo_bonus", overrides)
    learner, size = cfg.learner, int(cfg.env.id.removesuffix("-v0").rpartition("x")[2])
    hparams = {"num_envs": cfg.env.num_envs, "num_steps": cfg.actor.steps_per_turn}
    hparams |= {"num_minibatches": learner.minibatches, "num_epochs": learner.epochs}
    hparams |= {"lr": learner.lr, "ent_coef": learner.entropy_coeff, "clip_value_loss": False}
    hparams["budget"] = cfg.env.num_envs * cfg.actor.steps_per_turn
    return json.dumps({"size": size, "seed": cfg.seed, "hparams": hparams})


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


def _start(contender: list[str], **variables: str) -> subprocess.Popen:
    """As in a shell, words in capitals may come first, to set variables."""
    while contender[0][0].isupper():
        (name, value), contender = contender[0].split("="), contender[1:]
        variables[name] = value
    module, *arguments = contender
    command = [sys.executable, "-m", f"benchmarks.contenders.{module}", *arguments]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=records.ROOT, env=os.environ | variables, **pipes)


def next_burst(name: str, process: subprocess.Popen) -> dict[str, Any]:
    for line in process.stdout or ():
        if line.startswith("burst "):
            return json.loads(line.removeprefix("burst "))
    raise RuntimeError(f"The contender {name!r} ended early, with status {process.wait()}.")


def time_to_score(contender: list[str], goal: float, most_bursts: int) -> dict[str, Any]:
    """Return the seconds from a process's start, with empty caches, until it scores ``goal``.

    They are None if it never does.
    """
    with tempfile.TemporaryDirectory() as folder:
        began, process = time.perf_counter(), _start(contender, **dict.fromkeys(CACHES, folder))
        try:
            next_burst(contender[0], process)
            start_up = time.perf_counter() - began
            for _ in range(most_bursts):
                print(file=process.stdin, flush=True)
                if next_burst(contender[0], process).get("score", -math.inf) >= goal:
                    return {"seconds": time.perf_counter() - began, "start_up": start_up}
            return {"seconds": None, "start_up": start_up}
        finally:
            process.communicate()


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
    processes: dict[str, subprocess.Popen] = {}
    reports: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}

    def start(name: str) -> None:
        processes[name] = _start(contenders[name])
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
