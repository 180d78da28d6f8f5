"""The errors that a command shows as a message, without a traceback."""

import signal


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
