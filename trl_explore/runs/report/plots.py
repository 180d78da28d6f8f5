"""The report's plots: each alone for the page, or all as one figure for a paper."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from trl_explore.runs.report.groups import Task
from trl_explore.runs.report.study import Study, scored_share

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#8c564b")
_DASHES = ("-", "--", ":", "-.")
# Labels are the user's words, so `$` starts no formula. Text stays text, and can be searched.
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "report"}
_STYLE |= {"pdf.fonttype": 42, "axes.spines.top": False, "axes.spines.right": False}
_STYLE |= {"axes.grid": True, "grid.alpha": 0.3, "axes.titlesize": "medium"}

# It draws on axes, and returns each method's line by its label.
Panel = Callable[[Any], dict[str, Any]]


def colour(place: int) -> str:
    return _COLOURS[place % len(_COLOURS)]


def _band(axes: Any, place: int, x: Any, middle: Any, low: Any, high: Any) -> Any:
    dashes, marker = _DASHES[place // len(_COLOURS) % len(_DASHES)], "." if len(x) < 10 else None
    axes.fill_between(x, low, high, color=colour(place), alpha=0.2, linewidth=0)
    return axes.plot(x, middle, dashes, color=colour(place), marker=marker)[0]


def _short(label: str, most: int = 60) -> str:
    return label if len(label) <= most else f"{label[: most // 2 - 2]}…{label[-most // 2 :]}"


def _missing(study: Study, label: str) -> str:
    """Say how many runs a curve's group has, if some have no score."""
    groups = (group for task in study.tasks for group in task.groups)
    rows = [
        row
        for group, row in zip(groups, study.groups, strict=True)
        if label == (row["method"] if len(study.tasks) > 1 else group.label)
    ]
    share = scored_share({key: sum(row[key] for row in rows) for key in ("runs", "unscored")})
    return f" ({share})" if share else ""


def curves(study: Study, task: Task, across: str, name: str) -> Panel | None:
    """Each group's IQM with its interval, or None if no run has this column."""
    places, methods = list(study.methods), [study.method_of(group) for group in task.groups]
    found = {}
    for method, group in zip(methods, task.groups, strict=True):
        x, y = group.curve(across, name)
        if len(x):
            found[method if len(study.tasks) > 1 else group.label] = places.index(method), x, y

    def draw(axes: Any) -> dict[str, Any]:
        from matplotlib.ticker import EngFormatter

        lines = {label: _band(axes, place, x, *y) for label, (place, x, y) in found.items()}
        axes.set(xlabel=across, ylabel=name)
        axes.set_xlim(left=0)
        if across == "frames":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        return lines

    return draw if found else None


def across_tasks(study: Study) -> dict[str, Panel]:
    """The normalised IQMs, the performance profiles and the probabilities of improvement."""
    places = {method: place for place, method in enumerate(study.methods)}

    def intervals(axes: Any, rows: list, key: str, labels: list[str], xlabel: str) -> dict:
        for height, row in enumerate(rows):
            own = colour(places[row["method"]])
            if row["low"] is not None:
                axes.hlines(height, row["low"], row["high"], color=own, lw=7, alpha=0.4)
            axes.plot(row[key], height, "|", color=own, markersize=14, markeredgewidth=2.5)
        axes.set_yticks(range(len(rows)), labels, fontsize="small")
        axes.set(xlabel=xlabel, ylim=(len(rows) - 0.5, -0.5))
        return {}

    def iqms(axes: Any) -> dict[str, Any]:
        labels = [_short(row["method"], 32) for row in study.across_tasks]
        return intervals(axes, study.across_tasks, "iqm", labels, "normalised IQM")

    def profiles(axes: Any) -> dict[str, Any]:
        lines = {}
        for method in study.normalized:
            rows = [row for row in study.profiles if row["method"] == method]
            columns = [
                [row["share"] if row[key] is None else row[key] for row in rows]
                for key in ("threshold", "share", "low", "high")
            ]
            lines[method] = _band(axes, places[method], *columns)
        axes.set(xlabel="normalised score", ylabel="share of runs above it", ylim=(-0.02, 1.02))
        return lines

    def improvements(axes: Any) -> dict[str, Any]:
        # Against the lowest method alone, since all pairs would not fit. The tables have them.
        last = min(study.across_tasks, key=lambda row: row["iqm"])["method"]
        rows = [row for row in study.improvements if row["over"] == last]
        axes.axvline(0.5, color="#888888", linewidth=1)
        axes.set_xlim(-0.02, 1.02)
        labels = [_short(row["method"], 32) for row in rows]
        return intervals(
            axes, rows, "probability", labels, f"chance of beating\n{_short(last, 32)}"
        )

    panels = {"Normalised IQM": iqms, "Performance profile": profiles} if study.normalized else {}
    return panels | ({"Probability of improvement": improvements} if study.improvements else {})


@contextmanager
def _styled(*, has_fonts: bool) -> Iterator[None]:
    from matplotlib import rc_context

    with rc_context(_STYLE), warnings.catch_warnings():
        if has_fonts:  # A browser finds the glyphs that Matplotlib's font lacks.
            warnings.filterwarnings("ignore", "Glyph")
        yield


def _saved(figure: Any, kind: str) -> bytes:
    file, undated = io.BytesIO(), {"Date" if kind == "svg" else "CreationDate": None}
    figure.savefig(file, format=kind, bbox_inches="tight", metadata=undated)
    return file.getvalue()


def as_svg(panel: Panel) -> bytes:
    from matplotlib.figure import Figure

    with _styled(has_fonts=True):
        axes = (figure := Figure(figsize=(5.4, 3.3))).subplots()
        if lines := panel(axes):
            place: Any = {"loc": "upper left", "bbox_to_anchor": (0, -0.17)}
            axes.legend(lines.values(), [*map(_short, lines)], frameon=False, **place)
        return _saved(figure, "svg")


def as_figure(study: Study, kind: str, column: str | None) -> bytes | None:
    """Return each task's curve of a column, and the plots across tasks, as "pdf" or "svg".

    By default the column is the return in evaluation if every group has it, and else in training.
    """
    from matplotlib.figure import Figure

    groups = [group for task in study.tasks for group in task.groups]
    is_evaluated = all(len(group.curve("frames", "eval_return_mean")[0]) > 1 for group in groups)
    column = column or ("eval_return_mean" if is_evaluated else "episode_return")
    of_tasks = {x.name: own for x in study.tasks if (own := curves(study, x, "frames", column))}
    if not of_tasks:
        return None
    count = min(len(of_tasks), 4)
    rows = [list(of_tasks.items())[x : x + count] for x in range(0, len(of_tasks), count)]
    rows += [list(others.items())] if (others := across_tasks(study)) else []
    with _styled(has_fonts=kind == "svg"):
        size = (3.7 * max(map(len, rows)), 2.9 * len(rows))
        figure, lines = Figure(figsize=size, layout="constrained"), dict[str, Any]()
        for part, row in zip(figure.subfigures(len(rows), squeeze=False).flat, rows, strict=True):
            width = len(row) if row is rows[-1] and others else count
            for place, (title, panel) in enumerate(row, start=1):
                lines |= panel(part.add_subplot(1, width, place, title=_short(title, 44)))
        labels = [_short(label) + _missing(study, label) for label in lines]
        columns = max(1, min(len(lines), math.floor(11 * size[0] / (8 + max(map(len, labels))))))
        figure.legend(
            lines.values(), labels, loc="outside lower center", ncols=columns, frameon=False
        )
        if study.left_out:
            wrapper = textwrap.TextWrapper(150, break_long_words=False, break_on_hyphens=False)
            note = "\n".join(wrapper.fill(f"Left out: {fault}") for fault in study.left_out)
            figure.text(0, -0.01, note, va="top", fontsize="x-small")
        return _saved(figure, kind)
