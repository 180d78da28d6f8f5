"""Comparing runs: as data, a page, a table or a figure."""

from trl_explore.runs.report.formats import write_report
from trl_explore.runs.report.statistics import estimate
from trl_explore.runs.report.study import Study, load_runs

__all__ = ["Study", "estimate", "load_runs", "write_report"]
