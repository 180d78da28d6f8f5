"""The tables and plots of `docs/results.md`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks import records
from benchmarks.records import markdown

TITLES = {
    "labyrinth": "4x4 labyrinth",
    "labyrinth_long": "4x4 labyrinth, longer",
    "labyrinth_5x5": "5x5 labyrinth",
    "freeway": "Freeway",
    "doorkey": "DoorKey-8x8",
    "keycorridor": "KeyCorridorS3R3",
    "social": "The social task",
}
_BONUSES = ("influence", "noveld", "ride", "e3b", "rnd", "icm", "disagreement", "lwm", "none")
# On Pong and Boxing, from Anand et al. 2019, arXiv:1906.08226.
_PUBLISHED_F1 = {"stdim": ("0.81", "0.58"), "cpc": ("0.71", "0.29")}
_PUBLISHED_F1 |= dict.fromkeys(("wmse", "curl", "idf", "iic"), ("", "")) | {
    "random": ("0.17", "0.19")
}

Result = dict[str, Any]


def runs_of(name: str) -> list[Result]:
    files = sorted((records.RESULTS / "learning").glob(f"{name}_seed*.json"))
    return [records.load(f"learning/{file.stem}") for file in files]


def _by_bonus(name: str, default: str) -> dict[str, list[Result]]:
    others = {bonus: runs_of(f"{name}_{bonus}") for bonus in _BONUSES if bonus != default}
    groups = {default: runs_of(name)} | others
    return {bonus: runs for bonus, runs in groups.items() if runs}


def scores(runs: list[Result], figure: str, digits: int) -> str:
    return ", ".join(f"{run['summary'][figure]:.{digits}f}" for run in runs) or "not run"


def timing(runs: list[Result]) -> str:
    return ", ".join(
        ("under " if run.get("shared_machine") else "")
        + f"{run['process_seconds'] / 60:.1f} min ({run['summary']['compile_seconds']:.0f} s)"
        for run in runs
        if run["process_seconds"]
    )


def frames_to(level: float, curve: Mapping[str, float]) -> int | None:
    """Return the first report from which the training return stays at ``level`` or above."""
    reached = None
    for frames, value in curve.items():
        reached = (reached or int(frames)) if value >= level else None
    return reached


def r2d2() -> str:
    rows = []
    for name in ("labyrinth", "labyrinth_long", "labyrinth_5x5", "freeway"):
        runs = runs_of(name)
        figure = "eval_return_mean" if name == "freeway" else "eval_length_mean"
        rows.append(
            [
                TITLES[name],
                " ".join(f"`{override}`" for override in runs[0]["overrides"]) or "none",
                f"{runs[0]['summary']['frames'] / 1e6:.2f}M",
                ", ".join(str(run["seed"]) for run in runs),
                *(scores(group, figure, 1) for group in (runs, runs_of(f"{name}_none"))),
                timing(runs),
            ]
        )
    header = ["task", "overrides", "frames", "seeds", "with the bonus", "`bonus=none`"]
    return markdown([*header, "time (compiling)"], rows)


def _ppo_task(name: str, level: float) -> str:
    rows = []
    for bonus, runs in _by_bonus(name, "count").items():
        reached = [frames_to(level, run["training_return"]) for run in runs]
        rows.append(
            [
                f"`{bonus}`",
                f"{runs[0]['summary']['frames'] / 1e6:.1f}M",
                scores(runs, "eval_return_mean", 2),
                ", ".join(f"{frames / 1e6:.2f}M" if frames else "never" for frames in reached),
                timing(runs),
            ]
        )
    header = ["`bonus=`", "frames", "final return", f"frames to {level}", "time (compiling)"]
    return markdown(header, rows)


def doorkey() -> str:
    return _ppo_task("doorkey", 0.9)


def keycorridor() -> str:
    return _ppo_task("keycorridor", 0.8)


def social() -> str:
    return _ppo_task("social", 0.8)


def encoders() -> str:
    rows = []
    for name, published in _PUBLISHED_F1.items():
        row = [f"`{name}`"]
        for game, theirs in zip(("pong", "boxing"), published, strict=True):
            runs = runs_of(game if name == "stdim" else f"{game}_{name}")
            row += [scores(runs, figure, 2) for figure in ("probe_f1", "standardized_probe_f1")]
            row.append(theirs)
        rows.append(row)
    header = [
        f"{game}{x}" for game in ("Pong", "Boxing") for x in ("", ", standardised", ", published")
    ]
    return markdown(["`encoder=`", *header], rows)


def pong() -> str:
    (run,) = runs_of("pong")
    summary, categories = run["summary"], list(run["summary"]["probe_variables"])
    scores = [f"{summary[f'probe_f1_{name}']:.2f}" for name in categories]
    header = ["updates", *(name.replace("_", " ") for name in categories), "time (compiling)"]
    return markdown(header, [[f"{summary['updates']:,}", *scores, timing([run])]])


def plot(path: Path, names: list[str], default: str) -> None:
    """Draw each run's training return: a panel for each task, and a colour for each bonus."""
    from matplotlib.figure import Figure

    colours = {bonus: f"C{place}" for place, bonus in enumerate(_BONUSES, 1)}
    colours = colours | {default: "C0", "none": "black"}
    figure, lines = Figure(figsize=(3.6 * len(names), 3.3), layout="constrained"), {}
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for bonus, runs in _by_bonus(name, default).items():
            for curve in (run["training_return"] for run in runs):
                frames = [int(frames) / 1e6 for frames in curve]
                (lines[bonus],) = axes.plot(frames, list(curve.values()), colours[bonus], lw=1.2)
        axes.set(title=TITLES[name], xlabel="million frames")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("return in training")
    figure.legend(
        list(lines.values()), list(lines), loc="outside lower center", ncols=10, frameon=False
    )
    figure.savefig(path, dpi=110)
