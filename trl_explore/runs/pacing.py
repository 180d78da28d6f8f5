"""How many updates are due for new frames, and values that change over a run."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Pace:
    """One update as the warm-up ends, and then one for every ``frames_per_update`` frames.

    Count the frames that replay has received, and not the run's. Then a run that resumes without
    its replay refills it first, and owes no updates afterwards.

    Example:
        >>> [Pace(20, 4).updates_due(stored, added=10) for stored in (10, 20, 30, 40)]
        [0, 1, 2, 3]
    """

    warmup_frames: int
    frames_per_update: float

    def updates_due(self, stored: int, added: int) -> int:
        """Return the updates due once ``added`` frames have brought the total to ``stored``."""
        return self._total(stored) - self._total(stored - added)

    def _total(self, frames: int) -> int:
        return max(0, math.floor((frames - self.warmup_frames) / self.frames_per_update) + 1)


def ramp(start: float, end: float, progress: float) -> float:
    """Move linearly from ``start`` to ``end`` as ``progress`` goes from 0 to 1, and stay there.

    Example:
        >>> [ramp(1.0, 0.5, progress) for progress in (-1, 0.5, 2)]
        [1.0, 0.75, 0.5]
    """
    return start + (end - start) * min(1.0, max(0.0, progress))
