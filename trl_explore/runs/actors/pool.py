"""Many actors, iterated as one collector."""

import dataclasses
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from trl_explore.envs.notes import Notebook, Notes
from trl_explore.runs.actors.engines import Engine
from trl_explore.runs.actors.worker import Acting, Assignment, Turn, pack_weights
from trl_explore.runs.errors import ActorsFailed
from trl_explore.runs.progress import say

_SECONDS_TO_CLOSE = 3


class Actor:
    """The learner's handle on one actor: it asks for turns in order, and replaces one that fails.

    TorchRL's calls block, so each actor is spoken to from a thread of its own.

    Args:
        rank: its place among the actors.
        assignment: its work. Each process gets a seed of its own, made from this one.
        engine: runs it.
        may_replace: says whether one more replacement is allowed, and counts it.
    """

    def __init__(
        self, rank: int, assignment: Assignment, engine: Engine, may_replace: Callable[[], bool]
    ) -> None:
        self.rank, self.assignment = rank, assignment
        self._engine, self._may_replace = engine, may_replace
        self._thread = ThreadPoolExecutor(1, f"actor-{rank}")
        self._collector: Any = None
        self._weights: Any = None
        self._silent_for: float | None = None
        self._lives, self._has_delivered, self._is_closed = 0, False, False

    def request(self, weights: Any) -> Future[tuple[Turn, bool]]:
        """Queue a turn, with new weights or None. It also says whether a new process took it."""
        return self._thread.submit(self._turn, weights)

    def receive(
        self, request: Future[tuple[Turn, bool]], timeout: float, while_waiting: Callable[[], None]
    ) -> tuple[Turn, bool]:
        """Wait for a turn. An actor that is silent for ``timeout`` seconds is taken for dead."""
        since = time.monotonic()
        while not wait([request], 0.5).done:
            while_waiting()
            if time.monotonic() - since > timeout:
                self._silent_for, since = timeout, time.monotonic()
                self._engine.kill(self._collector)
        return request.result()

    def _turn(self, weights: Any) -> tuple[Turn, bool]:
        self._weights = self._weights if weights is None else weights
        while not self._is_closed:
            try:
                if is_new := self._collector is None:
                    self._start()
                arguments = (self._weights if is_new else weights,)
                (turn,) = self._collector.map_fn("take_turn", [arguments])
            except Exception as error:
                self._give_up_process(error)
            else:
                self._has_delivered = True
                return turn, is_new
        raise ActorsFailed(f"Actor {self.rank} has been shut down.")

    def _start(self) -> None:
        entropy = np.random.SeedSequence([self.assignment.seed, self.rank, self._lives])
        seed = int(entropy.generate_state(1, np.uint64)[0]) >> 2
        self._lives, self._collector = self._lives + 1, self._engine.blank()
        self._engine.start(self._collector, dataclasses.replace(self.assignment, seed=seed))

    def _give_up_process(self, error: Exception) -> None:
        self._engine.kill(self._collector)
        cause, self._collector, self._silent_for = self._cause(error), None, None
        if self._is_closed:
            return
        if not self._has_delivered:
            self._is_closed = True
            raise ActorsFailed(f"Actor {self.rank} could not start: {cause}.") from error
        if not self._may_replace():
            self._is_closed = True
            raise ActorsFailed(
                f"Actor {self.rank} failed, and collector.max_restarts is used up: {cause}."
            ) from error
        say(f"Actor {self.rank} is being replaced, and its episodes restart: {cause}.")

    def _cause(self, error: Exception) -> str:
        if self._silent_for is not None:
            return f"it sent nothing for collector.timeout={self._silent_for:g} seconds"
        if isinstance(error, EOFError | ConnectionError) or "process has died" in str(error):
            return "its process ended"
        if type(error).__name__ == "ActorUnavailableError":  # Ray's, whose text holds raw bytes.
            return "its node cannot be reached"
        # Ray and TorchRL both put a traceback before the actor's own error.
        last_line = str(error).strip().rpartition("\n")[2]
        return (last_line if "\n" in str(error).strip() else repr(error))[:300].rstrip(".")

    def close(self) -> Future:
        """Take no more turns, and ask the actor to close its env."""
        self._is_closed = True
        return self._thread.submit(lambda: self._collector.map_fn("env.close"))

    def stop(self) -> None:
        """After :meth:`close`: kill the process, and wait until the thread has noticed."""
        last = self._thread.submit(lambda: None)
        self._engine.kill(self._collector)
        while not wait([last], 0.1).done:
            self._engine.kill(self._collector)
        self._engine.kill(self._collector)
        self._thread.shutdown()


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
        self.example_env: Any = None
        self._note_keys: Sequence[str] = ()
        self._notebook = Notebook(None, ())

    def start_notebook(self, keys: Sequence[str]) -> Notebook:
        """Have the actors' envs take notes on ``keys``. Call it before the iteration begins."""
        self._note_keys = keys
        return self._notebook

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
            work = Assignment(self._build, rows, self._shape[1], seed, self._note_keys)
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
        self._notebook.add_rollout(_by_row([turn.notes or {} for turn in turns], self._shares))
        columns = {
            key: torch.from_numpy(np.concatenate([turn.columns[key] for turn in turns]))
            for key in turns[0].columns
        }
        return TensorDict(columns, self._shape, self._device, names=[None, "time"])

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
