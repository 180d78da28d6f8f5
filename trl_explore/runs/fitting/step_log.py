"""All the real steps of a run, for a world model to be fitted to."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from trl_explore.data import Trajectories
from trl_explore.modules.ode.logged import LABELS_KEY

_KEYS = (
    "observation",
    "action",
    "is_init",
    *(("next", x) for x in ("observation", "elapsed", "done", "reward", "terminated")),
)


class StepLog:
    """Keep a collector's rollouts in main memory, after any ``earlier`` episodes."""

    def __init__(self, earlier: Trajectories | None = None) -> None:
        # An env knows its actions only by number.
        self.earlier = earlier and Trajectories(earlier.steps.exclude(LABELS_KEY), earlier.lengths)
        self._rollouts: list[TensorDictBase] = []

    def extend(self, rollout: TensorDictBase) -> None:
        # A log from the first release has no rewards.
        keys = [x for x in _KEYS if not self._rollouts or x in self._rollouts[0].keys(True)]
        self._rollouts.append(rollout.select(*keys).cpu().clone().rename(None))

    @property
    def frames(self) -> int:
        return sum(rollout.numel() for rollout in self._rollouts)

    def _steps(self) -> TensorDictBase:
        self._rollouts = [torch.cat(self._rollouts, dim=1)]
        return self._rollouts[0]

    def observations(self) -> torch.Tensor:
        """Return ``[frames, D]``: where each of this run's own steps began."""
        return self._steps()["observation"].flatten(0, 1)

    def trajectories(self) -> Trajectories:
        own = Trajectories.from_rollout(self._steps())
        return own if self.earlier is None else self.earlier + own

    def state_dict(self) -> dict[str, Any]:
        earlier = self.earlier and (self.earlier.steps.to_dict(), self.earlier.lengths)
        return {"steps": self._steps().to_dict(), "earlier": earlier}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rollouts = [
            TensorDict(state["steps"], state["steps"]["is_init"].shape[:2], "cpu").clone()
        ]
        if state["earlier"]:
            steps, lengths = state["earlier"]
            self.earlier = Trajectories(
                TensorDict(steps, [int(lengths.sum())]).clone(), lengths.clone()
            )
