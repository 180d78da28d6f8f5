"""The pictures that a run leaves."""

import math
from pathlib import Path

import numpy as np

from trl_explore.runs.episodes import Evaluation
from trl_explore.runs.files import replacing
from trl_explore.runs.metrics import COUNTERS, Row


def save_curves(path: Path, rows: list[Row], title: str) -> None:
    """Plot each figure of ``metrics.csv`` against frames."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    curves: dict[str, list[tuple[float | None, float]]] = {"episode_return": []}
    for row in rows:
        for name, value in row.items():
            if value is not None and name not in COUNTERS:
                curves.setdefault(name, []).append((row["frames"], value))
    across = min(4, len(curves))
    down = math.ceil(len(curves) / across)
    figure = Figure(figsize=(3.4 * across, 2.6 * down + 0.4), layout="constrained")
    figure.suptitle(title)
    for place, (name, points) in enumerate(curves.items(), start=1):
        axes = figure.add_subplot(down, across, place, title=name, xlabel="frames")
        axes.plot(*zip(*points, strict=True), marker="." if len(points) < 20 else None)
        axes.set_xlim(0, rows[-1]["frames"])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(axis="x", nbins=5)
        axes.grid(alpha=0.3)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)


def save_episode(stem: Path, evaluation: Evaluation) -> list[Path]:
    """Write the first episode as ``<stem>.gif``, and in a labyrinth its route as ``<stem>.png``."""
    episode, paths = evaluation.first, []
    if episode.pictures:
        paths.append(stem.with_suffix(".gif"))
        _save_gif(paths[-1], episode.pictures)
    if episode.openings is not None:
        from trl_explore.runs.route import draw_route

        paths.append(stem.with_suffix(".png"))
        with replacing(paths[-1]) as file:
            figure = draw_route(episode.openings, episode.cells, episode.bonuses)
            figure.savefig(file, format="png", dpi=110)
    return paths


def _save_gif(path: Path, pictures: list[np.ndarray]) -> None:
    """Save an episode. A short one plays slowly, and each pauses on its last picture."""
    from PIL import Image

    first, *others = map(Image.fromarray, pictures)
    milliseconds = 200 if len(pictures) < 100 else 50
    durations = [milliseconds] * len(others) + [1000]
    with replacing(path) as file:
        first.save(file, "GIF", save_all=True, append_images=others, duration=durations, loop=0)
