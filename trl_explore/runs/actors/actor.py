"""The learner's handle on one actor, which outlives the actor's process."""

import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from trl_explore.runs.actors.engines import Engine
from trl_explore.runs.actors.worker import Assignment, Turn
from trl_explore.runs.errors import ActorsFailed
from trl_explore.runs.progress import say


class Actor:
    """Ask an actor for turns, in order, and replace it when it fails.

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
