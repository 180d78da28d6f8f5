"""Writing a study for a terminal, a browser, a spreadsheet or LaTeX. Names stay text in each."""

import base64
import csv
import io
import mimetypes
import re
from collections.abc import Collection, Iterable
from importlib import resources
from pathlib import Path
from typing import Any

from trl_explore.runs.errors import RunError
from trl_explore.runs.files import replacing, writing
from trl_explore.runs.folder import is_run
from trl_explore.runs.metrics import COUNTERS
from trl_explore.runs.progress import say
from trl_explore.runs.report import plots
from trl_explore.runs.report.groups import Group, Task
from trl_explore.runs.report.study import Study, as_text, load_runs, scored_share

_SUFFIXES = (".html", ".htm", ".csv", ".tex", ".pdf", ".svg")

_LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
}
_LATEX |= {'"': r"\texttt{\char34}", "'": r"\textquotesingle{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_FIRST_COLUMNS = ["table", "task", "method", "over", "folder", "seed", "runs", "unscored"]
_FIRST_COLUMNS += ["score", "iqm", "probability", "low", "high", "mean", "note"]

_RUNS_PICTURED = 3  # An Atari episode takes about a megabyte.
_MAIN_CURVES = ("eval_return_mean", "episode_return", "eval_success", "success")
_OF_EXPLORING = ("coverage", "cells_visited", "rooms_visited", "episode_cells", "episode_rooms")
# The summary's entries that a task's table shows, if its runs have them.
_MEANS = {"eval_success": "success", "coverage": "coverage", "rooms_visited": "rooms"}
_MEANS |= {"eval_length_mean": "episode length", "frames": "frames", "wall_seconds": "seconds"}


def write_report(
    paths: Iterable[Path],
    out: Path | list[Path],
    ignore: Collection[str] = (),
    *,
    curve: str | None = None,
    **options: Any,
) -> str:
    """Write a report on the runs in or under ``paths``. Return its main table as text.

    Args:
        paths: runs, sweeps, or any folders above them.
        out: one file or several. ``.html`` is a page with everything, ``.csv`` and ``.tex`` are
            tables of scores, and ``.pdf`` and ``.svg`` are a figure.
        ignore: config keys that do not split groups.
        curve: the column of ``metrics.csv`` that a figure plots.
        **options: those of :func:`load_runs`.
    """
    files = out if isinstance(out, list) else [out]
    for file in files:
        if file.suffix.lower() not in _SUFFIXES:
            raise RunError(f"{file} must end in .html, .csv, .tex, .pdf or .svg.")
        if file.name == "metrics.csv" and is_run(file.parent):
            raise RunError(f"{file} is a run's own file: choose another name.")
    study = load_runs(paths, ignore=ignore, **options)
    for file, content in [(x, _content(study, x.suffix.lower(), curve)) for x in files]:
        with writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as opened:
            opened.write(content)
    return "\n".join([*_as_lines(study), f"The report is {', '.join(map(str, files))}"])


def _content(study: Study, suffix: str, curve: str | None) -> bytes:
    if suffix not in (".pdf", ".svg"):
        return {".csv": _as_csv, ".tex": _as_latex}.get(suffix, _as_html)(study)
    if (figure := plots.as_figure(study, suffix[1:], curve)) is None:
        known = ", ".join(dict.fromkeys(key for row in study.metrics for key in list(row)[4:]))
        raise RunError(f"No run has logged {curve or 'a return'}: --curve takes one of {known}.")
    return figure


def _interval(row: dict[str, Any]) -> str:
    return "" if row["low"] is None else f"{as_text(row['low'])} to {as_text(row['high'])}"


def _as_lines(study: Study) -> list[str]:
    def estimate(row: dict[str, Any]) -> str:
        return (as_text(row["iqm"]) or "none") + (f" ({_interval(row)})" if _interval(row) else "")

    lines, rows = [], iter(study.groups)
    for task in study.tasks:
        lines.append(f"{task.title}, by {study.score_name(task)}")
        for group, row in zip(task.groups, rows, strict=False):
            finished = sum(run.summary is not None for run in group.runs)
            unscored = f", {finished - row['runs']} without a score" * (finished > row["runs"])
            counts = f"{finished} of {len(group.runs)} runs finished{unscored}"
            lines.append(f"  {group.label}: IQM {estimate(row)}, {counts}")
    if study.across_tasks:
        lines.append(f"Across {len(study.tasks)} tasks, by normalised score")
        for row in study.across_tasks:
            lines.append(
                f"  {row['method']}: IQM {estimate(row)}, {scored_share(row)}".rstrip(", ")
            )
        lines += [f"  {method}: it lacks a score on some task" for method in study.incomplete]
    return lines


def _as_csv(study: Study) -> bytes:
    """The column ``table`` says what each row is. The mark at the start tells Excel it is UTF-8."""
    tables = {"groups": study.groups, "across_tasks": study.across_tasks}
    tables |= {"improvements": study.improvements, "runs": study.runs}
    tables["left_out"] = [{"note": fault} for fault in study.left_out]
    rows = [{"table": name, **row} for name, table in tables.items() for row in table]
    columns = list(dict.fromkeys([*_FIRST_COLUMNS, *(key for row in rows for key in row)]))
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(map(_no_formula, columns))
    writer.writerows([_no_formula(row.get(key)) for key in columns] for row in rows)
    return file.getvalue().encode("utf-8-sig", errors="replace")


def _no_formula(cell: Any) -> Any:
    """A spreadsheet shows what follows a leading apostrophe as text."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell


def _in_latex(text: str) -> str:
    text = "".join(_LATEX.get(sign, sign) for sign in " ".join(text.split()) if sign.isprintable())
    return re.sub(r"([-,])(?=\1)", r"\1{}", text)  # Or two would join into one dash or quote.


def _as_latex(study: Study) -> bytes:
    """A ``tabular`` with a row for each method, and a column for each task."""

    def number(value: float) -> str:
        text = re.sub(r"e([-+])0*(\d+)", r"\\times10^{\1\2}", as_text(value))
        return f"${text.replace(',', '{,}')}$"

    def cell(row: dict[str, Any] | None) -> str:
        if row is None:
            return "--"
        ends = "" if row["low"] is None else f"{number(row['low'])}, {number(row['high'])}"
        notes = "".join(rf" {{\scriptsize({x})}}" for x in (ends, scored_share(row)) if x)
        return ("--" if row["iqm"] is None else number(row["iqm"])) + notes

    scores = {(row["method"], row["task"]): row for row in study.groups}
    overall = {row["method"]: row for row in study.across_tasks}
    header = ["method", *(_in_latex(task.name) for task in study.tasks)]
    header += ["normalised IQM"] if overall else []
    rows = [
        [_in_latex(method), *(cell(scores.get((method, task.name))) for task in study.tasks)]
        + ([cell(overall.get(method))] if overall else [])
        for method in study.methods
    ]
    kinds = " or ".join(dict.fromkeys(map(study.score_name, study.tasks)))
    lines = [
        f"% The IQM over runs of the {_in_latex(kinds)}, with its 95% bootstrap interval.",
        r"% It needs \usepackage{booktabs}.",
        *(f"% Left out: {' '.join(fault.split())}" for fault in study.left_out),
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\toprule",
        " & ".join(header) + r" \\",
        r"\midrule",
        *(" & ".join(row) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    if any(ord(sign) > 0x17F for line in lines if line[0] != "%" for sign in line):
        say("Some names are not in Latin letters, so compile the table with XeLaTeX or LuaLaTeX.")
    return "\n".join([*lines, ""]).encode(errors="replace")


def _as_html(study: Study) -> bytes:
    import jinja2

    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"number": as_text, "interval": _interval}
    rows = iter(study.groups)
    page = environment.from_string(template).render(
        study=study,
        tasks=[_task(study, task, [next(rows) for _ in task.groups]) for task in study.tasks],
        pairs={(row["method"], row["over"]): row for row in study.improvements},
        across=_drawn(plots.across_tasks(study)),
        colours={method: plots.colour(place) for place, method in enumerate(study.methods)},
    )
    return page.encode(errors="replace")


def _drawn(panels: dict[str, Any]) -> list[dict[str, str]]:
    return [{"name": x, "uri": _uri("a.svg", plots.as_svg(y))} for x, y in panels.items() if y]


def _task(study: Study, task: Task, rows: list[dict[str, Any]]) -> dict[str, Any]:
    runs = [run for group in task.groups for run in group.runs]
    logged = dict.fromkeys(name for run in runs for row in run.rows for name in row)
    summarised = dict.fromkeys(key for run in runs for key in run.summary or ())
    means = {x: x.removeprefix("eval_info_") for x in summarised if x.startswith("eval_info_")}
    means |= {key: name for key, name in _MEANS.items() if key in summarised}
    exploring = [x for x in _OF_EXPLORING if x in logged]
    exploring = [x for x in exploring if x != "cells_visited" or "coverage" not in logged]

    def against(across: str, names: Any) -> list[dict[str, str]]:
        return _drawn(
            {f"{x} against {across}": plots.curves(study, task, across, x) for x in names}
        )

    return {
        "title": task.title,
        "score": study.score_name(task),
        "differing_keys": task.differing_keys,
        "means": means.values(),
        "groups": [
            _group(group, means) | row | {"scores": [study.score_of(task, x) for x in group.runs]}
            for group, row in zip(task.groups, rows, strict=True)
        ],
        "curves": against("frames", _MAIN_CURVES) + against("seconds", ["episode_return"]),
        "exploring": against("frames", exploring),
        "binnings": dict.fromkeys(x for run in runs if (x := (run.summary or {}).get("binning"))),
        "other_curves": against(
            "frames", [x for x in logged if x not in (*COUNTERS, *_MAIN_CURVES, *exploring)]
        ),
    }


def _group(group: Group, means: dict[str, str]) -> dict[str, Any]:
    summaries = [run.summary for run in group.runs if run.summary is not None]

    def mean(key: str) -> float | None:
        values = [x[key] for x in summaries if isinstance(x.get(key), int | float)]
        return sum(values) / len(values) if values else None

    def pictures(*names: str) -> list[dict[str, Any]]:
        found = [
            (run, files)
            for run in group.runs
            if run.summary
            and (files := [x for name in names if (x := run.folder / name).is_file()])
        ]
        return [
            {"run": run, "uris": [_uri(file.name, file.read_bytes()) for file in files]}
            for run, files in found[:_RUNS_PICTURED]
        ]

    return {
        "label": group.label,
        "settings": group.settings,
        "saved": group.runs,
        "finished": len(summaries),
        # With --ignore, runs of other settings share a group, and may share a seed.
        "repeats_a_seed": len({str(run.seed) for run in group.runs}) < len(group.runs),
        "means": [mean(key) for key in means],
        "episodes": pictures("episode.gif", "episode.png", "embedding.png"),
        "maps": pictures("coverage.png"),
    }


def _uri(name: str, data: bytes) -> str:
    return f"data:{mimetypes.guess_type(name)[0]};base64,{base64.b64encode(data).decode()}"
