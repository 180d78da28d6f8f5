"""A folder of runs as tables, from which each kind of report is written."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trl_explore.runs.errors import RunError
from trl_explore.runs.progress import say
from trl_explore.runs.report.groups import (
    Group,
    SavedRun,
    Task,
    by_task,
    method_labels,
    read_runs,
    without_repeats,
)
from trl_explore.runs.report.statistics import (
    aggregate_iqm,
    estimate,
    performance_profile,
    probability_of_improvement,
)

Table = list[dict[str, Any]]

THRESHOLDS = np.linspace(0, 1, 101)
_SCORE_NAMES = {"eval_return_mean": "return", "probe_f1": "probe F1", "eval_success": "success"}
_SCORE_NAMES["best_return_mean"] = "return of the best weights"


def load_runs(
    folder: str | Path | Iterable[str | Path],
    *,
    score: str | None = None,
    ignore: Collection[str] = (),
    task_keys: Collection[str] = (),
    ranges: Mapping[str, tuple[float, float]] | None = None,
) -> "Study":
    """Read the runs in or under a folder, or several, as ``trl-explore report`` does.

    Args:
        folder: a run, a sweep, or any folder above them.
        score: the entry of ``summary.json`` to compare. By default, the final weights' return.
        ignore: config keys that do not split groups.
        task_keys: config keys that tell tasks apart, besides the env's name, id and size.
        ranges: the scores that count as 0 and 1, by a task's name. By default they are the lowest
            and the highest of that task's runs.
    """
    paths = [folder] if isinstance(folder, str | Path) else list(folder)
    runs, faults = read_runs(map(Path, paths))
    runs, repeats = without_repeats(runs)
    return Study(by_task(runs, ignore, task_keys), faults + repeats, score, ranges or {})


class Study:
    """Runs, grouped by task and method. Each table is a list of dictionaries, as pandas takes.

    Attributes:
        left_out: each run that is damaged, unfinished, a repeat of a seed or without a finite
            score, by its folder and with the cause.
        ranges: the scores that count as 0 and 1 in each task, by its name.
    """

    def __init__(
        self,
        tasks: list[Task],
        faults: list[str],
        score: str | None,
        ranges: Mapping[str, tuple[float, float]],
    ) -> None:
        self.tasks, self.left_out, self._score = tasks, list(faults), score
        summaries = [run.summary for _, _, run in self._each_run() if run.summary]
        if score is not None and summaries and not any(score in x for x in summaries):
            known = sorted({key for summary in summaries for key in _numbers_in(summary)})
            raise RunError(f"No run's summary has {score}: choose from {', '.join(known)}.")
        for task, _, run in self._each_run():
            if self.score_of(task, run) is None:
                self.left_out.append(f"{run.folder}: {_why_unscored(run, self.score_key(task))}.")
                say(f"Left out: {self.left_out[-1]}")
        names = [task.name for task in tasks]
        for name, (low, high) in ranges.items():
            if name not in names:
                raise RunError(f"There is no task {name!r}: the runs have {', '.join(names)}.")
            if not (math.isfinite(low) and math.isfinite(high) and low != high):
                raise RunError(f"The range of {name} needs two different numbers: {low}, {high}.")
        self.ranges = {
            task.name: (min(scores), max(scores))
            for task in tasks
            if (scores := [x for group in task.groups for x in self.scores(task, group)])
        } | dict(ranges)

    def _each_run(self) -> Iterable[tuple[Task, Group, SavedRun]]:
        return ((task, x, run) for task in self.tasks for x in task.groups for run in x.runs)

    def score_key(self, task: Task) -> str:
        """An encoder's runs play at random, so their returns say nothing."""
        summaries = [run.summary for group in task.groups for run in group.runs if run.summary]
        is_probed = bool(summaries) and all("probe_f1" in summary for summary in summaries)
        return self._score or ("probe_f1" if is_probed else "eval_return_mean")

    def score_name(self, task: Task) -> str:
        return _SCORE_NAMES.get(key := self.score_key(task), key)

    def score_of(self, task: Task, run: SavedRun) -> float | None:
        value: Any = (run.summary or {}).get(self.score_key(task))
        return float(value) if _is_a_number(value) else None

    def scores(self, task: Task, group: Group) -> list[float]:
        return [x for run in group.runs if (x := self.score_of(task, run)) is not None]

    @cached_property
    def methods(self) -> dict[str, dict[str, Group]]:
        """Each method's group in each task that it was run on, by the task's name."""
        methods: dict[str, dict[str, Group]] = {}
        for task, labels in zip(self.tasks, method_labels(self.tasks), strict=True):
            for label, group in zip(labels, task.groups, strict=True):
                methods.setdefault(label, {})[task.name] = group
        return methods

    def method_of(self, group: Group) -> str:
        return next(x for x, own in self.methods.items() if any(y is group for y in own.values()))

    @cached_property
    def runs(self) -> Table:
        """A row for each run: its task, method, folder, seed, score and summary's numbers."""
        return [
            {"task": task.name, "method": self.method_of(group), "folder": str(run.folder)}
            | {"seed": run.seed, "finished": run.summary is not None}
            | {"score": self.score_of(task, run)}
            | _numbers_in(run.summary or {})
            for task, group, run in self._each_run()
        ]

    @cached_property
    def metrics(self) -> Table:
        """The rows of every run's ``metrics.csv``, with its task, method, folder and seed."""
        return [
            {key: own[key] for key in ("task", "method", "folder", "seed")} | row
            for own, (_, _, run) in zip(self.runs, self._each_run(), strict=True)
            for row in run.rows
        ]

    @cached_property
    def groups(self) -> Table:
        """A row for each method on each task: its scored and unscored runs, IQM and mean."""
        rows = []
        for task in self.tasks:
            for group in task.groups:
                scores = self.scores(task, group)
                row = {"task": task.name, "method": self.method_of(group), "runs": len(scores)}
                row["unscored"] = len(group.runs) - len(scores)
                row |= _estimated("iqm", estimate(scores) if scores else None, len(scores) > 1)
                rows.append(row | {"mean": sum(scores) / len(scores) if scores else None})
        return rows

    @cached_property
    def normalized(self) -> dict[str, list[list[float]]]:
        """Each task's normalised scores, for the methods that have some on every task.

        It is empty if there is one task, or if the tasks' scores are of different kinds. A task on
        which all runs tie gives each 0.5.
        """
        if len(self.tasks) < 2 or len({self.score_key(task) for task in self.tasks}) > 1:
            return {}

        def on(task: Task, group: Group | None) -> list[float]:
            low, high = self.ranges.get(task.name, (0, 0))
            scores = [] if group is None else self.scores(task, group)
            return [(x - low) / (high - low) if high != low else 0.5 for x in scores]

        every = {x: [on(y, own.get(y.name)) for y in self.tasks] for x, own in self.methods.items()}
        return {method: scores for method, scores in every.items() if all(scores)}

    @property
    def incomplete(self) -> list[str]:
        """The methods that are not compared across tasks, since they lack a score on some."""
        return [x for x in self.methods if self.normalized and x not in self.normalized]

    @cached_property
    def across_tasks(self) -> Table:
        """A row for each method: the IQM of its normalised scores, with its interval."""
        return [
            {"method": method, "runs": sum(map(len, scores))}
            | {"unscored": sum(x["unscored"] for x in self.groups if x["method"] == method)}
            | _estimated("iqm", aggregate_iqm(scores), _has_repeats(scores))
            for method, scores in self.normalized.items()
        ]

    @cached_property
    def improvements(self) -> Table:
        """A row for each pair of methods: the chance that the first beats the other."""
        return [
            {"method": first, "over": second}
            | _estimated("probability", probability_of_improvement(x, y), _has_repeats(x + y))
            for (first, x), (second, y) in itertools.permutations(self.normalized.items(), 2)
        ]

    @cached_property
    def profiles(self) -> Table:
        """For each method and threshold, the share of its runs whose normalised score is above."""
        return [
            {"method": method, "threshold": float(threshold)}
            | _estimated("share", column, _has_repeats(scores))
            for method, scores in self.normalized.items()
            for threshold, column in zip(
                THRESHOLDS, performance_profile(scores, THRESHOLDS).T, strict=True
            )
        ]


def _why_unscored(run: SavedRun, key: str) -> str:
    if run.summary is None:
        frames = run.rows[-1].get("frames") if run.rows else 0
        return f"it is unfinished, and was last at frame {frames or 0:,.0f}"
    return f"its {key} {'is not a finite number' if key in run.summary else 'was not measured'}"


def scored_share(row: Mapping[str, Any]) -> str:
    """Return what to show beside a score that some of its runs have no part in."""
    return f"{row['runs']} of {row['runs'] + row['unscored']} runs" if row["unscored"] else ""


def _is_a_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _numbers_in(summary: Mapping[str, Any]) -> dict[str, float]:
    return {key: x for key, x in summary.items() if _is_a_number(x) and key != "format_version"}


def _has_repeats(scores: list[list[float]]) -> bool:
    """With one run on each task, every resample is the same."""
    return any(len(task) > 1 for task in scores)


def _estimated(name: str, values: Any, has_interval: bool) -> dict[str, Any]:
    middle, low, high = (None,) * 3 if values is None else map(float, values)
    return {name: middle} | (
        {"low": low, "high": high} if has_interval else dict.fromkeys(("low", "high"))
    )


def as_text(value: float | None) -> str:
    """Return a number as the reports show it."""
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.4g}"
