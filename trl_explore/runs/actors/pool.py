"""Many actors, iterated as one collector."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from trl_explore.envs.notes import Notes
from trl_explore.runs.actors.actor import Actor
from trl_explore.runs.actors.engines import Engine
from trl_explore.runs.actors.worker import Acting, Assignment, pack_weights

_SECONDS_TO_CLOSE = 3


class ActorPool:
    """Yield ``[num_envs, steps]`` rollouts whose rows are shared out among actors.

    A rollout holds one iteration of every actor, in its own rows, so an env's steps stay in order
    whenever they arrive. Its weights are fixed when it is requested, so timing changes no
    result. The slowest actor sets the pace. An actor that dies, raises or falls silent is replaced,
    and its rows then begin with ``"is_init"``.

    Args:
        engine: runs the actors, which start with the iteration.
        build: makes an actor's parts from a number of envs and a seed. It is pickled.
        shared: the learner's twin of :attr:`Acting.shared`, whose whole state is sent. A tensor
            with one value for each env is cut down to the actor's rows.
        actors: how many there are.
        num_envs: the envs, summed over actors.
        steps: the steps of each env in an iteration.
        total_frames: it ends on the iteration that reaches these.
        seed: the actors' seeds are made from it.
        device: where the rollouts go.
        queue: the iterations that actors collect ahead of the learner. With 0 they wait for it.
        sync_every: the weights are sent once in this many iterations.
        max_restarts: the replacements allowed, summed over actors.
        timeout: the seconds after which a silent actor counts as dead.
        frames_per_step: the emulator's frames in one step.

    Attributes:
        clock: returns the learner's count of updates, by which the weights' age is told.
        while_waiting: is called twice a second while an actor is late. It may raise.
        restarted_rows: the rows of the last rollout whose episodes were cut by a replacement.
        figures: what to log of the last rollout.
        note_keys: what the actors' envs take notes on.
        example_env: an env like the actors', from which to read specs.
        restarted: whether it was resumed, which begins new episodes.
    """

    def __init__(
        self,
        engine: Engine,
        build: Callable[[int, int], Acting],
        shared: nn.Module,
        *,
        actors: int,
        num_envs: int,
        steps: int,
        total_frames: int,
        seed: int = 0,
        device: torch.device | str = "cpu",
        queue: int = 0,
        sync_every: int = 1,
        max_restarts: int = 3,
        timeout: float = 600,
        frames_per_step: int = 1,
    ) -> None:
        if not 1 <= actors <= num_envs:
            raise ValueError(f"Each actor needs an env, but got {actors=} and {num_envs=}.")
        self._engine, self._build, self._shared = engine, build, shared
        self._shares = [
            range(num_envs * rank // actors, num_envs * (rank + 1) // actors)
            for rank in range(actors)
        ]
        self._shape, self._total_frames = torch.Size([num_envs, steps]), total_frames
        self._seed, self._device, self._timeout = seed, torch.device(device), timeout
        self._queue, self._sync_every = queue, sync_every
        self._restarts_left = threading.Semaphore(max_restarts)
        self._running, self._frames = ExitStack(), 0
        self.frames_per_step, self.restarted = frames_per_step, False
        self.clock: Callable[[], int] = lambda: 0
        self.while_waiting: Callable[[], None] = lambda: None
        self.restarted_rows: list[int] = []
        self.figures = TensorDict()
        self.note_keys: Sequence[str] = ()
        self.example_env: Any = None
        self._notes: Notes = {}

    def __iter__(self) -> Iterator[TensorDictBase]:
        turns = -((self._frames - self._total_frames) // self._shape.numel())
        pending: deque[tuple[int, list[Future]]] = deque()
        try:
            actors = self._start() if turns > 0 else []
            for turn in range(turns):
                for asked in range(turn + len(pending), min(turns, turn + self._queue + 1)):
                    weights = None
                    if asked % self._sync_every == 0:
                        weights = self._engine.share(pack_weights(self._shared))
                        sent_at = self.clock()
                    pending.append((sent_at, [actor.request(weights) for actor in actors]))
                rollout = self._gather(actors, *pending.popleft(), is_first=turn == 0)
                self._frames += rollout.numel()
                yield rollout
        finally:
            self.shutdown()

    def _start(self) -> list[Actor]:
        self._running.enter_context(self._engine.session(len(self._shares)))
        # A resumed run must not play its first episodes again.
        seed, actors = self._seed + (self._frames << 64), []
        for rank, rows in enumerate(self._shares):
            work = Assignment(self._build, rows, self._shape[1], seed, self.note_keys)
            actors.append(Actor(rank, work, self._engine, self._may_replace))
            self._running.callback(actors[-1].stop)
        self._running.callback(lambda: wait([x.close() for x in actors], _SECONDS_TO_CLOSE))
        return actors

    def _may_replace(self) -> bool:
        return self._restarts_left.acquire(blocking=False)

    def _gather(
        self, actors: list[Actor], sent_at: int, requests: list[Future], *, is_first: bool
    ) -> TensorDictBase:
        start, turns, self.restarted_rows = time.perf_counter(), [], []
        for actor, request in zip(actors, requests, strict=True):
            turn, is_new = actor.receive(request, self._timeout, self.while_waiting)
            turns.append(turn)
            if is_new and not is_first:
                self.restarted_rows += actor.assignment.rows
        figures = {
            "weights_age": self.clock() - sent_at,
            "actor_seconds": max(turn.seconds for turn in turns),
            "waiting_seconds": time.perf_counter() - start,
        }
        self.figures = TensorDict({name: torch.tensor(float(x)) for name, x in figures.items()})
        self._notes = _by_row([turn.notes or {} for turn in turns], self._shares)
        columns = {
            key: torch.from_numpy(np.concatenate([turn.columns[key] for turn in turns]))
            for key in turns[0].columns
        }
        return TensorDict(columns, self._shape, self._device, names=[None, "time"])

    def take(self) -> Notes:
        """Return the envs' notes on the last rollout, as a ``Notebook`` does."""
        return self._notes

    def shutdown(self) -> None:
        """Stop the actors, and any Ray that was started for them."""
        self._running.close()

    def state_dict(self) -> dict[str, Any]:
        """Turns that are still queued are not in it: a resumed run collects others."""
        return {"frames": self._frames}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._frames, self.restarted = state["frames"], True


def _by_row(parts: list[dict[str, np.ndarray]], shares: list[range]) -> Notes:
    """An actor whose envs never gave a key has NaN there."""
    notes: Notes = {}
    for part, rows in zip(parts, shares, strict=True):
        for key, values in part.items():
            shape = (shares[-1].stop, *values.shape[1:])
            whole = notes.setdefault(key, torch.full(shape, torch.nan, dtype=torch.float64))
            whole[rows.start : rows.stop] = torch.tensor(values)
    return notes
