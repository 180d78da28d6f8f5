"""Putting the report's tables, curves and episodes into one file."""

import base64
import mimetypes
from collections.abc import Collection, Iterable
from importlib import resources
from pathlib import Path
from typing import Any

from trl_explore.runs.errors import RunError
from trl_explore.runs.files import replacing, writing
from trl_explore.runs.metrics import COUNTERS
from trl_explore.runs.report.groups import Group, Task, by_task, read_runs
from trl_explore.runs.report.plots import colour, plot
from trl_explore.runs.report.statistics import estimate

_EPISODES_A_GROUP = 3  # An Atari episode takes about a megabyte.


def write_report(paths: Iterable[Path], out: Path, ignore: Collection[str] = ()) -> str:
    """Write a page on the runs in or under ``paths``. Return its main table as text."""
    import jinja2

    if out.suffix not in (".html", ".htm"):
        raise RunError(f"The report is one file, so {out} must end in .html.")
    runs, faults = read_runs(paths)
    tasks = [_task(task) for task in by_task(runs, ignore)]
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["number"] = _number
    page = environment.from_string(template).render(tasks=tasks, faults=faults, count=len(runs))
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as file:
        file.write(page.encode(errors="replace"))
    lines = []
    for task in tasks:
        lines.append(f"{task['title']}, by {task['score']}")
        for group in task["groups"]:
            iqm, runs_used = group["iqm"] or "none", f"{group['finished']} of {len(group['runs'])}"
            interval = f" ({group['interval']})" if group["interval"] else ""
            lines.append(f"  {group['label']}: IQM {iqm}{interval}, {runs_used} runs finished")
    return "\n".join([*lines, f"The report is {out}"])


def _task(task: Task) -> dict[str, Any]:
    rows = [row for group in task.groups for run in group.runs for row in run.rows]
    others = {
        name: None for row in rows for name in row if name not in (*COUNTERS, "episode_return")
    }

    def plots(pairs: list[tuple[str, str]]) -> list[dict[str, str]]:
        drawn = {f"{y} against {x}": plot(task.groups, x, y) for x, y in pairs}
        return [{"name": n, "uri": _uri("a.svg", svg)} for n, svg in drawn.items() if svg]

    # An encoder's runs play at random, so their returns say nothing.
    summaries = [run.summary for group in task.groups for run in group.runs if run.summary]
    is_probed = bool(summaries) and all("probe_f1" in summary for summary in summaries)
    key, name = ("probe_f1", "probe F1") if is_probed else ("eval_return_mean", "return")
    return {
        "title": task.title,
        "score_key": key,
        "score": name,
        "differing_keys": task.differing_keys,
        "groups": [
            _group(group, key) | {"colour": colour(n)} for n, group in enumerate(task.groups)
        ],
        "curves": plots([("frames", "episode_return"), ("seconds", "episode_return")]),
        "other_curves": plots([("frames", name) for name in others]),
    }


def _group(group: Group, score_key: str) -> dict[str, Any]:
    summaries = [run.summary for run in group.runs if run.summary is not None]

    def values(key: str) -> list[float]:
        return [summary[key] for summary in summaries if key in summary]

    def mean(key: str) -> float | None:
        return sum(values(key)) / len(values(key)) if values(key) else None

    returns = values(score_key)
    iqm, low, high = map(_number, estimate(returns) if returns else [None] * 3)
    episodes: list[dict[str, Any]] = []
    for run in group.runs:
        names = ("episode.gif", "episode.png", "embedding.png")
        files = [file for name in names if (file := run.folder / name).is_file()]
        if run.summary is not None and files and len(episodes) < _EPISODES_A_GROUP:
            episodes.append({"run": run, "uris": [_uri(f.name, f.read_bytes()) for f in files]})
    return {
        "label": group.label,
        "settings": group.settings,
        "runs": group.runs,
        "finished": len(summaries),
        "repeats_a_seed": len({str(run.seed) for run in group.runs}) < len(group.runs),
        "iqm": iqm,
        "interval": f"{low} to {high}" if len(returns) > 1 else "",
        "means": [mean(k) for k in (score_key, "eval_length_mean", "frames", "wall_seconds")],
        "episodes": episodes,
    }


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _uri(name: str, data: bytes) -> str:
    return f"data:{mimetypes.guess_type(name)[0]};base64,{base64.b64encode(data).decode()}"
