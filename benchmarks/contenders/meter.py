"""The contender's side of timing in turns."""

import functools
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


class Meter:
    """Time bursts of loop turns. After each, print the figures and wait for a line on stdin."""

    def __init__(self, turns_per_burst: int, untimed_turns: int = 10) -> None:
        self.turns_per_burst, self.turns = turns_per_burst, -untimed_turns
        self.stages: dict[str, float] = defaultdict(float)
        self.began = 0.0

    def timed(self, stage: str, function: Callable) -> Callable:
        """Return ``function``, with the time spent in it added to ``stage``."""

        @functools.wraps(function, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = now()
            result = function(*args, **kwargs)
            self.stages[stage] += now() - start
            return result

        return wrapper

    def time_method(self, owner: type, name: str, stage: str) -> None:
        setattr(owner, name, self.timed(stage, getattr(owner, name)))

    def time_product(self, owner: type, name: str, stage: str) -> None:
        """Time the functions that a method returns."""
        make = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: self.timed(stage, make(*args, **kwargs)))

    def count_turns_of_runs(self) -> None:
        """End a turn at each tick of a recipe that has begun to learn."""
        from trl_explore.runs import Run  # Here, to keep it out of the peers' memory.

        def end_turn(run: Any) -> None:
            tick(run)
            if run.updates:
                self.turn_done(compile_seconds=run.accelerator.compile_seconds)

        tick, Run.tick = Run.tick, end_turn  # type: ignore[method-assign,assignment]

    def turn_done(self, **figures: float) -> None:
        self.turns += 1
        if self.turns < 0 or self.turns % self.turns_per_burst:
            return
        burst = {"turn": now() - self.began, **self.stages}
        report = {
            "ms": {name: 1e3 * seconds / self.turns_per_burst for name, seconds in burst.items()},
            "peak_mb": _peak_mb(),
        }
        print("burst", json.dumps(report | figures), flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self.stages.clear()
        self.began = now()


def _peak_mb() -> float | None:
    """Linux's figure for this process. `getrusage` would begin from the parent's."""
    status = Path("/proc/self/status")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1e3 if status.exists() else None


def now() -> float:
    """The time, once the GPU has caught up."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
