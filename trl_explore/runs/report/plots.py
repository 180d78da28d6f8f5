"""The report's curves, as SVG."""

import io
import warnings
from typing import Any

from trl_explore.runs.report.groups import Group
from trl_explore.runs.report.statistics import curve

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#8c564b")
_DASHES = ("-", "--", ":", "-.")


def colour(place: int) -> str:
    return _COLOURS[place % len(_COLOURS)]


def plot(groups: list[Group], across: str, figure_name: str) -> bytes | None:
    """Draw each group's IQM with its interval, or return None if no run has this figure."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    # Labels are the user's words: `$` starts no formula, and the browser finds the glyphs.
    as_text: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "report"}
    with rc_context(as_text), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure, lines, labels = Figure(figsize=(5.4, 3.3)), [], []
        axes = figure.subplots()
        for place, group in enumerate(groups):
            x, (middle, low, high) = curve([run.rows for run in group.runs], across, figure_name)
            if len(x):
                dashes = _DASHES[place // len(_COLOURS) % len(_DASHES)]
                marker = "." if len(x) < 10 else None
                lines += axes.plot(x, middle, dashes, color=colour(place), marker=marker)
                axes.fill_between(x, low, high, color=colour(place), alpha=0.2, linewidth=0)
                short = (
                    group.label
                    if len(group.label) <= 60
                    else f"{group.label[:28]}…{group.label[-30:]}"
                )
                labels.append(f"{short} (n={len(group.runs)})")
        if not lines:
            return None
        axes.set(xlabel=across, ylabel=figure_name)
        axes.set_xlim(left=0)
        if across == "frames":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(0, -0.17), frameon=False)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None})
    return svg.getvalue()
