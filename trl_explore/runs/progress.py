"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
from contextlib import suppress

from tqdm import tqdm


def say(message: str) -> None:
    """Print a line without disturbing the progress bar."""
    with suppress(OSError):  # Ctrl-C also ends a `| tee`, and that must not cost the last save.
        tqdm.write(message, file=sys.stderr)


class Progress:
    def __init__(self, frames: int, total_frames: int) -> None:
        self.total_frames = total_frames
        self._bar = tqdm(
            initial=frames,
            total=total_frames,
            unit=" frames",
            unit_scale=True,
            disable=not sys.stderr.isatty(),
        )

    def advance(self, frames: int) -> None:
        self._bar.update(frames)

    def report(self, row: dict[str, float | None]) -> None:
        score = row["episode_return"]
        status = f"{row['updates']:,} updates" + ("" if score is None else f", return {score:.1f}")
        if self._bar.disable:
            frames = f"{row['frames']:,} / {self.total_frames:,} frames"
            say(f"{frames}, {row['seconds']:.0f} s, {status}")
        elif score is not None:
            self._bar.set_postfix_str(status)

    def close(self) -> None:
        self._bar.close()
