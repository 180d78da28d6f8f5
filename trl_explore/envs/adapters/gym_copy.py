"""One copy of a Gymnasium env, which gives checked arrays, in this process or in its own."""

import multiprocessing
import multiprocessing.util
import os
import pickle
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import CloudpickleWrapper

from trl_explore.envs.adapters.gym_families import positions_of
from trl_explore.envs.adapters.gym_spaces import Leaf, stored_space
from trl_explore.envs.checks import EnvError
from trl_explore.envs.processes import START_METHOD, become_a_worker
from trl_explore.envs.user.simulators import label_of
from trl_explore.modules.specs import name_of

_SEQUENCES = (tuple, list)
_RENDERER_PATIENCE_SECONDS = 60


class MaskSource(NamedTuple):
    """Where an env marks its legal actions: in an entry, in ``info``, or else by a method."""

    size: int
    leaf: Leaf | None = None
    info_key: str | None = None

    def __str__(self) -> str:
        if self.leaf is not None:
            return f"the entry {name_of(self.leaf.path)!r}"
        return "action_masks()" if self.info_key is None else f"info[{self.info_key!r}]"


class PlainCopy(gymnasium.Wrapper):
    """Give ``leaves`` and then any mask as a tuple of arrays, each checked against its space.

    A step's last result is the env's ``info`` together with its agent's position, if it has one.

    Args:
        env: the env, with the user's wrappers.
        row: its place among the copies, for messages.
        leaves: the entries to read.
        mask: where its legal actions are marked, if anywhere.
        unexpected: a key of ``info`` that would hold a mask, but was absent at the first reset.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        row: int,
        leaves: list[Leaf],
        mask: MaskSource | None,
        unexpected: str | None,
    ) -> None:
        super().__init__(env)
        self._row, self._leaves, self._mask, self._unexpected = row, leaves, mask, unexpected
        self._position_of = positions_of(env.unwrapped)[1]
        self._boxes = [stored_space(leaf.space) for leaf in leaves]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise self._fault("reset() must return (observation, info), as Gymnasium's envs do")
        return self.read(*result), result[1]

    def step(self, action: Any) -> tuple[Any, ...]:
        result = self.env.step(action)
        if not (isinstance(result, _SEQUENCES) and len(result) == 5):
            raise self._fault(
                "step() must return (observation, reward, terminated, truncated, info)"
            )
        observation, reward, terminated, truncated, info = result
        if not (type(info) is dict or isinstance(info, Mapping)):
            raise self._fault(f"step() gave {info!r} as info, but it must be a dict")
        if self._unexpected in info:
            raise self._fault(
                f"info[{self._unexpected!r}] comes with a step, so reset() must give it too"
            )
        # This runs for every frame, so values of the usual types skip their conversions.
        if not (type(reward) is float and type(terminated) is type(truncated) is bool):
            reward = self._number("the reward", reward)
            terminated, truncated = (bool(self._number("an end flag", x)) for x in result[2:4])
        position = self._position_of and self._position_of(self.unwrapped)
        arrays = self.read(observation, info, has_ended=terminated or truncated)
        return arrays, reward, terminated, truncated, (info, position)

    def draw(self) -> Any:
        self.unwrapped.render_mode = "rgb_array"  # It may have been built without a renderer.
        return self.render()

    def read(self, observation: Any, info: Mapping[str, Any], *, has_ended: bool = False) -> tuple:
        # The usual case, at less cost.
        if type(observation) is np.ndarray and self._mask is None and self._leaves:
            box, space = self._boxes[0], self._leaves[0].space
            is_as_declared = observation.shape == box.shape and observation.dtype == box.dtype
            if is_as_declared and type(space) is spaces.Box and not self._leaves[0].keys:
                return (observation.copy(),)
        arrays = [
            self._array(x, box, observation)
            for x, box in zip(self._leaves, self._boxes, strict=True)
        ]
        if self._mask is not None:
            arrays.append(self._legal(self._mask, observation, info, has_ended))
        return tuple(arrays)

    def _number(self, name: str, value: Any) -> float:
        try:
            return float(value.item() if isinstance(value, np.ndarray) else value)
        except (TypeError, ValueError, RuntimeError):
            raise self._fault(f"{name} is {value!r}, but it must be one number") from None

    def _array(self, leaf: Leaf, box: spaces.Box, observation: Any) -> np.ndarray:
        try:
            value = np.asarray(leaf.value_in(observation))
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise self._misfit(leaf, f"cannot be read ({error!r})") from None
        if value.shape != box.shape:
            if value.squeeze().shape != tuple(side for side in box.shape if side != 1):
                raise self._misfit(leaf, f"has the shape {list(value.shape)}")
            value = value.reshape(box.shape)
        if value.dtype.kind not in "biuf":
            raise self._misfit(leaf, f"holds {value.flat[0]!r}")
        if (start := getattr(leaf.space, "start", None)) is not None:
            value = np.asarray(value - start)
        if value.dtype == box.dtype:
            return value.copy()  # Copies of an env may all write into one array.
        with np.errstate(invalid="ignore", over="ignore"):
            cast = value.astype(box.dtype)
        if cast.dtype.kind != "f" and not np.array_equal(cast, value):
            raise self._misfit(leaf, f"holds {value[cast != value].flat[0]}")
        return cast

    def _legal(
        self, source: MaskSource, observation: Any, info: Any, has_ended: bool
    ) -> np.ndarray:
        if source.leaf is not None:
            mask = source.leaf.value_in(observation)
        elif source.info_key is None:
            mask = self.env.get_wrapper_attr("action_masks")()
        elif (mask := info.get(source.info_key)) is None:
            if not has_ended:
                raise self._fault(f"{source} is missing, but every reset and step must give it")
            mask = np.ones(source.size)
        # Gymnasium's mask for several choices is one array for each.
        flat = np.hstack([[], *mask]) if isinstance(mask, tuple | list) else np.ravel(mask)
        if has_ended and not flat.size:
            flat = np.zeros(source.size)
        elif source.leaf is not None and flat.size > source.size == np.shape(mask)[-1]:
            flat = flat[-source.size :]  # Frames are stacked, and the newest is the last.
        if flat.shape != (source.size,) or not ((flat == 0) | (flat == 1)).all():
            raise self._fault(
                f"{source} must be {source.size} values of 0 or 1, but is {mask!r:.120}"
            )
        return flat.astype(np.int8)

    def _misfit(self, leaf: Leaf, fault: str) -> EnvError:
        space = " ".join(str(leaf.space).split())[:120]
        return self._fault(f"{label_of(leaf.path)} {fault}, but its space is {space}")

    def _fault(self, message: str) -> EnvError:
        return EnvError(f"Env {self._row}: {message}.")


class RemoteCopy:
    """The copy that ``make`` builds in a child process. :func:`call_each` calls its methods.

    Args:
        make: builds it.
        is_renderer: whether it is there to render. It is then kept quiet, and is not waited for
            without end.
    """

    def __init__(self, make: Callable[[], PlainCopy], *, is_renderer: bool = False) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        (self._pipe, theirs), self._is_renderer = context.Pipe(), is_renderer
        arguments = (CloudpickleWrapper(make), theirs, is_renderer)
        self.process = context.Process(target=_serve, args=arguments)
        self.process.start()
        theirs.close()
        # It ignores the SIGTERM with which multiprocessing would end it at exit.
        multiprocessing.util.Finalize(self, self.process.kill, exitpriority=0)

    def send(self, method: str, *arguments: Any) -> None:
        with suppress(OSError):  # If it has ended, it may have left its reason behind.
            self._pipe.send((method, arguments))

    def receive(self) -> Any:
        try:
            if self._is_renderer and not self._pipe.poll(seconds := _RENDERER_PATIENCE_SECONDS):
                raise EnvError(f"its renderer gave no answer in {seconds} seconds")
            error, result = self._pipe.recv()
        except (EOFError, OSError):
            culprit = "its renderer" if self._is_renderer else "A copy of the env"
            raise EnvError(f"{culprit} ended the process that it ran in") from None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self.send("close")
        self.process.join(2)
        self.process.kill()
        self.process.join()
        self._pipe.close()


def _serve(make: Callable[[], PlainCopy], pipe: Any, is_renderer: bool) -> None:
    become_a_worker()
    if is_renderer:  # A failing display library writes pages of warnings.
        warnings.simplefilter("ignore")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        env, method = make(), ""
        while method != "close":
            method, arguments = pipe.recv()
            pipe.send((None, getattr(env, method)(*arguments)))
    except Exception as error:
        sent: Exception = EnvError(f"{type(error).__name__}: {error}")
        if not is_renderer:
            with suppress(Exception):  # Not every error survives a pickle.
                sent = pickle.loads(pickle.dumps(error))
            if not isinstance(error, EnvError):  # A refusal of ours needs no traceback.
                sent.add_note(traceback.format_exc())
        pipe.send((sent, None))


def call_each(copies: Sequence[Any], method: str, *columns: Iterable[Any]) -> list[Any]:
    """Call a method of each copy, with arguments as ``map`` takes them.

    Any remote copies must come first. They all work at once.
    """
    if not isinstance(copies[0], RemoteCopy):
        return list(map(getattr(PlainCopy, method), copies, *columns))
    calls = list(zip(copies, *columns, strict=True))
    for copy, *arguments in calls:
        if isinstance(copy, RemoteCopy):
            copy.send(method, *arguments)
    return [
        copy.receive() if isinstance(copy, RemoteCopy) else getattr(copy, method)(*arguments)
        for copy, *arguments in calls
    ]
