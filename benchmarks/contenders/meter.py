"""The contender's side of timing in turns."""

import functools
import json
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from trl_explore.transforms.batches import is_in_a_graph

# Matrix products and convolutions, and our C++ loops, which are made of them.
_ARITHMETIC = re.compile(
    r"aten::(add|badd)?b?mm|(aten|mkldnn)::.*(conv|linear).*|trl_explore::(gru_scan|flow|rk4|onednn).*"
)


class Meter:
    """Time bursts of loop turns. After each, print the figures and wait for a line on stdin.

    The line ``profile`` has the next burst's arithmetic timed too.
    """

    def __init__(self, turns_per_burst: int, untimed_turns: int = 10) -> None:
        self.turns_per_burst, self.turns = turns_per_burst, -untimed_turns
        self.stages: dict[str, float] = defaultdict(float)
        self.began = 0.0
        self._open: set[str] = set()
        self.profiler: Any = None

    def timed(self, stage: str, function: Callable) -> Callable:
        """Return ``function``, with its time added to ``stage``, once where calls are nested."""

        @functools.wraps(function, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if stage in self._open or is_in_a_graph():
                return function(*args, **kwargs)
            self._open.add(stage)
            start = now()
            result = function(*args, **kwargs)
            self.stages[stage] += now() - start
            self._open.remove(stage)
            return result

        return wrapper

    def time_method(self, owner: Any, name: str, stage: str) -> None:
        setattr(owner, name, self.timed(stage, getattr(owner, name)))

    def time_product(self, owner: type, name: str, stage: str) -> None:
        """Time the functions that a method returns."""
        make = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: self.timed(stage, make(*args, **kwargs)))

    def turn_done(self, **figures: float) -> None:
        self.turns += 1
        if self.turns < 0 or self.turns % self.turns_per_burst:
            return
        burst = {"turn": now() - self.began, **self.stages}
        report: dict[str, Any] = {
            "ms": {name: 1e3 * seconds / self.turns_per_burst for name, seconds in burst.items()},
            "peak_mb": _peak_mb(),
        }
        if self.profiler is not None:
            report["arithmetic_ms"] = self._arithmetic_ms() / self.turns_per_burst
        print("burst", json.dumps(report | figures), flush=True)
        if not (line := sys.stdin.readline()):
            sys.exit()
        if line.strip() == "profile":
            self.profiler = torch.profiler.profile()
            self.profiler.start()
        self.stages.clear()
        self.began = now()

    def _arithmetic_ms(self) -> float:
        self.profiler.stop()
        events, self.profiler = self.profiler.key_averages(), None
        kind = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
        return sum(getattr(x, kind) for x in events if _ARITHMETIC.fullmatch(x.key)) / 1e3


def _peak_mb() -> float | None:
    """Linux's figure for this process. `getrusage` would begin from the parent's."""
    status = Path("/proc/self/status")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1e3 if status.exists() else None


def now() -> float:
    """The time, once the GPU has caught up."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
