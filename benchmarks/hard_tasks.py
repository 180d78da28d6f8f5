"""Train PPO on hard MiniGrid tasks, and score the final weights in the `minigrid` package.

python benchmarks/hard_tasks.py                          # the table of all bonuses: hours
python benchmarks/hard_tasks.py --bonus mine:MyBonus     # adds your own class to that table
python benchmarks/hard_tasks.py --bonus etd --task multiroom --seed 3 4 5
python benchmarks/hard_tasks.py --default                # the default setting on every task

A run stops once it has solved its task. Give a command again to resume it: finished runs are kept.
`python benchmarks/tables.py` then writes the tables in `docs/results.md`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records
from benchmarks.behaviour import GENERAL
from benchmarks.learning import training_curve


class Task(NamedTuple):
    """A run ends after ``frames``, or once an evaluation in training returns ``solved``."""

    title: str
    frames: int
    solved: float | None
    overrides: tuple[str, ...] = ()


TASKS = {
    "doorkey": Task("DoorKey-8x8-v0", 150_000, None),
    "multiroom": Task("MultiRoom-N6-v0", 2_000_000, 0.6),
    "doorkey16": Task("DoorKey-16x16-v0", 5_000_000, 0.95),
    "keycorridor4": Task("KeyCorridorS4R3-v0", 3_000_000, 0.85),
    "keycorridor6": Task("KeyCorridorS6R3-v0", 5_000_000, 0.88),
    "noisy_multiroom": Task("MultiRoom-N6-v0", 5_000_000, 0.58, ("env.noise=0.1",)),
    "obstructed": Task("ObstructedMaze-Full-v1", 20_000_000, 0.88),
}
COMPARED = ("multiroom", "keycorridor4")
DEFAULT = "features"
_BEST = (DEFAULT, "deir", "noveld", "ngu")  # They get three seeds.
_ONE_SEED = ("noisy_multiroom", "obstructed")
_SEEDS = (3, 4, 5)  # Settings were tuned on seeds 0 to 2.
_EPISODES = 128


def _product(*arguments: str) -> str:
    """Run a command of ours on one thread, and return what it prints."""
    command = [str(Path(sys.executable).with_name("trl-explore")), *arguments]
    settings = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(
        command, env=settings, check=True, text=True, stdout=subprocess.PIPE
    ).stdout


def run(name: str, bonus: str, seed: int, extra: list[str], root: Path) -> None:
    task = TASKS[name]
    label = re.sub(r"[^\w.=-]", "_", "_".join([name, bonus, *extra, f"seed{seed}"]))
    overrides = [f"env.id=MiniGrid-{task.title}", f"total_frames={task.frames}", *task.overrides]
    if task.solved is not None:
        overrides += ["eval.every=131072", "eval.episodes=64", f"eval.stop_at={task.solved}"]
    folder = root / label
    if not (folder / "config.yaml").exists():
        _product("ppo_bonus", *overrides, f"bonus={bonus}", *extra, f"seed={seed}", f"out={folder}")
    elif not (folder / "summary.json").exists():
        _product("ppo_bonus", f"resume={folder}")
    scored = _product(
        "evaluate", str(folder), "env.backend=package", f"--episodes={_EPISODES}", "--json"
    )
    figures = {
        "task": name,
        "bonus": bonus,
        "extra": extra,
        "seed": seed,
        "overrides": overrides,
        "package_return": json.loads(scored)["eval_return_mean"],
        "summary": json.loads((folder / "summary.json").read_text()),
        "training_return": training_curve(folder),
    }
    records.save(f"hard_tasks/{label}", figures)
    print(f"{label}: {figures['package_return']:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--default", action="store_true", help="the default bonus on every task")
    parser.add_argument("--task", nargs="+", choices=TASKS)
    parser.add_argument("--bonus", nargs="+", help="short names, or your own as module:Class")
    parser.add_argument("--seed", nargs="+", type=int)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more overrides")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, on one thread each")
    parser.add_argument("--runs", type=Path, default=records.ROOT / "runs" / "hard_tasks")
    options = parser.parse_args()
    bonuses = options.bonus or ([DEFAULT] if options.default else [*GENERAL, "none"])
    with ThreadPoolExecutor(options.jobs) as pool:
        jobs = [
            pool.submit(run, name, bonus, seed, options.set, options.runs)
            for name in options.task or (TASKS if options.default else COMPARED)
            for bonus in bonuses
            for seed in options.seed
            or _SEEDS[: 3 if bonus in _BEST and name not in _ONE_SEED else 1]
        ]
    if errors := [str(job.exception()) for job in jobs if job.exception()]:
        sys.exit("\n".join([f"{len(errors)} of {len(jobs)} runs failed.", *errors]))


if __name__ == "__main__":
    main()
