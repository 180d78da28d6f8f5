"""Writing a report in the format that its file's name asks for."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from trl_explore.runs.errors import RunError
from trl_explore.runs.files import replacing, writing
from trl_explore.runs.folder import is_run
from trl_explore.runs.report import page, plots, tables
from trl_explore.runs.report.study import Study, load_runs

_SUFFIXES = (".html", ".htm", ".csv", ".tex", ".pdf", ".svg")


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
    return "\n".join([*tables.as_lines(study), f"The report is {', '.join(map(str, files))}"])


def _content(study: Study, suffix: str, curve: str | None) -> bytes:
    if suffix not in (".pdf", ".svg"):
        return {".csv": tables.as_csv, ".tex": tables.as_latex}.get(suffix, page.as_html)(study)
    if (figure := plots.as_figure(study, suffix[1:], curve)) is None:
        known = ", ".join(dict.fromkeys(key for row in study.metrics for key in list(row)[4:]))
        raise RunError(f"No run has logged {curve or 'a return'}: --curve takes one of {known}.")
    return figure
