"""Comparing runs in one HTML page."""

from trl_explore.runs.report.page import write_report
from trl_explore.runs.report.statistics import estimate

__all__ = ["estimate", "write_report"]
