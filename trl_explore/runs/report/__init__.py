"""Comparing runs: as data, a page, a table or a figure."""

from trl_explore.runs.report.across_tasks import (
    aggregate_iqm,
    performance_profile,
    probability_of_improvement,
)
from trl_explore.runs.report.formats import write_report
from trl_explore.runs.report.statistics import estimate
from trl_explore.runs.report.study import Study, load_runs

__all__ = [
    "Study",
    "aggregate_iqm",
    "estimate",
    "load_runs",
    "performance_profile",
    "probability_of_improvement",
    "write_report",
]
