"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from tqdm import tqdm

_SHOWN = {"model_validation_mse": "model error", "imagined_return": "imagined return"}
_SHOWN |= {"success": "success", "eval_return_mean": "evaluation"}
_label = ContextVar("label", default="")


@contextmanager
def labelled(label: str) -> Iterator[None]:
    """Begin each line with ``label``, and draw no bar, for runs that share a terminal."""
    token = _label.set(label)
    try:
        yield
    finally:
        _label.reset(token)


def print_result(*lines: str) -> None:
    """Print to the standard output, which a script may read."""
    print(*(_label.get() + line for line in lines), sep="\n")


def say(message: str) -> None:
    """Print a line without disturbing the progress bar."""
    with suppress(OSError):  # Ctrl-C also ends a `| tee`, and that must not cost the last save.
        tqdm.write(_label.get() + message, file=sys.stderr)


class Progress:
    """Count a run's frames, or the steps of a stage, in ``unit``."""

    def __init__(self, done: int, total: int, unit: str = "frames") -> None:
        self.done, self.total, self.unit = done, total, unit
        self._bar = tqdm(
            initial=done,
            total=total,
            unit=f" {unit}",
            unit_scale=True,
            disable=bool(_label.get()) or not sys.stderr.isatty(),
        )

    def advance(self, count: int) -> None:
        self.done += count
        self._bar.update(count)

    def report(self, row: dict[str, float | None]) -> None:
        scores = [
            f"{name} {x:.4g}" for key, name in _SHOWN.items() if (x := row.get(key)) is not None
        ]
        if (score := row["episode_return"]) is not None:
            scores.insert(0, f"return {as_score(score)}")
        status = ", ".join([f"{row['updates']:,} updates", *scores])
        if self._bar.disable:
            say(f"{self.done:,} / {self.total:,} {self.unit}, {row['seconds']:.0f} s, {status}")
        elif scores:
            self._bar.set_postfix_str(status)

    def close(self) -> None:
        self._bar.close()


def as_score(value: float) -> str:
    """Return one decimal, or for a small value three significant digits."""
    return f"{value:z.1f}" if abs(value) >= 10 or not value else f"{value:#.3g}"
