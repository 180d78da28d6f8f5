"""Train on Atari's hard games from pixels, and score the last weights on whole games.

python benchmarks/atari.py --task montezuma              # two seeds: hours
python benchmarks/atari.py --task venture --bonus features none
python benchmarks/atari.py --bonus mine:MyBonus --task montezuma --seed 10

Give a command again to resume it: finished runs are kept. The figures of seeds from 10 up go to
`benchmarks/results/atari/`.
"""

import sys
from pathlib import Path
from typing import NamedTuple

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks.resumable import parser_for, run_all, train_and_record


class Task(NamedTuple):
    """The first of ``bonuses`` is the recipe's default."""

    game: str
    frames: float
    bonuses: tuple[str, ...] = ("features",)
    seeds: tuple[int, ...] = (10,)


TASKS = {
    "montezuma": Task("ALE/MontezumaRevenge-v5", 12.5e6, seeds=(10, 11)),
    "venture": Task("ALE/Venture-v5", 5e6, ("features", "none")),
    "pong": Task("ALE/Pong-v5", 2e6),
}


def run(task: str, bonus: str, seed: int, extra: list[str], root: Path) -> None:
    game, frames, *_ = TASKS[task]
    keys = ["env=atari", f"env.id={game}", f"total_frames={frames:.0f}", f"bonus={bonus}"]
    train_and_record("atari", task, bonus, seed, extra, root, keys)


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
