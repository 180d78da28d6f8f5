"""Putting the report's tables, curves and episodes into one file."""

import base64
import mimetypes
from importlib import resources
from typing import Any

from trl_explore.runs.metrics import COUNTERS
from trl_explore.runs.report import plots, tables
from trl_explore.runs.report.groups import Group, Task
from trl_explore.runs.report.study import Study, as_text

_RUNS_PICTURED = 3  # An Atari episode takes about a megabyte.
_MAIN_CURVES = ("eval_return_mean", "episode_return", "eval_success", "success")
_OF_EXPLORING = ("coverage", "cells_visited", "rooms_visited", "episode_cells", "episode_rooms")
# The summary's entries that a task's table shows, if its runs have them.
_MEANS = {"eval_success": "success", "coverage": "coverage", "rooms_visited": "rooms"}
_MEANS |= {"eval_length_mean": "episode length", "frames": "frames", "wall_seconds": "seconds"}


def as_html(study: Study) -> bytes:
    import jinja2

    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"number": as_text, "interval": tables.interval}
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
