"""The contender's side of timing in turns."""

import functools
import json
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

_UNTIMED_TURNS = 10


class Meter:
    """Time bursts of loop turns. After each, print the figures and wait for a line on stdin."""

    def __init__(self, turns_per_burst: int) -> None:
        self.turns_per_burst, self.turns = turns_per_burst, -_UNTIMED_TURNS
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

    def turn_done(self, **figures: float) -> None:
        self.turns += 1
        if self.turns < 0 or self.turns % self.turns_per_burst:
            return
        burst = {"turn": now() - self.began, **self.stages}
        report = {
            "ms": {name: 1e3 * seconds / self.turns_per_burst for name, seconds in burst.items()},
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3,
        }
        print("burst", json.dumps(report | figures), flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self.stages.clear()
        self.began = now()


def now() -> float:
    """The time, once the GPU has caught up."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
