"""One Gymnasium env, with its observation as a tuple of arrays that a vector env can stack."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from trl_explore.envs.adapters.gym_positions import position_reader
from trl_explore.envs.adapters.gym_spaces import true_space
from trl_explore.envs.errors import EnvError
from trl_explore.modules.specs import Path, name_of

READABLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_SEQUENCES = (tuple, list)
# torch has next to no operations on these.
_WIDER = {"uint16": np.int32, "uint32": np.int64, "uint64": np.float64, "float128": np.float64}


class Leaf(NamedTuple):
    """A part of an observation space, with the keys and positions that lead to it."""

    keys: tuple[Any, ...]
    space: Any

    @property
    def path(self) -> Path:
        return tuple(str(key) or "_" for key in self.keys)

    def value_in(self, observation: Any) -> Any:
        for key in self.keys:
            observation = observation[key]
        return observation


def leaves_of(env: gymnasium.Env, *, as_declared: bool) -> list[Leaf]:
    found = _walk(env.observation_space, ())
    return [Leaf(keys, x if as_declared else true_space(env, x)) for keys, x in found]


def _walk(space: spaces.Space, keys: tuple) -> Iterator[tuple[tuple, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _walk(part, (*keys, key))
    else:
        yield keys, space


def stored_space(space: Any) -> spaces.Box:
    """Return the ``Box`` that a readable space's values are put in. Indices count from 0."""
    if isinstance(space, spaces.Box):
        dtype: Any = _WIDER.get(str(space.dtype), space.dtype)
        return spaces.Box(space.low.astype(dtype), space.high.astype(dtype), dtype=dtype)
    if isinstance(space, spaces.MultiBinary):
        return spaces.Box(0, 1, space.shape, np.int8)
    counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64)
    return spaces.Box(np.zeros_like(counts), np.asarray(counts - 1), counts.shape, np.int64)


class MaskSource(NamedTuple):
    """Where an env marks its legal actions: in an entry, in ``info``, or else by a method."""

    size: int
    leaf: Leaf | None = None
    info_key: str | None = None

    def __str__(self) -> str:
        if self.leaf is not None:
            return f"the entry {name_of(self.leaf.path)!r}"
        return "action_masks()" if self.info_key is None else f"info[{self.info_key!r}]"


@dataclass
class Info:
    """A copy's own ``info``. Gymnasium would cast all copies' values to the type of the first."""

    values: Mapping[str, Any]
    position: tuple[float, float] | None = None


class PlainCopy(gymnasium.Wrapper):
    """Give ``leaves`` and then any mask as a tuple of arrays, each checked against its space.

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
        self._position_of = position_reader(env)
        self._boxes = [stored_space(leaf.space) for leaf in leaves]
        masks = [] if mask is None else [spaces.Box(0, 1, (mask.size,), np.int8)]
        self.observation_space = spaces.Tuple([*self._boxes, *masks])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options or None)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise self._fault("reset() must return (observation, info), as Gymnasium's envs do")
        return self.read(*result), {"own": Info(result[1])}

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
        own = Info(info, self._position_of and self._position_of(self.unwrapped))
        arrays = self.read(observation, info, has_ended=terminated or truncated)
        return arrays, reward, terminated, truncated, {"own": own}

    def read(self, observation: Any, info: Mapping[str, Any], *, has_ended: bool = False) -> tuple:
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
        name = f"the observation's {name_of(leaf.path)!r}" if leaf.keys else "the observation"
        return self._fault(
            f"{name} {fault}, but its space is {' '.join(str(leaf.space).split())[:120]}"
        )

    def _fault(self, message: str) -> EnvError:
        return EnvError(f"Env {self._row}: {message}.")
