"""The tables of `docs/results.md` on SAC, and on Stable-Baselines3 with our wrapper."""

from benchmarks.learning_tables import runs_of, runs_with, scores, timing
from benchmarks.records import markdown


def sac() -> str:
    rows = [
        [
            task,
            f"`{bonus}`",
            f"{(runs := runs_of(name + suffix))[0]['summary']['frames'] / 1e3:.0f}k",
            scores(runs, "eval_return_mean", 0),
            timing(runs),
        ]
        for name, task in (
            ("sac_mountaincar", "MountainCarContinuous-v0"),
            ("sac_swingup", "cartpole swingup_sparse"),
        )
        for bonus, suffix in (("maxinfo", ""), ("none", "_none"))
    ]
    return markdown(["task", "bonus", "frames", "return", "time (compiling)"], rows)


def point_maze() -> str:
    rows = [
        [
            f"`{bonus}`",
            scores(runs := runs_with("sac_maze", bonus, "maxinfo"), "eval_success", 2),
            scores(runs, "coverage", 2),
        ]
        for bonus in ("maxinfo", "rnd", "count", "none")
    ]
    return markdown(["bonus", "success", "share of the 26 cells visited"], rows)


def sb3_wrapper() -> str:
    runs = runs_of("sb3_wrapper")
    rows = [
        [name, ", ".join(f"{run[bonus]:z.0f}" for run in runs)]
        for name, bonus in (("with `VecBonus` and RND", "rnd"), ("alone", "none"))
    ]
    return markdown(["Stable-Baselines3's PPO", "return"], rows)
