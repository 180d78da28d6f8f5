"""Reading Gymnasium's spaces, for single envs, vector envs and other frameworks alike."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, TensorSpec

from trl_explore.envs.adapters.gym_families import is_a, largest_codes, minigrid_codes
from trl_explore.envs.adapters.gym_wrappers import layers_of
from trl_explore.envs.user.simulators import chosen_entries, find_entry
from trl_explore.functional.images import is_image
from trl_explore.modules.specs import Path, TextSpec, name_of

_READABLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# torch has next to no operations on these.
_WIDER = {"uint16": np.int32, "uint32": np.int64, "uint64": np.float64, "float128": np.float64}
_LONGEST_MISSION = 256


class TextBox(spaces.Box):
    """Stands for a space of strings, which are read as their bytes."""

    def encode(self, text: str) -> np.ndarray:
        (length,) = self.shape
        return np.frombuffer(text.encode()[:length].ljust(length, b"\0"), np.uint8)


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
        if isinstance(self.space, TextBox):
            texts = [observation] if isinstance(observation, str) else observation
            return np.stack([self.space.encode(text) for text in texts])
        return observation


class SpaceEntries:
    """The entries of an observation space that are to be read.

    Args:
        space: one env's.
        env: that env, if it is at hand. It shows which entries are MiniGrid's grids of codes.
        names: the entries to read. By default, all that are arrays or integers, but the mask.
            A string is read only if it is named.
        mask_name: the entry that marks the legal actions, if the space has it.

    Attributes:
        leaves: those to read.
        specs: theirs, by their paths.
        mask: the leaf of the legal actions, or None.
        left_out: the entries that cannot be read, each with what it is.
    """

    def __init__(
        self,
        space: spaces.Space,
        env: gymnasium.Env | None = None,
        names: Sequence[str] | None = None,
        mask_name: str | None = None,
    ) -> None:
        found = {leaf.path: leaf for leaf in leaves_of(space, (), env)}
        for path, leaf in found.items():
            if unreadable(leaf.space) == "text" and name_of(path) in (names or ()):
                length = getattr(leaf.space, "max_length", _LONGEST_MISSION)
                found[path] = Leaf(leaf.keys, TextBox(0, 255, (length,), np.uint8))
        self.left_out = {x: kind for x, leaf in found.items() if (kind := unreadable(leaf.space))}
        mask = find_entry(found, mask_name)
        self.mask = None if mask is None else found[mask]
        readable = [path for path in found if path not in self.left_out]
        self.leaves = [found[x] for x in chosen_entries(readable, self.left_out, names, mask)]
        self.specs = {leaf.path: spec_of(leaf.space) for leaf in self.leaves}
        self._dtypes = [stored_space(leaf.space).dtype for leaf in self.leaves]

    def in_batch(self, observations: Any) -> dict[Path, Tensor]:
        """Return the entries of observations that are stacked as a vector env stacks them."""
        entries = {}
        for leaf, dtype in zip(self.leaves, self._dtypes, strict=True):
            values, shape = leaf.value_in(observations), (-1, *leaf.space.shape)
            if isinstance(values, Tensor):  # It stays on its device.
                values = values.detach().reshape(shape).to(self.specs[leaf.path].dtype, copy=True)
                if np.any(start := start_of(leaf.space)):
                    values -= torch.as_tensor(start, device=values.device)
                entries[leaf.path] = values
            else:
                values = np.asarray(values).reshape(shape)
                values = values - start_of(leaf.space) if np.any(start_of(leaf.space)) else values
                entries[leaf.path] = torch.from_numpy(values.astype(dtype))
        return entries


def leaves_of(
    space: spaces.Space, keys: tuple = (), env: gymnasium.Env | None = None
) -> Iterator[Leaf]:
    """Yield the parts of a space, however deeply they are nested."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves_of(part, (*keys, key), env)
    else:
        yield Leaf(keys, space if env is None else _true_space(env, space))


def _true_space(env: gymnasium.Env, space: Any) -> Any:
    """MiniGrid declares its grids of small codes as if they were pixels."""
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8
    largest = largest_codes(layers_of(env), space.shape) if is_bytes else None
    return space if largest is None else _codes_up_to(largest, space.shape)


def _codes_up_to(largest: Any, shape: tuple[int, ...]) -> spaces.Box:
    high = np.broadcast_to(np.array(largest, np.uint8), shape)
    return spaces.Box(np.zeros_like(high), high, dtype=np.uint8)


def unreadable(space: spaces.Space) -> str | None:
    """Say what a space is, if its values are no arrays of a fixed shape."""
    if not isinstance(space, _READABLE):
        is_text = is_a(space, "gymnasium.spaces.Text", "minigrid.core.mission.MissionSpace")
        return "text" if is_text else f"a {type(space).__name__} space"
    return "empty" if 0 in (space.shape or ()) else None


def start_of(space: spaces.Space) -> Any:
    """Return what a discrete space counts from."""
    return getattr(space, "start", 0)


def stored_space(space: Any) -> spaces.Box:
    """Return the ``Box`` that a readable space's values are put in. Indices count from 0."""
    if isinstance(space, spaces.Box):
        dtype: Any = _WIDER.get(str(space.dtype), space.dtype)
        if space.dtype == np.uint64 and (space.high < 2**63).all():
            dtype = np.int64
        return spaces.Box(space.low.astype(dtype), space.high.astype(dtype), dtype=dtype)
    if isinstance(space, spaces.MultiBinary):
        return spaces.Box(0, 1, space.shape, np.int8)
    counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64)
    return spaces.Box(np.zeros_like(counts), np.asarray(counts - 1), counts.shape, np.int64)


def spec_of(space: Any) -> TensorSpec:
    """Return the spec of a readable space's stored values."""
    if isinstance(space, TextBox):
        return TextSpec(0, 255, space.shape, dtype=torch.uint8)
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategorical(torch.tensor(space.nvec.astype(np.int64)))
    if isinstance(space, spaces.MultiBinary):
        return Binary(shape=space.shape, dtype=torch.int8)
    box = stored_space(space)
    low, high = torch.tensor(box.low), torch.tensor(box.high)
    return Bounded(low, high, box.shape, dtype=low.dtype)


def flattened(env: gymnasium.Env) -> gymnasium.Env:
    """Make the observation one array: MiniGrid's symbolic view, or else a flat vector."""
    space = env.observation_space
    if isinstance(space, spaces.Dict) and {"image", "mission"} <= space.keys():
        return _SymbolicView(env, space["image"])
    if isinstance(space, spaces.Box) or not space.is_np_flattenable:
        return env
    return gymnasium.wrappers.FlattenObservation(env)


class _SymbolicView(gymnasium.ObservationWrapper):
    """Keep a MiniGrid env's view alone, with the true range of its codes."""

    def __init__(self, env: gymnasium.Env, declared: Any) -> None:
        super().__init__(env)
        space = _true_space(env, declared)
        is_codes = space is declared and not is_image(space.shape)
        self._largest = np.array(minigrid_codes() if is_codes else space.high[0, 0], np.uint8)
        self.observation_space = _codes_up_to(self._largest, space.shape)

    def observation(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        if ((codes := observation["image"].max((0, 1))) > self._largest).any():
            raise ValueError(
                f"The view has the codes {codes.tolist()}, but MiniGrid's tables of objects, "
                f"colours and states end at {self._largest.tolist()}. Add yours to them."
            )
        return observation["image"]
