"""A request that this process's run save and stop, from something other than Ctrl-C.

A sweep or a scheduler may ask more than once, so unlike a second Ctrl-C it never quits at once.
"""

import signal
from typing import Any

_requests: list[signal.Signals] = []


def request(number: int, frame: Any = None) -> None:
    """Make the next ``Run.tick`` save and stop. It serves as a signal's handler."""
    _requests.append(signal.Signals(number))


def requested() -> str | None:
    """Return the name of the signal that asked first, if any has."""
    return _requests[0].name if _requests else None


def withdraw() -> None:
    _requests.clear()
