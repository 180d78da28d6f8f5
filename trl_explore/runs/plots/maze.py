"""An episode in the labyrinth: the maze, the path, and the bonus along it."""

import itertools
from collections import Counter

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_COLOURS = LinearSegmentedColormap.from_list("bonus", ["#3b7dd8", "#a24fb0", "#f2650f"])
# The ends of a cell's left, lower, right and upper wall, from its centre. Rows count downwards.
_WALLS = np.array([[[-1, -1], [-1, 1]], [[-1, 1], [1, 1]], [[1, -1], [1, 1]], [[-1, -1], [1, -1]]])


def draw_route(openings: list[list[bool]], cells: list[int], bonuses: list[float]) -> Figure:
    """Draw a walk through ``cells``, coloured by each step's bonus, or by time if there is none."""
    values = np.array(bonuses or range(len(cells) - 1), dtype=float)
    colours = _COLOURS(Normalize(min(0, values.min()), values.max())(values))
    figure = Figure(figsize=(9.2 if bonuses else 3.6, 3.6), layout="constrained")
    if bonuses:
        maze, bars = figure.subplots(1, 2, width_ratios=[1, 1.6])
        _draw_bonuses(bars, cells, values, colours)
    else:
        maze = figure.subplots()
    size = round(len(openings) ** 0.5)
    centres = np.array([(cell % size, cell // size) for cell in range(len(openings))], dtype=float)
    walls = (centres[:, None, None] + _WALLS / 2)[~np.array(openings)]
    maze.add_collection(LineCollection(list(walls), colors="#222", lw=3, capstyle="projecting"))
    _draw_path(maze, centres[cells], colours, weight=min(1.0, 4 / size))
    maze.set(xlim=(-0.55, size - 0.45), ylim=(size - 0.45, -0.55), aspect="equal")
    maze.set_title(f"{len(set(cells))} of {size**2} cells in {len(cells) - 1} steps", size=11)
    maze.set_axis_off()
    return figure


def _draw_path(axes: Axes, points: np.ndarray, colours: np.ndarray, weight: float) -> None:
    """Arrows keep to the right, and further so on each repeat. A cross is a step into a wall."""
    walked: Counter[tuple[float, ...]] = Counter()
    for (start, end), colour in zip(itertools.pairwise(points), colours, strict=True):
        ahead, repeats = end - start, walked[(*start, *end)]
        walked[(*start, *end)] += 1
        if repeats > 3:
            continue
        if ahead.any():
            aside = np.array([-ahead[1], ahead[0]]) * (0.1 + 0.09 * repeats)
            style = {"width": 0.04, "head_width": 0.13, "head_length": 0.15, "color": colour}
            axes.arrow(
                *start + aside + 0.14 * ahead,
                *0.72 * ahead,
                length_includes_head=True,
                lw=0,
                **style,
            )
        else:
            axes.plot(
                *start + np.array([0.15 * repeats - 0.3, -0.32]), "x", color=colour, ms=6 * weight
            )
    axes.plot(*points[0], "o", color="#222", ms=9 * weight)
    axes.plot(*points[-1], "*", color="#222", ms=14 * weight)


def _draw_bonuses(axes: Axes, cells: list[int], values: np.ndarray, colours: np.ndarray) -> None:
    steps = np.arange(1, len(cells))
    is_new = np.array([cells.index(cells[step]) == step for step in steps])
    axes.bar(steps, values, color=colours, width=0.8 if len(steps) < 150 else 1.0)
    for chosen, face, label in ((is_new, "#222", "a new cell"), (~is_new, "white", "seen before")):
        if not chosen.any():  # An empty line that is not clipped breaks the figure's layout.
            continue
        size = 5 if len(steps) < 100 else 2
        axes.plot(
            steps[chosen],
            values[chosen],
            "o",
            ms=size,
            mfc=face,
            mec="#222",
            label=label,
            clip_on=False,
        )
    axes.set(xlabel="step", ylabel="raw bonus", xlim=(0.3, len(steps) + 0.7))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
