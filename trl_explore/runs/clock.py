"""A run's times, summed over its sittings."""

import time

from trl_explore.runs.compile.accelerator import Accelerator


class Clock:
    """Count wall, compile and loop seconds. Time between a checkpoint and a resume is left out.

    Args:
        accelerator: knows the time spent compiling.
        started: the ``time.perf_counter()`` at which set-up began.
    """

    def __init__(self, accelerator: Accelerator, started: float) -> None:
        self._accelerator, self._started = accelerator, started
        self.loop_seconds = self._earlier_wall = self._earlier_compile = 0.0
        self.start_loop()

    @property
    def wall_seconds(self) -> float:
        return self._earlier_wall + time.perf_counter() - self._started

    @property
    def compile_seconds(self) -> float:
        return self._earlier_compile + self._accelerator.compile_seconds

    def start_loop(self) -> None:
        self._lap_began = self.wall_seconds - self.compile_seconds

    def end_turn(self) -> None:
        """Add the time since the last iteration, less any spent compiling, to ``loop_seconds``."""
        began = self._lap_began
        self.start_loop()
        self.loop_seconds += self._lap_began - began

    def figures(self, frames: int) -> dict[str, float]:
        return {
            "wall_seconds": self.wall_seconds,
            "compile_seconds": self.compile_seconds,
            "frames_per_second": frames / self.loop_seconds,
        }

    def state_dict(self) -> dict[str, float]:
        return {
            "wall": self.wall_seconds,
            "compile": self.compile_seconds,
            "loop": self.loop_seconds,
        }

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._earlier_wall, self._earlier_compile = state["wall"], state["compile"]
        self.loop_seconds = state["loop"]
