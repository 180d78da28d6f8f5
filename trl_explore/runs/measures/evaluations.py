"""Evaluating while training, and keeping the best weights."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trl_explore.runs.agent import Agent
from trl_explore.runs.episodes import evaluate
from trl_explore.runs.errors import SettingError
from trl_explore.runs.metrics import Row
from trl_explore.runs.states import randomness_set_aside
from trl_explore.runs.weights import BEST_WEIGHTS, write_weights


class Evaluations:
    """Score a run's present networks on fresh episodes, in a way that training cannot notice.

    Attributes:
        every: the frames between evaluations, or 0.
        at: the frame of the last one.
    """

    def __init__(
        self, config: Mapping[str, Any], networks: nn.Module, make_agent: Callable[[], Agent] | None
    ) -> None:
        keys, self._networks, self._make_agent = config["eval"], networks, make_agent
        self.every, self._stop_at = keys.get("every") or 0, keys.get("stop_at")
        self._episodes, self._seed = keys["episodes"], config.get("seed", 0)
        self._info_keys = config.get("env", {}).get("info_keys")
        if self.every and make_agent is None:
            raise SettingError(
                "eval.every needs a script that gives Run a make_agent, and loops over "
                "run.unless_solved(collector), as today's recipes do."
            )
        self.at = self._best_at = 0
        self._last: float | None = None
        self._best: float | None = None
        self._best_weights: dict[str, Tensor] = {}

    @property
    def is_solved(self) -> bool:
        return None not in (self._stop_at, self._last) and self._last >= self._stop_at

    def score(self, frames: int, position: int, folder: Path) -> Row:
        """Evaluate, keep the weights if they are the best so far, and return the columns."""
        figures = self._play(position)
        self.at, self._last = frames, figures["eval_return_mean"]
        if self._best is None or self._last >= self._best:
            self._best, self._best_at = self._last, frames
            self._best_weights = _copied(self._networks)
            self.write_best(folder)
        skipped = ("eval_episodes", "eval_return_std")
        return {name: value for name, value in figures.items() if name not in skipped}

    def _play(self, position: int) -> dict[str, Any]:
        assert self._make_agent is not None
        with _unnoticed(self._networks, self._seed, position):
            agent = self._make_agent()
            with closing(agent.env):
                options: Any = {"record": False, "info_keys": self._info_keys}
                played = evaluate(agent.env, agent.policy, self._episodes, agent.gamma, **options)
        return played.figures()

    def write_best(self, folder: Path) -> None:
        """After a resume too, since the file may be newer than the checkpoint."""
        if self._best_weights:
            write_weights(folder / BEST_WEIGHTS, self._best_weights)
        else:
            (folder / BEST_WEIGHTS).unlink(missing_ok=True)

    def finish(self, frames: int) -> dict[str, Any]:
        """Return the summary's entries. The score that chose the best weights flatters them."""
        if not self._best_weights or self._make_agent is None:
            return {}
        final = _copied(self._networks)
        try:
            self._networks.load_state_dict(self._best_weights)
            fresh = self._play(0)["eval_return_mean"]
        finally:
            self._networks.load_state_dict(final)
        solved = {"solved_frames": frames, "stop_at": self._stop_at} if self.is_solved else {}
        return {"best_return_mean": fresh, "best_frames": self._best_at} | solved

    def state_dict(self) -> dict[str, Any]:
        scores = {"at": self.at, "last": self._last, "best": self._best, "best_at": self._best_at}
        return scores | {"best_weights": self._best_weights}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self.at, self._last, self._best = state["at"], state["last"], state["best"]
            self._best_at = state["best_at"]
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
