"""A Gymnasium env in a process of its own, so that its renderer can crash without harm."""

import multiprocessing
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium
from gymnasium.vector.utils import CloudpickleWrapper

from trl_explore.envs.errors import EnvError
from trl_explore.envs.processes import START_METHOD, become_a_worker

_PATIENCE_SECONDS = 60


class RenderingCopy(gymnasium.Env):
    """Pass each call on to the env that ``make`` builds in a child process."""

    def __init__(
        self,
        make: Callable[[], gymnasium.Env],
        observations: gymnasium.Space,
        actions: gymnasium.Space,
    ) -> None:
        self.observation_space, self.action_space = observations, actions
        context: Any = multiprocessing.get_context(START_METHOD)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(CloudpickleWrapper(make), theirs))
        self._process.start()
        theirs.close()

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        try:
            with suppress(BrokenPipeError):  # It may have left its reason behind.
                self._pipe.send((method, arguments, options))
            if not self._pipe.poll(_PATIENCE_SECONDS):
                raise EnvError(f"its renderer gave no answer in {_PATIENCE_SECONDS} seconds")
            error, result = self._pipe.recv()
        except (EOFError, OSError):
            raise EnvError("its renderer ended the process that it ran in") from None
        if error is not None:
            raise EnvError(error)
        return result

    def reset(self, **options: Any) -> Any:
        return self._call("reset", **options)

    def step(self, action: Any) -> Any:
        return self._call("step", action)

    def render(self) -> Any:
        return self._call("render")

    def close(self) -> None:
        with suppress(OSError):
            self._pipe.send(("close", (), {}))
        self._process.join(2)
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(make: Callable[[], gymnasium.Env], pipe: Any) -> None:
    become_a_worker()
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A failing display library writes pages there.
    try:
        env, method = make(), ""
        while method != "close":
            method, arguments, options = pipe.recv()
            pipe.send((None, getattr(env, method)(*arguments, **options)))
    except Exception as error:
        pipe.send((f"{type(error).__name__}: {error}", None))
