"""The manual's tables that set a method's returns beside its control's."""

from typing import Any

from benchmarks.learning_tables import runs_of, scores
from benchmarks.records import markdown

PLANNED = {"cheetah": "HalfCheetah", "acrobot_swingup": "acrobot swingup"}
# Each row has a task, its digits, and the label and experiment of a method and of any control.
_ROWS: list[tuple[Any, ...]] = [
    ("PPO, the social task", 2, ("`count`", "social"), ("`none`", "social_none")),
    ("PPO, the social task", 2, ("`influence`", "social_influence")),
    (
        "SAC, MountainCarContinuous",
        0,
        ("`maxinfo`", "sac_mountaincar"),
        ("`none`", "sac_mountaincar_none"),
    ),
    (
        "SAC, cartpole swingup_sparse",
        0,
        ("`maxinfo`", "sac_swingup"),
        ("`none`", "sac_swingup_none"),
    ),
    ("SAC, PointMaze", 2, ("`maxinfo`", "sac_maze"), ("`none`", "sac_maze_none")),
    ("DQN, CartPole", 0, ("`none`", "dqn")),
    ("DQN, MountainCar", 0, ("`rnd`", "dqn_mountaincar"), ("`none`", "dqn_mountaincar_none")),
    ("DQN, Catch", 2, ("`curl`", "catch"), ("`plain`", "catch_plain")),
    (
        "DQN, Catch on new backgrounds",
        2,
        ("`curl`", "backgrounds"),
        ("`plain`", "backgrounds_plain"),
    ),
    ("DQN, Catch on new backgrounds", 2, ("`augment_only`", "backgrounds_augment_only")),
    *(
        (f"Planning, {title}", 0, ("`hybrid`", name), ("`model_free`", f"{name}_model_free"))
        for name, title in (PLANNED | {"hopper": "Hopper"}).items()
    ),
    ("Dreamer, CartPole", 0, ("`curious`", "dreamer")),
    ("Dreamer, cartpole swingup", 0, ("`curious`", "swingup")),
    ("Dreamer, Crafter", 1, ("`curious`", "crafter")),
    (
        "Dreamer, MountainCarContinuous",
        0,
        ("`plan2explore`", "plan2explore"),
        ("`greedy`", "plan2explore_greedy"),
    ),
]


def other_tasks() -> str:
    rows = []
    for task, digits, *methods in _ROWS:
        runs = [(label, runs_of(name)) for label, name in methods]
        cells = [f"{label}: {scores(x, 'eval_return_mean', digits)}" for label, x in runs]
        frames = runs[0][1][0]["summary"]["frames"]
        rows.append([task, f"{frames / 1e3:.0f}k", *cells, ""][:4])
    wrapped = (
        f"`{bonus}`: " + ", ".join(f"{run[bonus]:z.0f}" for run in runs_of("sb3_wrapper"))
        for bonus in ("rnd", "none")
    )
    rows.append(["Stable-Baselines3's PPO, MountainCarContinuous", "200k", *wrapped])
    return markdown(["agent and task", "frames", "the method's return", "the control's"], rows)


def tutorial() -> str:
    names = {"mine:Rebuild": "tutorial", "rnd": "dqn_mountaincar", "none": "dqn_mountaincar_none"}
    rows = [[f"`{bonus}`", scores(runs_of(x), "eval_return_mean", 0)] for bonus, x in names.items()]
    return markdown(["`bonus=`", "return"], rows)
