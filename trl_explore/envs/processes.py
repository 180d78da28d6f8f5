"""Child processes that hold simulators, and that never outlive their parent."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from typing import Any

import torch

# A forked child knows the envs that were registered in this process, and starts at once.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


def end_with_parent() -> None:
    """Have this child process killed when its parent ends, even while it is stuck in an env."""
    if (parent := multiprocessing.parent_process()) is None:
        return
    if sys.platform == "linux":  # The kernel does it, so no Python code has to run.
        set_parent_death_signal = 1  # From prctl.h.
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
    else:
        threading.Thread(target=_exit_after, args=[parent], daemon=True).start()


def _exit_after(parent: Any) -> None:
    parent.join()
    os._exit(1)


def become_a_worker() -> None:
    """Ctrl-C and a scheduler's signals reach a worker too, but its parent must save first."""
    end_with_parent()
    torch.set_num_threads(1)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
