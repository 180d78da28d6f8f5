"""Checks for your own parts."""

from trl_explore.testing.contract import check_bonus

__all__ = ["check_bonus"]
