"""The pictures that a run leaves."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from trl_explore.runs.episodes import Evaluation
from trl_explore.runs.files import replacing
from trl_explore.runs.metrics import COUNTERS, Row
from trl_explore.transforms.keys import MASK_KEY


def save_curves(path: Path, rows: list[Row], title: str) -> None:
    """Plot each figure of ``metrics.csv`` against frames, or in a later stage against updates."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    curves: dict[str, list[Row]] = {"episode_return": []}
    for row in rows:
        for name, value in row.items():
            if value is not None and name not in COUNTERS:
                curves.setdefault(name, []).append(row)
    across = min(4, len(curves))
    down = math.ceil(len(curves) / across)
    figure = Figure(figsize=(3.4 * across, 2.6 * down + 0.4), layout="constrained")
    figure.suptitle(title)
    for place, (name, points) in enumerate(curves.items(), start=1):
        is_staged = len(points) > 1 and points[0]["frames"] == points[1]["frames"]
        counter = "updates" if is_staged else "frames"
        axes = figure.add_subplot(down, across, place, title=name, xlabel=counter)
        columns: Any = ([row[key] for row in points] for key in (counter, name))
        axes.plot(*columns, marker="." if len(points) < 20 else None)
        if not is_staged:
            axes.set_xlim(0, rows[-1]["frames"])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(axis="x", nbins=5)
        axes.grid(alpha=0.3)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)


def save_predictions(path: Path, pieces: TensorDictBase, predictions: Tensor) -> None:
    """Plot open-loop predictions over the truth, in time: a row an episode, a column an entry."""
    from matplotlib.figure import Figure

    valid, entries = pieces[MASK_KEY].cpu(), min(6, predictions.shape[-1])
    rows = valid.sum(1).argsort(descending=True, stable=True)[:3].tolist()
    figure = Figure(figsize=(max(6, 2.6 * entries), 1.9 * len(rows) + 0.9), layout="constrained")
    grid = figure.subplots(len(rows), entries, squeeze=False)
    for panels, row in zip(grid, rows, strict=True):
        steps = pieces[row].cpu()[valid[row]]
        times = [0, *steps["next", "elapsed"].flatten().cumsum(0).tolist()]
        for values, style, label in (
            (steps["next", "observation"], "k.-", "true"),
            (predictions[row].cpu()[valid[row]], "C1-", "predicted from the first observation"),
        ):
            for entry, axes in enumerate(panels):
                path_of_entry = [steps["observation"][0, entry], *values[:, entry]]
                axes.plot(times, path_of_entry, style, lw=1.2, ms=3, label=label)
                axes.grid(alpha=0.3)
    for entry in range(entries):
        grid[0, entry].set_title(f"observation {entry}")
        grid[-1, entry].set_xlabel("time")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)


def save_episode(stem: Path, evaluation: Evaluation) -> list[Path]:
    """Write the first episode as ``<stem>.gif``, and in a labyrinth its route as ``<stem>.png``."""
    episode, paths = evaluation.first, []
    if episode.pictures:
        paths.append(stem.with_suffix(".gif"))
        save_gif(paths[-1], episode.pictures)
    if episode.openings is not None:
        from trl_explore.runs.route import draw_route

        paths.append(stem.with_suffix(".png"))
        with replacing(paths[-1]) as file:
            figure = draw_route(episode.openings, episode.cells, episode.bonuses)
            figure.savefig(file, format="png", dpi=110)
    return paths


def save_gif(path: Path, pictures: list[np.ndarray]) -> None:
    """Save an episode. A short one plays slowly, and each pauses on its last picture."""
    from PIL import Image

    # Pillow's own choice, the median cut, takes several times as long.
    first, *others = (
        Image.fromarray(x).quantize(method=Image.Quantize.FASTOCTREE) for x in pictures
    )
    milliseconds = 200 if len(pictures) < 100 else 50
    durations = [milliseconds] * len(others) + [1000]
    with replacing(path) as file:
        first.save(file, "GIF", save_all=True, append_images=others, duration=durations, loop=0)
