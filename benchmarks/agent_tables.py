"""The tables and plots of `docs/results.md` for actors, the multi-task DQN and the world models."""

from pathlib import Path

import numpy as np

from benchmarks.learning_tables import Result, runs_of, runs_with, scores
from benchmarks.records import markdown
from trl_explore.data.curious_sampler import MODES
from trl_explore.runs.report import estimate

# From D'Eramo et al.'s result files: single and shared, after 25,000 and after 50,000 steps.
_PUBLISHED_SHARING = {
    "CartPole-v1": ((76.9, 86.7), (63.0, 83.5)),
    "Acrobot-v1": ((-74.4, -61.9), (-58.3, -56.2)),
    "MountainCar-v0": ((-88.9, -79.1), (-81.0, -66.0)),
}
_PUBLISHED_TRANSFER = {"acrobot": -74.4, "transfer": -67.5, "transfer_frozen": -60.6}
_TIMED_TASKS = {"hiv": "HIV", "windy": "windy", "acrobot": "acrobot"}
_CHANGE_AT, _FRAMES_PER_UPDATE = 20_480, 8  # Of env=changing.


def _interval(values: list[float], sign: str = "") -> str:
    mean, low, high = estimate(values, "mean")
    return f"{mean:{sign}.1f} ({low:{sign}.1f} to {high:{sign}.1f})"


def _gains(ours: list[float], controls: list[float]) -> str:
    return _interval([a - b for a, b in zip(ours, controls, strict=True)], "+")


def _final(runs: list[Result], task: str) -> list[float]:
    return [run["summary"][f"eval_discounted_return_{task}"] for run in runs]


def multitask() -> str:
    rows, both = [], [runs_of("separate"), runs_of("multitask")]
    for task, published in _PUBLISHED_SHARING.items():
        halfway = [[list(run[f"score_{task}"].values())[4] for run in runs] for runs in both]
        stages = {"25k": halfway, "50k": [_final(runs, task) for runs in both]}
        for (steps, (alone, shared)), theirs in zip(stages.items(), published, strict=True):
            cells = [_interval(alone), _interval(shared), _gains(shared, alone)]
            rows.append([task, steps, *cells, f"{theirs[1] - theirs[0]:+.1f}"])
    return markdown(["task", "steps", "separate", "shared", "gain", "published gain"], rows)


def transfer() -> str:
    labels = ("from scratch", "loaded, never frozen", "loaded, frozen for 10,000 steps")
    rows, scratch = [], _final(runs_of("acrobot"), "Acrobot-v1")
    for label, (name, theirs) in zip(labels, _PUBLISHED_TRANSFER.items(), strict=True):
        ours = _final(runs_of(name), "Acrobot-v1")
        gains = [_gains(ours, scratch), f"{theirs - _PUBLISHED_TRANSFER['acrobot']:+.1f}"]
        rows.append([label, _interval(ours), *(["", ""] if name == "acrobot" else gains)])
    return markdown(["the shared block", "Acrobot at 25k", "gain", "published gain"], rows)


def _timed_run(task: str, model: str) -> Result:
    names = (
        [f"ode_{task}"]
        if model == "latent_ode"
        else [f"{x}_{task}_{model}" for x in ("ode", "fit")]
    )
    (run,) = (run for name in names for run in runs_of(name))
    return run


def timed_errors() -> str:
    rows = [
        [
            f"`{x}`",
            *(f"{_timed_run(task, x)['summary']['model_test_mse']:.3g}" for task in _TIMED_TASKS),
        ]
        for x in ("latent_ode", "ode_rnn", "dt_rnn", "decay_rnn", "vae_rnn", "rnn")
    ]
    return markdown(["`model=`", *_TIMED_TASKS.values()], rows)


def _in_millions(runs: list[Result]) -> list[float]:
    return [run["summary"]["eval_discounted_return_mean"] / 1e6 for run in runs]


def hiv_returns() -> str:
    model, control = (_in_millions(runs_of(x)) for x in ("refit_hiv", "refit_hiv_none"))
    cells = [_interval(model), _interval(control), _gains(model, control)]
    return markdown(["`model=latent_ode`", "`model=none`", "the model's gain"], [cells])


def timed_returns() -> str:
    def row(model: str, data: str, name: str) -> list[str]:
        cells = []
        for task in _TIMED_TASKS:
            runs = runs_with(f"{name}_{task}", model, "latent_ode")
            if task == "hiv":
                cells.append(f"{np.mean(_in_millions(runs)):.1f}")
            else:
                cells.append(scores(runs, "eval_return_mean", 1))
        return [f"`{model}`", data, *cells]

    few, many = "5,000, or 15,000 on HIV", "60,000, or 40,000 on windy"
    rows = [row(x, few, "refit") for x in ("latent_ode", "none")]
    rows += [row(x, f"{many}, all random", "ode") for x in ("latent_ode", "rnn")]
    rows.append(row("none", many, "ode"))
    return markdown(["`model=`", "real frames", "HIV, in millions", "windy", "acrobot"], rows)


def gap_bonus() -> str:
    rows, runs = [], runs_of("gap_bonus")
    for task in ("windy", "acrobot"):
        for bonus in ("ode", "lwm"):
            by_gap = np.mean([run[task][bonus]["by_gap"] for run in runs], axis=0)
            explained = ", ".join(f"{run[task][bonus]['explained']:.0%}" for run in runs)
            rows.append([task, f"`{bonus}`", ", ".join(f"{x:.3f}" for x in by_gap), explained])
    return markdown(
        ["task", "`bonus=`", "raw bonus at gaps of 1, 2, ...", "variance that the gap explains"],
        rows,
    )


def ray_actors() -> str:
    rows = []
    labels = ("local", "two Ray actors", "one of them killed halfway")
    for label, name in zip(labels, ("", "_ray", "_ray_killed"), strict=True):
        runs = runs_of(f"labyrinth{name}")[:1]
        summary, ages = runs[0]["summary"], list(runs[0].get("weights_age", {}).values())
        counts = (f"{summary[key]:,}" for key in ("frames", "updates"))
        age = f"{np.median(ages):.0f}" if ages else "0"
        rows.append([label, *counts, age, scores(runs, "eval_length_mean", 1)])
    return markdown(["collector", "frames", "updates", "weights' age", "steps to finish"], rows)


def _errors_since_the_change(mode: str) -> list[dict[float, float]]:
    """Return each seed's error on the new object, by the updates since it appeared."""
    return [
        {
            (int(frames) - _CHANGE_AT) / _FRAMES_PER_UPDATE: error
            for frames, error in run["new_object_error"].items()
            if int(frames) >= _CHANGE_AT
        }
        for run in runs_of("changing" if mode == "curious" else f"changing_{mode}")
    ]


def changing() -> str:
    def to_halve(mode: str) -> list[float]:
        curves = _errors_since_the_change(mode)
        return [min((at for at in x if x[at] <= x[0] / 2), default=np.inf) for x in curves]

    rows = []
    for mode in MODES:
        updates = ", ".join(f"{x:.0f}" if x < np.inf else "never" for x in to_halve(mode))
        shares = [a / b for a, b in zip(to_halve(mode), to_halve("uniform"), strict=False)]
        rows.append([f"`{mode}`", updates, ", ".join(f"{x:.2f}" for x in shares)])
    return markdown(
        ["`replay=`", "updates until the error has halved", "relative to `uniform`"], rows
    )


def plot_changing(path: Path) -> None:
    from matplotlib.figure import Figure

    figure, lines = Figure(figsize=(7, 3.3), layout="constrained"), {}
    axes = figure.subplots()
    for place, mode in enumerate(MODES):
        for curve in _errors_since_the_change(mode):
            colour = "black" if mode == "uniform" else f"C{place}"
            (lines[mode],) = axes.plot(list(curve), list(curve.values()), colour, lw=1.2)
    axes.set(xlabel="updates since the ball appeared", ylabel="held-out error on the ball")
    axes.grid(alpha=0.3)
    figure.legend(list(lines.values()), list(lines), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
