"""Train `ppo_bonus env=minihack` on the sixteen tasks of E3B's paper, and score its last weights.

python benchmarks/minihack_tasks.py                      # the default and its controls: hours
python benchmarks/minihack_tasks.py --bonus mine:MyBonus --task Labyrinth-Big

A run stops once it has solved its task. Give a command again to resume it: finished runs are kept.
`python benchmarks/tables.py` then writes the tables in `docs/benchmarks.md`.
"""

import statistics
import sys
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records
from benchmarks.resumable import label_of, parser_for, run_all, train_and_record

NAVIGATION = (
    *("MultiRoom-N4-Locked", "MultiRoom-N6-Lava", "MultiRoom-N6-Lava-OpenDoor"),
    *("MultiRoom-N6-LavaMonsters", "MultiRoom-N10-OpenDoor", "MultiRoom-N10-Lava-OpenDoor"),
    *("LavaCrossingS19N13", "LavaCrossingS19N17", "Labyrinth-Big"),
)
_SKILLS = ("Levitate-Potion", "Levitate-Boots", "Freeze-Horn", "Freeze-Wand", "Freeze-Random")
SKILLS = tuple(f"{name}-Restricted" for name in (*_SKILLS, "LavaCross", "WoD-Hard"))
TASKS = (*NAVIGATION, *SKILLS)
_TUNED_ON = ("MultiRoom-N6-Lava", "MultiRoom-N10-OpenDoor", "Freeze-Horn-Restricted")
_DEFAULT, _SEED, _SOLVED = "features", 10, 0.85
# Each control's keys, and how many of the compared tasks it runs on.
_CONTROLS = {
    "none": (["bonus=none"], 4),
    "e3b": (["bonus=e3b"], 4),
    "frozen_e3b": (["bonus=e3b", "bonus.lr=0"], 2),
}
_COMPARED = (
    *("MultiRoom-N10-OpenDoor", "Freeze-Wand-Restricted"),
    *("Levitate-Potion-Restricted", "MultiRoom-N4-Locked"),
)
_CONTROLS_FRAMES = 524_288  # The default needs no more for a task that it solves.


def run(task: str, bonus: str, seed: int, extra: list[str], root: Path) -> None:
    keys = [f"bonus={bonus}"]
    if bonus in _CONTROLS:
        keys = [*_CONTROLS[bonus][0], f"total_frames={_CONTROLS_FRAMES}"]
    keys += ["env=minihack", f"env.id=MiniHack-{task}-v0"]
    keys += ["eval.every=131072", f"eval.stop_at={_SOLVED}"]
    train_and_record("minihack", task, bonus, seed, extra, root, keys)


def interquartile_mean(scores: list[float]) -> float:
    """Return the mean of the middle half. A score on a boundary counts in part."""
    quarters = sorted(scores * 4)
    return statistics.fmean(quarters[len(scores) : 3 * len(scores)])


def _summary(task: str, bonus: str) -> dict[str, Any] | None:
    name = f"minihack/{label_of(task, bonus, [], _SEED)}"
    return records.load(name)["summary"] if (records.RESULTS / f"{name}.json").exists() else None


def _return_at(summary: dict[str, Any] | None) -> str:
    if summary is None:
        return ""
    return f"{summary['eval_return_mean']:z.2f} at {summary['frames'] / 1e6:.2f}M"


def minihack_tasks() -> str:
    """Return the manual's table of each task."""
    rows = []
    for task in TASKS:
        ours, *others = (_summary(task, x) for x in (_DEFAULT, *_CONTROLS))
        success = f"{ours['eval_success']:.2f}" if ours else ""
        name = task.removesuffix("-Restricted") + " (tuned on)" * (task in _TUNED_ON)
        rows.append([name, _return_at(ours) or "not run", success, *map(_return_at, others)])
    columns = ["the default's return", "its success rate", *(f"`{x}`" for x in _CONTROLS)]
    return records.markdown(["task", *columns], rows)


def minihack_aggregates() -> str:
    """Return the manual's table beside E3B's published figures. A missing run counts as 0."""
    scores = {x: (_summary(x, _DEFAULT) or {}).get("eval_return_mean", 0.0) for x in TASKS}
    groups = ([scores[x] for x in group] for group in (TASKS, NAVIGATION, SKILLS))
    every = list(scores.values())
    ours = [*map(interquartile_mean, groups), statistics.median(every), statistics.fmean(every)]
    rows = [
        ["the default", "at most 5M", *(f"{x:.2f}" for x in ours)],
        ["E3B, as published", "50M", "0.78", "0.81", "0.74", "0.63", "0.56"],
    ]
    columns = ["frames a task", "IQM", "IQM, navigation", "IQM, skills", "median", "mean"]
    return records.markdown(["agent", *columns], rows)


def main() -> None:
    options = parser_for(__doc__, TASKS, "minihack").parse_args()
    cases = [
        (task, bonus, seed)
        for seed in options.seed or [_SEED]
        for bonus in options.bonus or [_DEFAULT, *_CONTROLS]
        for task in options.task
        or (_COMPARED[: _CONTROLS[bonus][1]] if bonus in _CONTROLS else TASKS)
    ]
    run_all(run, cases, options)


if __name__ == "__main__":
    main()
