"""The interface through which a run calls its measures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensordict import TensorDictBase

from trl_explore.envs.notes import POSITION, Notes
from trl_explore.runs.metrics import Row
from trl_explore.runs.progress import say

SUCCESS_KEYS = ("success", "is_success")


class Report(NamedTuple):
    """What a measure is told when a row of ``metrics.csv`` is due.

    Attributes:
        row: the run's own columns: its counters, and the means of its returns and losses.
        position: the frames and the steps of stages so far. No two reports have the same.
        is_milestone: whether it follows the last frame, or a stage's training of the policy.
        largest_return: the largest size of any episode's return so far.
    """

    row: Row
    position: int = 0
    is_milestone: bool = False
    largest_return: float = 0.0


class Measure:
    """A callback that sees a run's rollouts, and adds to its reports and its summary.

    Override what you need. A measure must not change what is learned, so it may draw from the
    global random generators only if it puts them back.
    """

    @property
    def note_keys(self) -> Sequence[str]:
        """The keys of the env's ``info`` that it needs among its notes."""
        return ()

    @property
    def wants_report(self) -> bool:
        """Whether a report should follow the last rollout, even if none is due."""
        return False

    @property
    def is_solved(self) -> bool:
        """Whether training should end here."""
        return False

    def start(self, folder: Path) -> None:
        """Take the run's folder, once any saved state is loaded."""

    def add(self, rollout: TensorDictBase, notes: Notes, frames: int) -> None:
        """See ``[num_envs, T]`` steps and the env's notes on them. ``frames`` includes them."""

    def drop_unfinished_episodes(self, rows: list[int] | None = None) -> None:
        """Forget the episodes under way in these envs, or in all, since they were cut short."""

    def columns(self, report: Report) -> Row:
        """Return its columns of the new row."""
        return {}

    def summary(self, folder: Path, title: str) -> dict[str, Any]:
        """Return its entries of ``summary.json``, and draw any plot under the run's title."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what :meth:`state_dict` returned."""


class Measures(Measure):
    """Several measures, called in order, and saved under their names.

    It warns of a key of ``info`` that a measure needs, and that no step has given.
    """

    def __init__(self, measures: Mapping[str, Measure]) -> None:
        self._measures = dict(measures)
        self._needed = [key for measure in measures.values() for key in measure.note_keys]
        self._unseen = set(self._needed) - {POSITION}

    @property
    def note_keys(self) -> list[str]:
        """Success is noted without asking."""
        return list(dict.fromkeys([*SUCCESS_KEYS, *self._needed]))

    @property
    def wants_report(self) -> bool:
        return any(measure.wants_report for measure in self._measures.values())

    @property
    def is_solved(self) -> bool:
        return any(measure.is_solved for measure in self._measures.values())

    def start(self, folder: Path) -> None:
        for measure in self._measures.values():
            measure.start(folder)

    def add(self, rollout: TensorDictBase, notes: Notes, frames: int) -> None:
        self._unseen -= notes.keys()
        for measure in self._measures.values():
            measure.add(rollout, notes, frames)

    def drop_unfinished_episodes(self, rows: list[int] | None = None) -> None:
        for measure in self._measures.values():
            measure.drop_unfinished_episodes(rows)

    def columns(self, report: Report) -> Row:
        if report.row["episodes"] and self._unseen:
            unseen, self._unseen = ", ".join(sorted(self._unseen)), set()
            say(f"Warning: no step's info has had {unseen}. Check env.info_keys and coverage.keys.")
        parts = [measure.columns(report) for measure in self._measures.values()]
        return {name: value for part in parts for name, value in part.items()}

    def summary(self, folder: Path, title: str) -> dict[str, Any]:
        parts = [measure.summary(folder, title) for measure in self._measures.values()]
        return {name: value for part in parts for name, value in part.items()}

    def state_dict(self) -> dict[str, Any]:
        parts = {name: measure.state_dict() for name, measure in self._measures.items()}
        return {"parts": parts, "unseen": sorted(self._unseen)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A measure that was not saved is left out, since it has missed the frames so far."""
        self._measures = {name: x for name, x in self._measures.items() if name in state["parts"]}
        for name, measure in self._measures.items():
            measure.load_state_dict(state["parts"][name])
        self._unseen &= set(state["unseen"])
