"""Many training runs from one command, which goes on where it stopped when it is given again."""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import records
from benchmarks.learning import training_curve

FIRST_FRESH_SEED = 10  # Lower seeds are for tuning.


def product(*arguments: str) -> str:
    """Run a command of ours on one thread, and return what it prints."""
    command = [str(Path(sys.executable).with_name("trl-explore")), *arguments]
    path = os.pathsep.join([str(records.ROOT), os.environ.get("PYTHONPATH", "")])
    settings = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    return subprocess.run(
        command, env=settings, check=True, text=True, stdout=subprocess.PIPE
    ).stdout


def label_of(task: str, bonus: str, extra: list[str], seed: int) -> str:
    return re.sub(r"[^\w.=-]", "_", "_".join([task, bonus, *extra, f"seed{seed}"]))


def train(folder: Path, overrides: list[str], recipe: str = "ppo_bonus") -> None:
    """Start the run, resume it, or leave it as it is if it has finished."""
    if not (folder / "config.yaml").exists():
        product(recipe, *overrides, f"out={folder}")
    elif not (folder / "summary.json").exists():
        product(recipe, f"resume={folder}")


def train_and_record(
    benchmark: str,
    task: str,
    bonus: str,
    seed: int,
    extra: list[str],
    root: Path,
    keys: list[str],
    recipe: str = "ppo_bonus",
) -> None:
    """Train with ``keys`` and print the score. A fresh seed's goes to ``results/<benchmark>/``."""
    label = label_of(task, bonus, extra, seed)
    train(folder := root / label, [*keys, f"seed={seed}", *extra], recipe)
    summary = json.loads((folder / "summary.json").read_text())
    if seed >= FIRST_FRESH_SEED:
        figures = {"task": task, "bonus": bonus, "extra": extra, "seed": seed, "summary": summary}
        records.save(f"{benchmark}/{label}", figures | {"training_return": training_curve(folder)})
    print(f"{label}: {summary['eval_return_mean']:z.2f}", flush=True)


def parser_for(description: str | None, tasks: Iterable[str], name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--task", nargs="+", choices=list(tasks))
    parser.add_argument("--bonus", nargs="+", help="short names, or your own as module:Class")
    parser.add_argument("--seed", nargs="+", type=int)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more overrides")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, on one thread each")
    parser.add_argument("--runs", type=Path, default=records.ROOT / "runs" / name)
    return parser


def run_all(run: Callable[..., None], cases: Iterable[tuple], options: argparse.Namespace) -> None:
    """Call ``run(task, bonus, seed, extra, root)`` for each case. A failure stops no other."""
    with ThreadPoolExecutor(options.jobs) as pool:
        jobs = [pool.submit(run, *case, options.set, options.runs) for case in cases]
    if errors := [str(job.exception()) for job in jobs if job.exception()]:
        sys.exit("\n".join([f"{len(errors)} of {len(jobs)} runs failed.", *errors]))
