"""Copies of a Gymnasium env that each step in a process of their own."""

import functools
import multiprocessing.util
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv

from trl_explore.envs.errors import EnvError
from trl_explore.envs.processes import START_METHOD, become_a_worker


class _InProcesses(AsyncVectorEnv):
    """Gymnasium warns with a worker's traceback, which adds nothing to a refusal of ours."""

    def _raise_if_errors(self, successes: Any) -> None:
        if all(successes):
            return
        try:
            with warnings.catch_warnings(record=True) as tracebacks:
                super()._raise_if_errors(successes)
        except Exception as error:
            if not isinstance(error, EnvError):
                error.add_note("\n".join(str(x.message) for x in tracebacks))
            raise


def in_processes(makers: Sequence[Callable[[], gymnasium.Env]]) -> AsyncVectorEnv:
    in_workers = [functools.partial(_in_worker, make, os.getpid()) for make in makers]
    vector_env = _InProcesses(in_workers, context=START_METHOD, autoreset_mode="Disabled")
    # They ignore the SIGTERM with which multiprocessing would end them at exit.
    for process in vector_env.processes:
        multiprocessing.util.Finalize(vector_env, process.kill, exitpriority=0)
    return vector_env


def _in_worker(make: Callable[[], gymnasium.Env], parent: int) -> gymnasium.Env:
    if os.getpid() != parent:  # Gymnasium also builds one here, to read its spaces.
        become_a_worker()
    return make()
