"""The tables and plots of `docs/results.md` for the DQN family and the world models."""

import numpy as np

from benchmarks.learning_tables import Result, frames_to, runs_of, scores, timing
from benchmarks.records import markdown
from trl_explore.runs.report import estimate

# From D'Eramo et al.'s result files: single and shared, after 25,000 and after 50,000 steps.
_PUBLISHED_SHARING = {
    "CartPole-v1": ((76.9, 86.7), (63.0, 83.5)),
    "Acrobot-v1": ((-74.4, -61.9), (-58.3, -56.2)),
    "MountainCar-v0": ((-88.9, -79.1), (-81.0, -66.0)),
}
_PUBLISHED_TRANSFER = {"acrobot": -74.4, "transfer": -67.5, "transfer_frozen": -60.6}
_TIMED_TASKS = {"hiv": "HIV", "windy": "windy", "acrobot": "acrobot"}


def _interval(values: list[float], sign: str = "") -> str:
    mean, low, high = estimate(values, "mean")
    return f"{mean:{sign}.1f} ({low:{sign}.1f} to {high:{sign}.1f})"


def _gains(ours: list[float], controls: list[float]) -> str:
    return _interval([a - b for a, b in zip(ours, controls, strict=True)], "+")


def _final(runs: list[Result], task: str) -> list[float]:
    return [run["summary"][f"eval_discounted_return_{task}"] for run in runs]


def _frames(runs: list[Result], level: float) -> str:
    reached = [frames_to(level, run["training_return"]) for run in runs]
    return ", ".join(f"{frames / 1e3:.0f}k" if frames else "never" for frames in reached)


def dqn() -> str:
    runs = runs_of("dqn")
    row = [f"{runs[0]['summary']['frames']:,}", scores(runs, "eval_return_mean", 0), timing(runs)]
    return markdown(["frames", "final return", "time (compiling)"], [row])


def catch() -> str:
    rows = []
    for variant in ("curl", "augment_only", "plain"):
        runs = runs_of("catch" if variant == "curl" else f"catch_{variant}")
        rows.append(
            [f"`{variant}`", scores(runs, "eval_return_mean", 2), _frames(runs, 0.8), timing(runs)]
        )
    return markdown(["`variant=`", "final return", "frames to 0.8", "time (compiling)"], rows)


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


def hiv() -> str:
    summary = (run := _timed_run("hiv", "latent_ode"))["summary"]
    keys = ("model_test_mse", "solver_difference", "eval_discounted_return_mean")
    header = ["open-loop MSE", "against torchode", "discounted return", "time (compiling)"]
    return markdown(header, [[*(f"{summary[key]:.2g}" for key in keys), timing([run])]])


def timed_errors() -> str:
    rows = [
        [
            f"`{x}`",
            *(f"{_timed_run(task, x)['summary']['model_test_mse']:.3g}" for task in _TIMED_TASKS),
        ]
        for x in ("latent_ode", "ode_rnn", "dt_rnn", "decay_rnn", "vae_rnn", "rnn")
    ]
    return markdown(["`model=`", *_TIMED_TASKS.values()], rows)


def timed_returns() -> str:
    def score(task: str, model: str) -> str:
        figure = "eval_discounted_return_mean" if task == "hiv" else "eval_return_mean"
        return f"{_timed_run(task, model)['summary'][figure]:.3g}"

    rows = [
        [f"`{x}`", *(score(task, x) for task in _TIMED_TASKS)]
        for x in ("latent_ode", "rnn", "none")
    ]
    return markdown(["`model=`", "HIV, discounted", "windy", "acrobot"], rows)


def hopper() -> str:
    rows = []
    for mode in ("hybrid", "model_free", "random"):
        runs = runs_of("hopper" if mode == "hybrid" else f"hopper_{mode}")
        spread = scores(runs, "eval_return_std", 0)
        rows.append([f"`{mode}`", scores(runs, "eval_return_mean", 0), spread, timing(runs)])
    return markdown(
        ["`mode=`", "final return", "its spread over episodes", "time (compiling)"], rows
    )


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
