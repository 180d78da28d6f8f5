"""A study's scores as text: for a terminal, a spreadsheet, or LaTeX. Names stay text in each."""

import csv
import io
import re
from typing import Any

from trl_explore.runs.progress import say
from trl_explore.runs.report.study import Study, as_text, scored_share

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


def interval(row: dict[str, Any]) -> str:
    return "" if row["low"] is None else f"{as_text(row['low'])} to {as_text(row['high'])}"


def as_lines(study: Study) -> list[str]:
    def estimate(row: dict[str, Any]) -> str:
        return (as_text(row["iqm"]) or "none") + (f" ({interval(row)})" if interval(row) else "")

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


def as_csv(study: Study) -> bytes:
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


def in_latex(text: str) -> str:
    text = "".join(_LATEX.get(sign, sign) for sign in " ".join(text.split()) if sign.isprintable())
    return re.sub(r"([-,])(?=\1)", r"\1{}", text)  # Or two would join into one dash or quote.


def as_latex(study: Study) -> bytes:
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
    header = ["method", *(in_latex(task.name) for task in study.tasks)]
    header += ["normalised IQM"] if overall else []
    rows = [
        [in_latex(method), *(cell(scores.get((method, task.name))) for task in study.tasks)]
        + ([cell(overall.get(method))] if overall else [])
        for method in study.methods
    ]
    kinds = " or ".join(dict.fromkeys(map(study.score_name, study.tasks)))
    lines = [
        f"% The IQM over runs of the {in_latex(kinds)}, with its 95% bootstrap interval.",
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
