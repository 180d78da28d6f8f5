"""Evaluating while training, and keeping the best weights."""

import random
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_explore.envs.notes import Notes
from trl_explore.runs.agent import Agent
from trl_explore.runs.episodes import evaluate
from trl_explore.runs.measures.base import Measure, Report
from trl_explore.runs.metrics import Row
from trl_explore.runs.states import randomness_set_aside
from trl_explore.runs.weights import BEST_WEIGHTS, write_weights


class Evaluations(Measure):
    """Score a run's present networks on fresh episodes, in a way that training cannot notice.

    The weights with the best score so far are kept in the run's folder.

    Args:
        networks: what is being trained.
        make_agent: returns an agent on ``networks`` themselves, with a new env.
        every: the frames between evaluations. With 0 there are none.
        episodes: the number of episodes in each.
        stop_at: the mean return at which the run is solved.
        seed: the run's seed.
        info_keys: as in the key ``env.info_keys``.
    """

    def __init__(
        self,
        networks: nn.Module,
        make_agent: Callable[[], Agent],
        *,
        every: int,
        episodes: int,
        stop_at: float | None = None,
        seed: int = 0,
        info_keys: Any = None,
    ) -> None:
        self._networks, self._make_agent = networks, make_agent
        self._every, self._episodes, self._stop_at = every, episodes, stop_at
        self._seed, self._info_keys = seed, info_keys
        self._is_due, self._at, self._best_at = False, 0, 0
        self._last: float | None = None
        self._best: float | None = None
        self._best_weights: dict[str, Tensor] = {}

    @property
    def wants_report(self) -> bool:
        return self._is_due

    @property
    def is_solved(self) -> bool:
        return self._stop_at is not None and self._last is not None and self._last >= self._stop_at

    def start(self, folder: Path) -> None:
        """After a resume, the file of the best weights may be newer than the checkpoint."""
        self._file = folder / BEST_WEIGHTS
        if self._best_weights:
            write_weights(self._file, self._best_weights)
        else:
            self._file.unlink(missing_ok=True)

    def add(self, rollout: TensorDictBase, notes: Notes, frames: int) -> None:
        self._is_due = bool(self._every) and frames % self._every < rollout.numel()

    def columns(self, report: Report) -> Row:
        """Evaluate if that is due, and keep the weights if they are the best so far."""
        if not (self._is_due or (self._every and report.is_milestone)):
            return {}
        figures = self._play(report.position)
        self._is_due, self._at = False, int(report.row["frames"] or 0)
        self._last = score = figures["eval_return_mean"]
        if self._best is None or score >= self._best:
            self._best, self._best_at = score, self._at
            self._best_weights = _copied(self._networks)
            write_weights(self._file, self._best_weights)
        skipped = ("eval_episodes", "eval_return_std")
        return {name: value for name, value in figures.items() if name not in skipped}

    def _play(self, position: int) -> dict[str, Any]:
        with _unnoticed(self._networks, self._seed, position):
            agent = self._make_agent()
            with closing(agent.env):
                options: Any = {"record": False, "info_keys": self._info_keys}
                played = evaluate(agent.env, agent.policy, self._episodes, agent.gamma, **options)
        return played.figures()

    def summary(self, folder: Path, title: str) -> dict[str, Any]:
        """Evaluate the best weights afresh, since the score that chose them flatters them."""
        if not self._best_weights:
            return {}
        final = _copied(self._networks)
        try:
            self._networks.load_state_dict(self._best_weights)
            fresh = self._play(0)["eval_return_mean"]
        finally:
            self._networks.load_state_dict(final)
        solved = {"solved_frames": self._at, "stop_at": self._stop_at} if self.is_solved else {}
        return {"best_return_mean": fresh, "best_frames": self._best_at} | solved

    def state_dict(self) -> dict[str, Any]:
        scores = {"at": self._at, "last": self._last, "best": self._best, "best_at": self._best_at}
        return scores | {"best_weights": self._best_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._at, self._last = state["at"], state["last"]
        self._best, self._best_at = state["best"], state["best_at"]
        self._best_weights = {name: x.clone() for name, x in state["best_weights"].items()}


def _copied(networks: nn.Module) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in networks.state_dict().items()}


@contextmanager
def _unnoticed(networks: nn.Module, seed: int, position: int) -> Iterator[None]:
    """Seed by the run's position, so that a score does not depend on the earlier evaluations."""
    # TorchRL puts a transform in eval mode as it attaches it, with the networks that it shares.
    modes = {module: module.training for module in networks.modules()}
    own = int(np.random.SeedSequence([seed, position]).generate_state(1)[0])
    try:
        with randomness_set_aside():
            for seed_with in (torch.manual_seed, random.seed, np.random.seed):
                seed_with(own)
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
