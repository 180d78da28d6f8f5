"""A run's learning curves."""

import math
from pathlib import Path
from typing import Any

from trl_explore.runs.files import replacing
from trl_explore.runs.metrics import COUNTERS, Row


def save_curves(path: Path, rows: list[Row], title: str) -> None:
    """Plot each column of ``metrics.csv`` against frames, or in a later stage against updates."""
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
    figure.suptitle(title, parse_math=False, wrap=True)
    for place, (name, points) in enumerate(curves.items(), start=1):
        is_staged = len(points) > 1 and points[0]["frames"] == points[1]["frames"]
        counter = "updates" if is_staged else "frames"
        axes = figure.add_subplot(down, across, place, xlabel=counter)
        axes.set_title(name, parse_math=False)
        columns: Any = ([row[key] for row in points] for key in (counter, name))
        axes.plot(*columns, marker="." if len(points) < 20 else None)
        if not is_staged:
            axes.set_xlim(0, rows[-1]["frames"])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(axis="x", nbins=5)
        axes.grid(alpha=0.3)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)
