"""The pictures that a run leaves."""

import math
from pathlib import Path

import numpy as np

_NOT_CURVES = ("frames", "updates", "seconds", "emulator_frames", "episodes")


def save_curves(path: Path, rows: list[dict[str, float | None]], title: str) -> None:
    """Plot each figure of ``metrics.csv`` against frames."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    curves: dict[str, list[tuple[float | None, float]]] = {"episode_return": []}
    for row in rows:
        for name, value in row.items():
            if value is not None and name not in _NOT_CURVES:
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
    figure.savefig(path, dpi=110)


def save_gif(path: Path, pictures: list[np.ndarray]) -> None:
    """Save an episode. A short one plays slowly, and each pauses on its last picture."""
    from PIL import Image

    first, *others = map(Image.fromarray, pictures)
    milliseconds = 200 if len(pictures) < 100 else 50
    durations = [milliseconds] * len(others) + [1000]
    first.save(path, save_all=True, append_images=others, duration=durations, loop=0)
