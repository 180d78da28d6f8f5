"""A run's measures of its own rollouts: the env's info, coverage, and the bonuses' health."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from trl_explore.envs import UserEnv
from trl_explore.envs.notes import start_notebook
from trl_explore.runs.actors.pool import ActorPool
from trl_explore.runs.episodes import reward_and_end
from trl_explore.runs.measures.binning import Binning
from trl_explore.runs.measures.bonus_watch import BonusWatch
from trl_explore.runs.measures.coverage import Coverage
from trl_explore.runs.measures.info import InfoTally
from trl_explore.runs.metrics import Metrics, Row
from trl_explore.runs.plots.heat_maps import save_heat_maps
from trl_explore.runs.progress import say

_MOST_ROLLOUTS_WAITING = 256


class Observer:
    """Have a collector's envs take notes, and turn those into columns of ``metrics.csv``."""

    def __init__(
        self, config: Mapping[str, Any], collector: Any, networks: nn.Module, metrics: Metrics
    ) -> None:
        is_pool = isinstance(collector, ActorPool)
        env = collector.example_env if is_pool else getattr(collector, "env", None)
        self._metrics, self._watch = metrics, BonusWatch(networks, config)
        self._info = InfoTally(config.get("env", {}).get("info_keys"))
        binning = _binning(config.get("coverage", {}), env)
        self._coverage = None if binning is None else Coverage(binning)
        keys = list(
            dict.fromkeys([*self._info.statistics, *(binning.note_keys if binning else ())])
        )
        if is_pool:
            collector.note_keys = keys
        self._notebook = collector if is_pool else start_notebook(env, keys)
        self._unseen = {*self._info.missing, *(binning.note_keys if binning else ())} - {""}
        self._rollout: TensorDictBase | None = None
        self._silent_ends: list[torch.Tensor] = []

    def add(self, rollout: TensorDictBase, frames: int) -> None:
        self._rollout, notes = rollout, self._notebook.take()
        self._unseen -= notes.keys()
        if self._coverage is not None:
            self._coverage.add(rollout, notes, frames)
        if notes.keys() & self._info.statistics.keys():
            self._tally_silent_steps()
            self._metrics.add_values(self._info.add(notes, reward_and_end(rollout)[1]))
        else:  # Most envs say nothing, and should not wait for a GPU at every rollout.
            self._silent_ends.append(reward_and_end(rollout)[1])
            if len(self._silent_ends) > _MOST_ROLLOUTS_WAITING:
                self._tally_silent_steps()

    def _tally_silent_steps(self) -> None:
        if self._silent_ends:
            ends, self._silent_ends = torch.cat(self._silent_ends, 1), []
            self._metrics.add_values(self._info.add({}, ends))

    def end_row(self, counters: Row, more: Row) -> Row:
        """Add a row to the metrics, and warn of whatever it shows."""
        self._tally_silent_steps()
        self._info.begin_row()
        covered = {} if self._coverage is None else self._coverage.end_row()
        row = self._metrics.end_row(counters, covered | more)
        if self._rollout is not None:
            self._watch.look(self._rollout, row, self._metrics.largest_return)
            self._rollout = None
        if row["episodes"] and self._unseen:
            unseen, self._unseen = ", ".join(sorted(self._unseen)), set()
            say(f"Warning: no step's info has had {unseen}. Check env.info_keys and coverage.keys.")
        return row

    def drop_unfinished_episodes(self, rows: list[int] | None = None) -> None:
        self._tally_silent_steps()
        for part in (self._metrics, self._info, self._coverage):
            if part is not None:
                part.drop_unfinished_episodes(rows)

    def finish(self, folder: Path, title: str) -> dict[str, Any]:
        """Draw the heat maps, if the cells have two dimensions. Return the summary's entries."""
        entries: dict[str, Any] = {"warnings": self._watch.warnings} if self._watch.warnings else {}
        if self._coverage is None:
            return entries
        save_heat_maps(folder / "coverage.png", self._coverage, title)
        return self._coverage.totals() | {"binning": str(self._coverage.binning)} | entries

    def state_dict(self) -> dict[str, Any]:
        self._tally_silent_steps()
        parts: dict[str, Any] = {
            "info": self._info,
            "watch": self._watch,
            "coverage": self._coverage,
        }
        state = {name: part.state_dict() for name, part in parts.items() if part is not None}
        return state | {"unseen": sorted(self._unseen)}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """A run of the first release saved none, and so goes on without counting coverage."""
        if state is None or "coverage" not in state:
            self._coverage = None
        elif self._coverage is not None:
            self._coverage.load_state_dict(state["coverage"])
        if state is not None:
            self._info.load_state_dict(state["info"])
            self._watch.load_state_dict(state["watch"])
            self._unseen &= set(state["unseen"])


def _binning(keys: Mapping[str, Any], env: Any) -> Binning | None:
    names = keys.get("keys")
    if env is None or names == []:
        return None
    base = getattr(env, "base_env", env)
    if names is None:
        grid = base.grid if hasattr(type(base), "grid") else None
        return None if grid is None else Binning.on(grid)
    names = [str(name) for name in (names if isinstance(names, list) else [names])]
    spec = env.full_observation_spec_unbatched["observation"]
    whole = base.observations.whole_paths if isinstance(base, UserEnv) else ()
    binning = Binning.of(names, spec, keys["bins"], keys["width"], whole)
    say(f"Coverage counts {binning}.")
    return binning
