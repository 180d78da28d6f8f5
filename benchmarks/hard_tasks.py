"""Train PPO on hard MiniGrid tasks, and score the final weights in the `minigrid` package.

python benchmarks/hard_tasks.py                          # the table of all bonuses: hours
python benchmarks/hard_tasks.py --bonus mine:MyBonus     # adds your own class to that table
python benchmarks/hard_tasks.py --bonus etd --task multiroom --seed 3 4 5
python benchmarks/hard_tasks.py --default                # the default setting on every task

A run stops once it has solved its task. Give a command again to resume it: finished runs are kept.
`python benchmarks/tables.py` then writes the tables in `docs/results.md`.
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records
from benchmarks.behaviour import GENERAL
from benchmarks.learning import training_curve
from benchmarks.resumable import label_of, parser_for, product, run_all, train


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


def run(name: str, bonus: str, seed: int, extra: list[str], root: Path) -> None:
    task = TASKS[name]
    label = label_of(name, bonus, extra, seed)
    overrides = [f"env.id=MiniGrid-{task.title}", f"total_frames={task.frames}", *task.overrides]
    if task.solved is not None:
        overrides += ["eval.every=131072", "eval.episodes=64", f"eval.stop_at={task.solved}"]
    train(folder := root / label, [*overrides, f"bonus={bonus}", *extra, f"seed={seed}"])
    scored = product(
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
    parser = parser_for(__doc__, TASKS, "hard_tasks")
    parser.add_argument("--default", action="store_true", help="the default bonus on every task")
    options = parser.parse_args()
    cases = [
        (name, bonus, seed)
        for name in options.task or (TASKS if options.default else COMPARED)
        for bonus in options.bonus or ([DEFAULT] if options.default else [*GENERAL, "none"])
        for seed in options.seed or _SEEDS[: 3 if bonus in _BEST and name not in _ONE_SEED else 1]
    ]
    run_all(run, cases, options)


if __name__ == "__main__":
    main()
