"""The manual's tables of the DQN on MountainCar."""

from benchmarks.learning_tables import runs_of, scores, timing
from benchmarks.records import markdown


def mountain_car() -> str:
    rows = [
        [
            f"`{bonus}`",
            scores(runs := runs_of(f"dqn_mountaincar{suffix}"), "eval_terminated_share", 2),
            scores(runs, "eval_return_mean", 0),
            timing(runs),
        ]
        for bonus, suffix in (("rnd", ""), ("none", "_none"))
    ]
    return markdown(["`bonus=`", "share that reach the goal", "return", "time (compiling)"], rows)


def tutorial() -> str:
    names = {"mine:Rebuild": "tutorial", "rnd": "dqn_mountaincar", "none": "dqn_mountaincar_none"}
    rows = [[f"`{bonus}`", scores(runs_of(x), "eval_return_mean", 0)] for bonus, x in names.items()]
    return markdown(["`bonus=`", "return"], rows)
