"""Train on Atari's hard games from pixels, and score the last weights on whole games.

python benchmarks/atari.py --task montezuma              # two seeds: hours
python benchmarks/atari.py --task venture --bonus features none
python benchmarks/atari.py --bonus mine:MyBonus --task montezuma --seed 12

Give a command again to resume it: finished runs are kept. The figures of seeds from 10 up go to
`benchmarks/results/atari/`.
"""

import sys
from pathlib import Path
from typing import NamedTuple

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records
from benchmarks.learning_tables import Result
from benchmarks.resumable import parser_for, run_all, train_and_record


class Task(NamedTuple):
    """The first of ``bonuses`` is the recipe's default."""

    title: str
    game: str
    frames: float
    bonuses: tuple[str, ...] = ("features",)
    seeds: tuple[int, ...] = (18,)
    recipe: str = "ppo_bonus"


TASKS = {
    "montezuma": Task("Montezuma's Revenge", "ALE/MontezumaRevenge-v5", 5e6, seeds=(18, 19)),
    "venture": Task("Venture", "ALE/Venture-v5", 5e6, ("features", "none")),
    "pong": Task("Pong", "ALE/Pong-v5", 2e6),
    # The id with no version is the paper's protocol, which has no sticky actions.
    "r2d2": Task(
        "Montezuma's Revenge, R2D2",
        "MontezumaRevenge",
        1e7,
        ("lwm", "none"),
        (11,),
        "r2d2_curiosity",
    ),
}


def run(task: str, bonus: str, seed: int, extra: list[str], root: Path) -> None:
    _, game, frames, *_ = TASKS[task]
    keys = ["env=atari", f"env.id={game}", f"total_frames={frames:.0f}", f"bonus={bonus}"]
    train_and_record("atari", task, bonus, seed, extra, root, keys, TASKS[task].recipe)


def atari_runs(task: str, bonus: str) -> list[Result]:
    files = sorted((records.RESULTS / "atari").glob(f"{task}_{bonus}_seed*.json"))
    return [records.load(f"atari/{file.stem}") for file in files]


def atari_scores() -> str:
    rows = []
    for name, task in TASKS.items():
        for result in (x for bonus in task.bonuses for x in atari_runs(name, bonus)):
            summary = result["summary"]
            score = f"{summary['eval_return_mean']:,.0f} ± {summary['eval_return_std']:,.0f}"
            where = "CPU" if summary["device"] == "cpu" else "GPU"
            steps = f"{task.frames / 1e6:g}M"
            rows.append(
                [task.title, steps, f"`{result['bonus']}`", str(result["seed"]), score, where]
            )
    return records.markdown(["game", "steps", "bonus", "seed", "score", "trained on"], rows)


def main() -> None:
    options = parser_for(__doc__, TASKS, "atari").parse_args()
    cases = [
        (task, bonus, seed)
        for task in options.task or TASKS
        for bonus in options.bonus or TASKS[task].bonuses
        for seed in options.seed or TASKS[task].seeds
    ]
    run_all(run, cases, options)


if __name__ == "__main__":
    main()
