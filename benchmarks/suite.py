"""Train `ppo_bonus env=gym` with one setting on sparse and dense tasks, and score its last weights.

python benchmarks/suite.py                           # the default and its control: hours
python benchmarks/suite.py --bonus mine:MyBonus      # your own class
python benchmarks/suite.py --recipe dqn --bonus features rnd none --task toll_road
python benchmarks/suite.py --tuning --seed 0 --set bonus.scale=0.1

Tune only with `--tuning`, which takes half of the tasks, and on seeds 0 to 9. Give a command again
to resume it: finished runs are kept. `python benchmarks/tables.py` then writes the table.
"""

import functools
import json
import sys
from pathlib import Path
from typing import NamedTuple

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records
from benchmarks.learning import training_curve
from benchmarks.resumable import label_of, parser_for, run_all, train


class Task(NamedTuple):
    """``score`` is the entry of ``summary.json`` that the task is judged by."""

    title: str
    keys: str
    frames: int
    score: str
    is_for_tuning: bool


_OURS = "benchmarks.suite_envs:"
_SUCCESS, _ENDED, _RETURN = "eval_success", "eval_terminated_share", "eval_return_mean"
_LAKE = "FrozenLake8x8-v1 env.kwargs={is_slippery:false}"
TASKS = {
    "deep_sea_20": Task("Deep Sea 20", f"{_OURS}DeepSea20-v0", 200_000, _SUCCESS, True),
    "deep_sea_30": Task("Deep Sea 30", f"{_OURS}DeepSea30-v0", 900_000, _SUCCESS, False),
    "car": Task("MountainCar", "MountainCar-v0", 1_000_000, _ENDED, True),
    "continuous_car": Task(
        "MountainCarContinuous", "MountainCarContinuous-v0", 1_000_000, _ENDED, False
    ),
    "point_maze": Task("PointMaze Large", f"{_OURS}FarPointMaze-v0", 1_000_000, _SUCCESS, True),
    "lake": Task("FrozenLake 8x8", _LAKE, 1_000_000, _RETURN, False),
    "toll_road": Task("TollRoad", f"{_OURS}TollRoad-v0", 1_000_000, _SUCCESS, True),
    "vault": Task("NoisyVault", f"{_OURS}NoisyVault-v0", 1_000_000, _SUCCESS, False),
    "keycorridor": Task("KeyCorridorS4R3", "MiniGrid-KeyCorridorS4R3-v0", 2_000_000, _RETURN, True),
    "multiroom": Task("MultiRoom-N6", "MiniGrid-MultiRoom-N6-v0", 1_500_000, _RETURN, False),
    "cartpole": Task("CartPole", "CartPole-v1", 400_000, _RETURN, True),
    "pendulum": Task("Pendulum", "Pendulum-v1", 400_000, _RETURN, True),
    "hopper": Task("Hopper", "Hopper-v5", 400_000, _RETURN, False),
    "breakout": Task("MinAtar Breakout", "MinAtar/Breakout-v1", 400_000, _RETURN, False),
}
SEEDS = (13, 14, 15)  # Seeds 10 to 12 have had a part in the design.
_COMPARED = ("features", "none")
_EPISODES = 128
_PPO = "ppo_bonus"


def overrides_for(name: str, bonus: str, seed: int, recipe: str = _PPO) -> list[str]:
    """Only the env and PPO's budget differ between the tasks. Other recipes keep their budget."""
    task = TASKS[name]
    keys = ["env=gym", *f"env.id={task.keys}".split()]
    keys += [f"total_frames={task.frames}"] * (recipe == _PPO)
    return [*keys, f"bonus={bonus}", f"eval.episodes={_EPISODES}", f"seed={seed}"]


def run(name: str, bonus: str, seed: int, extra: list[str], root: Path, recipe: str = _PPO) -> None:
    label = label_of(name if recipe == _PPO else f"{recipe}_{name}", bonus, extra, seed)
    train(folder := root / label, [*overrides_for(name, bonus, seed, recipe), *extra], recipe)
    summary = json.loads((folder / "summary.json").read_text())
    if seed >= SEEDS[0]:
        figures = {"task": name, "bonus": bonus, "extra": extra, "seed": seed, "summary": summary}
        curve = training_curve(folder)
        records.save(f"suite/{label}", figures | {"recipe": recipe, "training_return": curve})
    print(f"{label}: {summary[TASKS[name].score]:.2f}", flush=True)


def _scores() -> dict[tuple[str, str, str, str], str]:
    """Return the seeds' scores, as text, by the recipe, task, bonus and further keys."""
    found: dict[tuple[str, str, str, str], list[str]] = {}
    for file in sorted((records.RESULTS / "suite").glob("*.json")):
        result = records.load(f"suite/{file.stem}")
        case = (result["recipe"], result["task"], result["bonus"], " ".join(result["extra"]))
        found.setdefault(case, []).append(_shown(result["summary"][TASKS[result["task"]].score]))
    return {case: ", ".join(scores) for case, scores in found.items()}


def sparse_and_dense() -> str:
    """Return the manual's table, with a column for each bonus that has results."""
    found = _scores()
    others = (bonus for recipe, _, bonus, keys in found if recipe == _PPO and not keys)
    bonuses = list(dict.fromkeys([*_COMPARED, *others]))
    rows = [
        [
            *(task.title, "yes" if task.is_for_tuning else "no", f"{task.frames / 1e6:.1f}M"),
            *(found.get((_PPO, name, x, ""), "not run") for x in bonuses),
        ]
        for name, task in TASKS.items()
    ]
    return records.markdown(["task", "tuned on", "frames", *(f"`{x}`" for x in bonuses)], rows)


def parts_taken_out() -> str:
    found = _scores()
    rows = [
        [f"`{keys}`", TASKS[task].title, scores, found.get((recipe, task, bonus, ""), "")]
        for (recipe, task, bonus, keys), scores in found.items()
        if keys
    ]
    return records.markdown(["with", "task", "score", "the default's"], sorted(rows))


def off_policy() -> str:
    found = {case[:3]: x for case, x in _scores().items() if case[0] != _PPO and not case[3]}
    bonuses = sorted({bonus for *_, bonus in found}, key=lambda x: (x == "none", x))
    rows = [
        [f"`{recipe}`", TASKS[task].title, *(found.get((recipe, task, x), "") for x in bonuses)]
        for recipe, task in dict.fromkeys(case[:2] for case in found)
    ]
    return records.markdown(["recipe", "task", *(f"`{x}`" for x in bonuses)], rows)


def _shown(score: float) -> str:
    return f"{score:.2f}" if abs(score) < 10 else f"{score:.0f}"


def main() -> None:
    parser = parser_for(__doc__, TASKS, "suite")
    parser.add_argument("--tuning", action="store_true", help="only the tasks to tune on")
    parser.add_argument("--recipe", default=_PPO, help="such as dqn, with its own budget")
    options = parser.parse_args()
    names = [name for name, task in TASKS.items() if task.is_for_tuning or not options.tuning]
    cases = [
        (name, bonus, seed)
        for seed in options.seed or SEEDS
        for bonus in options.bonus or _COMPARED
        for name in options.task or names
    ]
    run_all(functools.partial(run, recipe=options.recipe), cases, options)


if __name__ == "__main__":
    main()
