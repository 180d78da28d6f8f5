"""Timing a contender that runs on torch, and the arithmetic within its turns."""

import re
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.contenders.turns import Turns
from trl_explore.transforms.batches import is_in_a_graph

_ARITHMETIC = re.compile(r"aten::(add|badd)?b?mm|(aten|mkldnn)::.*(conv|linear).*")


class Meter(Turns):
    """The line ``profile`` has torch's matrix products and convolutions timed in the next burst."""

    profiler: Any = None

    def may_time(self) -> bool:
        return not is_in_a_graph()

    def time_method(self, owner: Any, name: str, stage: str) -> None:
        setattr(owner, name, self.timed(stage, getattr(owner, name)))

    def time_product(self, owner: type, name: str, stage: str) -> None:
        """Time the functions that a method returns."""
        make: Callable = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: self.timed(stage, make(*args, **kwargs)))

    def begin_burst(self, request: str) -> None:
        if request == "profile":
            self.profiler = torch.profiler.profile()
            self.profiler.start()

    def end_burst(self) -> dict[str, float]:
        if self.profiler is None:
            return {}
        self.profiler.stop()
        events, self.profiler = self.profiler.key_averages(), None
        kind = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
        total = sum(getattr(x, kind) for x in events if _ARITHMETIC.fullmatch(x.key))
        return {"arithmetic_ms": total / 1e3 / self.turns_per_burst}
