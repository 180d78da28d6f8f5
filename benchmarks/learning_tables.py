"""The tables of `docs/results.md`."""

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


def r2d2() -> str:
    rows = []
    for name in TITLES:
        runs = runs_of(name)
        figure = "eval_return_mean" if name == "freeway" else "eval_length_mean"
        rows.append(
            [
                TITLES[name],
                f"{runs[0]['summary']['frames'] / 1e6:.2f}M",
                *(scores(group, figure, 1) for group in (runs, runs_of(f"{name}_none"))),
            ]
        )
    return markdown(["task", "frames", "with the bonus", "`bonus=none`"], rows)


def pixel_encoders() -> str:
    tasks = ("labyrinth_encoder", "labyrinth_distractor")
    rows = [
        [f"`{name}`", *(scores(runs_of(f"{x}_{name}"), "eval_length_mean", 1) for x in tasks)]
        for name in _PUBLISHED_F1
    ]
    return markdown(["`encoder=`", "steps", "steps with the distractor"], rows)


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
