"""The tables of `docs/results.md` on ordinary Gymnasium tasks."""

from benchmarks.learning_tables import runs_of, scores, timing
from benchmarks.records import markdown

# The setting was tuned on the first three, and on MountainCarContinuous.
GYM_TASKS = {
    "pendulum": "Pendulum-v1",
    "cartpole": "CartPole-v1",
    "hopper": "Hopper-v5",
    "acrobot": "Acrobot-v1",
    "double_pendulum": "InvertedDoublePendulum-v5",
}


def ordinary_tasks() -> str:
    rows = [
        [
            task,
            "yes" if place < 3 else "no",
            scores(runs := runs_of(f"gym_{name}"), "eval_return_mean", 0),
            timing(runs),
        ]
        for place, (name, task) in enumerate(GYM_TASKS.items())
    ]
    return markdown(["task", "tuned on", "return", "time (compiling)"], rows)


def mountain_cars() -> str:
    rows = [
        [
            command,
            bonus,
            scores(runs := runs_of(name + suffix), "eval_terminated_share", 2),
            scores(runs, "eval_return_mean", 0),
            timing(runs),
        ]
        for name, command in (
            ("gym_mountaincar", "PPO, MountainCarContinuous-v0"),
            ("dqn_mountaincar", "DQN, MountainCar-v0"),
        )
        for bonus, suffix in (("rnd", ""), ("none", "_none"))
    ]
    header = ["agent and task", "bonus", "share that reach the goal", "return", "time (compiling)"]
    return markdown(header, rows)


def tutorial() -> str:
    names = {"mine:Rebuild": "tutorial", "rnd": "dqn_mountaincar", "none": "dqn_mountaincar_none"}
    rows = [[f"`{bonus}`", scores(runs_of(x), "eval_return_mean", 0)] for bonus, x in names.items()]
    return markdown(["`bonus=`", "return"], rows)
