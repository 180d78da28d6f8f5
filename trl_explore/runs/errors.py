"""How a run ends early: errors that a command shows without a traceback, and requests to stop."""

import signal
from types import FrameType

_stop_requests: list[signal.Signals] = []


class RunError(Exception):
    """A run cannot start or go on. The message names the cause and says what to do."""

    exit_status = 1


class SettingError(RunError, ValueError):
    """A setting cannot work. The message names the key."""


class Interrupted(RunError):
    """A signal stopped the run. As in a shell, the exit status is 128 plus the signal's number."""

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


class ActorsFailed(RunError):
    """Collection cannot go on. The learner is between two iterations, so it can still be saved."""


def request_stop(number: int, frame: FrameType | None = None) -> None:
    """Make this process's run save and stop after its iteration. It serves as a signal's handler.

    A sweep or a scheduler may ask more than once, so unlike a second Ctrl-C it never quits at once.
    """
    _stop_requests.append(signal.Signals(number))


def requested_stop() -> str | None:
    """Return the name of the signal that asked first, if any has."""
    return _stop_requests[0].name if _stop_requests else None


def withdraw_stop() -> None:
    _stop_requests.clear()
