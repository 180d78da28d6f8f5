"""What runs inside an actor's process, and the messages that it exchanges with the learner.

Messages hold NumPy arrays. A tensor would be pickled through a shared-memory file of its own.
"""

import pickle
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey
from torch import nn
from torchrl.envs import EnvBase

from trl_explore.envs.notes import start_notebook
from trl_explore.runs.collecting import LeanCollector
from trl_explore.transforms import IntrinsicReward
from trl_explore.transforms.placement import ReadsTransitions


class Acting(NamedTuple):
    """An actor's batched env and policy, and the module that takes the learner's weights."""

    env: EnvBase
    policy: Any
    shared: nn.Module


@dataclass(frozen=True)
class Assignment:
    """One actor's work: the run's envs ``rows``, for ``steps`` steps a turn."""

    build: Callable[[int, int], Acting]
    rows: range
    steps: int
    seed: int
    note_keys: Sequence[str] = ()

    def __call__(self) -> Acting:
        torch.set_num_threads(1)
        return self.build(len(self.rows), self.seed)


class Turn(NamedTuple):
    """An actor's ``[envs, steps]`` rollout, the seconds that it took, and the env's notes."""

    columns: dict[NestedKey, np.ndarray]
    seconds: float
    notes: dict[str, np.ndarray] | None = None


def pack_weights(shared: nn.Module) -> bytes:
    """Return a copy of the weights and statistics, pickled once for all the actors."""
    arrays = {name: value.cpu().numpy() for name, value in shared.state_dict().items()}
    return pickle.dumps(arrays, pickle.HIGHEST_PROTOCOL)


class ActorCollector(LeanCollector):
    """The ``collector_class`` of TorchRL's workers.

    They would make an env and a policy apart, but a bonus on the env takes weights as the policy
    does. So the env's factory is an :class:`Assignment`, and their other options are not used.
    """

    def __init__(self, assignment: Any, **_: Any) -> None:
        env, policy, self._shared = assignment()
        self._rows = slice(assignment.rows.start, assignment.rows.stop)
        for module in env.modules():
            if isinstance(module, IntrinsicReward | ReadsTransitions):
                module.allow_in_workers = True  # Its weights come with the policy's.
        super().__init__(env, policy, assignment.steps)
        self._notebook = start_notebook(env, assignment.note_keys)
        self._rollouts = iter(self)

    def __repr__(self) -> str:
        return "Actor"  # Ray begins each line that an actor prints with this.

    def take_turn(self, weights: bytes | None) -> Turn:
        start = time.perf_counter()
        if weights is not None:
            self._load(pickle.loads(weights))
        rollout = next(self._rollouts)
        columns = {key: value.numpy() for key, value in rollout.items(True, True)}
        notes = {key: x.numpy() for key, x in self._notebook.take().items()}
        return Turn(columns, time.perf_counter() - start, notes)

    def _load(self, arrays: dict[str, np.ndarray]) -> None:
        state = {}
        for name, own in self._shared.state_dict().items():
            value = torch.from_numpy(arrays[name])
            # One value for each of the run's envs, as the epsilon ladder has.
            state[name] = value if value.shape == own.shape else value[self._rows]
        self._shared.load_state_dict(state)
