"""The tables of `docs/results.md`."""

from collections.abc import Mapping
from typing import Any

from benchmarks import records
from benchmarks.records import markdown

TITLES = {
    "labyrinth": "4x4 labyrinth",
    "labyrinth_5x5": "5x5 labyrinth",
    "labyrinth_pixels": "4x4 labyrinth, from pixels",
    "freeway": "Freeway",
}
# On Pong and Boxing, from Anand et al. 2019, arXiv:1906.08226.
_PUBLISHED_F1 = {"stdim": ("0.81", "0.58"), "cpc": ("0.71", "0.29")}
_PUBLISHED_F1 |= dict.fromkeys(("wmse", "curl", "idf", "iic"), ("", "")) | {
    "random": ("0.17", "0.19")
}
_POSITIONS = ("player_x", "player_y", "enemy_x", "enemy_y")

Result = dict[str, Any]


def runs_of(name: str) -> list[Result]:
    files = sorted((records.RESULTS / "learning").glob(f"{name}_seed*.json"))
    return [records.load(f"learning/{file.stem}") for file in files]


def runs_with(name: str, method: str, default: str) -> list[Result]:
    """The files of an experiment's default method do not carry its name."""
    return runs_of(name if method == default else f"{name}_{method}")


def scores(runs: list[Result], figure: str, digits: int) -> str:
    return ", ".join(f"{run['summary'][figure]:z.{digits}f}" for run in runs) or "not run"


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
    for name in TITLES:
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


def pixel_encoders() -> str:
    tasks = ("labyrinth_encoder", "labyrinth_distractor")
    rows = [
        [f"`{name}`", *(scores(runs_of(f"{x}_{name}"), "eval_length_mean", 1) for x in tasks)]
        for name in _PUBLISHED_F1
    ]
    return markdown(["`encoder=`", "steps", "steps with the distractor"], rows)


def social() -> str:
    rows, level = [], 0.8
    for bonus in ("count", "influence", "none"):
        runs = runs_with("social", bonus, "count")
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


def positions() -> str:
    rows = []
    for name, encoder, width in (
        ("boxing_wmse", "wmse", 32),
        ("narrow_boxing", "random", 32),
        ("boxing_iic", "iic", 16),
        ("boxing_random", "random", 256),
    ):
        (run,) = runs_of(name)
        found = {k: x for group in run["summary"]["probe_r2"].values() for k, x in group.items()}
        rows.append([f"`{encoder}`", str(width), *(f"{found[x]:.2f}" for x in _POSITIONS)])
    return markdown(["`encoder=`", "features", *(x.replace("_", " ") for x in _POSITIONS)], rows)


def pong() -> str:
    (run,) = runs_of("pong")
    summary, categories = run["summary"], list(run["summary"]["probe_variables"])
    scores = [f"{summary[f'probe_f1_{name}']:.2f}" for name in categories]
    header = ["updates", *(name.replace("_", " ") for name in categories), "time (compiling)"]
    return markdown(header, [[f"{summary['updates']:,}", *scores, timing([run])]])
