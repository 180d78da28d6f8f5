"""The contender's side of timing in turns. It imports no torch, which RLtools would refuse."""

import functools
import json
import statistics
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

SCORED_EPISODES = 16


class Turns:
    """Time bursts of loop turns. After each, print the figures and wait for a line on stdin.

    Attributes:
        returns: those of the latest episodes, if the contender adds them. They give its score.
    """

    def __init__(self, turns_per_burst: int, untimed_turns: int = 10) -> None:
        self.turns_per_burst, self.turns, self.began = turns_per_burst, -untimed_turns, 0.0
        self.stages: dict[str, float] = defaultdict(float)
        self.returns: deque[float] = deque(maxlen=SCORED_EPISODES)
        self._open: set[str] = set()

    def may_time(self) -> bool:
        return True

    def timed(self, stage: str, function: Callable) -> Callable:
        """Return ``function``, with its time added to ``stage``, once where calls are nested."""

        @functools.wraps(function, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if stage in self._open or not self.may_time():
                return function(*args, **kwargs)
            self._open.add(stage)
            start = now()
            result = function(*args, **kwargs)
            self.stages[stage] += now() - start
            self._open.remove(stage)
            return result

        return wrapper

    def turn_done(self, **figures: float) -> None:
        self.turns += 1
        if self.turns < 0 or self.turns % self.turns_per_burst:
            return
        burst = {"turn": now() - self.began, **self.stages}
        ms = {name: 1e3 * seconds / self.turns_per_burst for name, seconds in burst.items()}
        report: dict[str, Any] = {"ms": ms, "peak_mb": _peak_mb(), **self.end_burst()}
        if len(self.returns) == SCORED_EPISODES:
            report["score"] = statistics.fmean(self.returns)
        print("burst", json.dumps(report | figures), flush=True)
        if not (line := sys.stdin.readline()):
            sys.exit()
        self.begin_burst(line.strip())
        self.stages.clear()
        self.began = now()

    def begin_burst(self, request: str) -> None:
        """Prepare for what the line on stdin asked."""

    def end_burst(self) -> dict[str, float]:
        """Return more figures."""
        return {}


def now() -> float:
    """The time, once any GPU that torch has begun to use has caught up."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _peak_mb() -> float | None:
    """Linux's figure for this process. `getrusage` would begin from the parent's."""
    status = Path("/proc/self/status")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1e3 if status.exists() else None
