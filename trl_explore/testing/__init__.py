"""Checks for your own parts."""

from trl_explore.testing.check import check_bonus

__all__ = ["check_bonus"]
