"""Where an agent has been, and where its bonus was high."""

from pathlib import Path
from typing import Any

import numpy as np

from trl_explore.runs.files import replacing

_MOST_CELLS_A_SIDE = 512


def save_heat_maps(path: Path, coverage: Any, title: str) -> None:
    """Draw a ``Coverage``'s visits and its mean bonus, if its cells have two dimensions."""
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    if (maps := coverage.maps()) is None:
        return
    (cells, visits, bonus), binning = maps, coverage.binning
    first, last = cells.min(1), cells.max(1)
    if binning.reachable and binning.counts.max() <= _MOST_CELLS_A_SIDE:
        first, last = first * 0, binning.counts.astype(int) - 1
    # Far too many cells are merged, with the visits summed.
    step = -((first - last - 1) // _MOST_CELLS_A_SIDE)
    (across, up), shape = (cells - first[:, None]) // step[:, None], (last - first) // step + 1
    counts, sums = np.zeros((2, *shape[::-1]))
    np.add.at(counts, (up, across), visits)
    np.add.at(sums, (up, across), visits * bonus)
    counts[counts == 0] = np.nan
    panels: dict[str, Any] = {"visits": (counts, LogNorm(), "viridis")}
    if np.isfinite(bonus).any():
        panels["mean bonus, weighted to late visits"] = (sums / counts, None, "magma")

    is_squares = binning.is_top_down  # Whose numbers belong at their middles.
    ends = binning.low + binning.width * (np.stack([first, first + shape * step]) - is_squares / 2)
    names = binning.names if len(binning.names) == 2 else [f"{binning.names[0]}.{x}" for x in "01"]
    figure = Figure(figsize=(3.7 * len(panels), 3.4), layout="constrained")
    figure.suptitle(title, parse_math=False, fontsize=10, wrap=True)
    for place, (name, (values, norm, colours)) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), place, facecolor="#dddddd")
        axes.set_title(name, size=10)
        aspect: Any = "equal" if binning.width[0] == binning.width[1] else "auto"
        extent = tuple(ends.T.flatten())
        figure.colorbar(
            axes.imshow(values, colours, norm, aspect=aspect, origin="lower", extent=extent)
        )
        axes.set_xlabel(names[0], parse_math=False)
        axes.set_ylabel(names[1], parse_math=False)
        if is_squares:
            axes.invert_yaxis()
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(integer=True))
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=120)
