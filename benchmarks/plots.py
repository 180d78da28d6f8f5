"""The learning curves in the docs, from the result files."""

import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks import atari
from benchmarks.behaviour import GENERAL
from benchmarks.hard_tables import hard_runs
from benchmarks.hard_tasks import COMPARED, DEFAULT, TASKS
from benchmarks.learning_tables import TITLES, Result, runs_of, runs_with
from benchmarks.outside import BENCHMARKS, LEARNED
from benchmarks.task_tables import PLANNED

Panels = dict[str, dict[str, list[Result]]]  # For each task's title, the runs of each method.
_CONTROLS = ("none", "plain", "separate", "model_free", "greedy", "uniform", "PPO")
_MOST_COLUMNS = 3  # More cannot be read on a narrow screen.


def _panel(name: str, default: str, *others: str) -> dict[str, list[Result]]:
    return {method: runs_with(name, method, default) for method in (default, *others)}


def _scores(name: str, task: str) -> list[Result]:
    """A multi-task run's training return mixes its tasks, so take one task's periodic scores."""
    return [{"training_return": run[f"score_{task}"]} for run in runs_of(name)]


def _evaluations(task: str, column: str) -> dict[str, list[Result]]:
    """The model and its control explore differently, so compare their periodic evaluations."""
    panel = _panel(f"refit_{task}", "latent_ode", "none")
    return {name: [{"training_return": x[column]} for x in runs] for name, runs in panel.items()}


def _hard_panels(tasks: tuple[str, ...], *bonuses: str) -> Panels:
    return {TASKS[x].title: {bonus: hard_runs(x, bonus) for bonus in bonuses} for x in tasks}


def _figures() -> dict[str, Panels]:
    mazes = ("labyrinth", "labyrinth_5x5", "labyrinth_pixels", "freeway")
    return {
        "r2d2": {TITLES[name]: _panel(name, "lwm", "none") for name in mazes},
        "ppo": _hard_panels(("doorkey", "keycorridor6", "obstructed"), DEFAULT),
        "social": {"The social task": _panel("social", "count", "influence", "none")},
        "sac": {
            "MountainCarContinuous": _panel("sac_mountaincar", "maxinfo", "none"),
            "cartpole swingup_sparse": _panel("sac_swingup", "maxinfo", "none"),
        },
        "dqn": {
            "CartPole": _panel("dqn", "none"),
            "MountainCar": _panel("dqn_mountaincar", "rnd", "none"),
            "Catch": _panel("catch", "curl", "augment_only", "plain"),
        },
        "multitask": {
            task: {"shared": _scores("multitask", task), "separate": _scores("separate", task)}
            for task in ("CartPole-v1", "Acrobot-v1", "MountainCar-v0")
        },
        "refit": {
            "HIV, discounted": _evaluations("hiv", "eval_discounted_return_mean"),
            **{task: _evaluations(task, "eval_return_mean") for task in ("windy", "acrobot")},
        },
        "benchmarks": {BENCHMARKS[name][0]: _panel(name, "the default") for name in LEARNED},
        "atari": {
            task.title: {bonus: atari.atari_runs(name, bonus) for bonus in task.bonuses}
            for name, task in atari.TASKS.items()
            if atari.atari_runs(name, task.bonuses[0])
        },
        "craftax": {
            "Craftax-Classic": {"Dreamer": runs_of("craftax"), "PPO": runs_of("craftax_ppo")},
            "Dreamer's replay": _panel("craftax_short", "curious", "uniform"),
        },
        "planning": {title: _panel(x, "hybrid", "model_free") for x, title in PLANNED.items()},
        "dreamer": {
            "CartPole": _panel("dreamer", "curious"),
            "cartpole swingup": _panel("swingup", "curious"),
            "MountainCarContinuous": _panel("plan2explore", "plan2explore", "greedy"),
        },
        **{f"curves/{bonus}": _hard_panels(COMPARED, bonus, "none") for bonus in GENERAL},
    }


def _plot(path: Path, panels: Panels) -> None:
    """Plot each run's training return, with a colour for each method and black for a control."""
    rows = math.ceil(len(panels) / _MOST_COLUMNS)
    columns = math.ceil(len(panels) / rows)
    figure = Figure(figsize=(3.6 * max(columns, 1.5), 2.7 * rows), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    methods = dict.fromkeys(x for runs in panels.values() for x in runs if x not in _CONTROLS)
    colours = {method: f"C{place}" for place, method in enumerate(methods)}
    for axes, title in zip(grid.flat, panels, strict=True):
        for method, runs in panels[title].items():
            for place, curve in enumerate(run["training_return"] for run in runs):
                frames, label = [int(x) for x in curve], None if place else method
                colour = colours.get(method, "black")
                axes.plot(frames, list(curve.values()), colour, lw=1.2, label=label)
        axes.set(title=title, xlabel="frames")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if title in (task.title for task in TASKS.values()):
            axes.set_ylim(-0.03, 1)
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend(frameon=False, fontsize="small")
    for axes in grid[:, 0]:
        axes.set_ylabel("return in evaluation" if path.stem == "refit" else "return in training")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)


def plot_all(folder: Path) -> None:
    for name, panels in _figures().items():
        _plot(folder / f"{name}.png", panels)
