"""Copies of a registered Gymnasium env, for :class:`UserEnv`."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation, TimeLimit
from torch import Tensor

from trl_explore.envs.adapters import gym_spaces, gym_wrappers, minihack
from trl_explore.envs.adapters.gym_actions import SpaceActions
from trl_explore.envs.adapters.gym_copy import MaskSource, PlainCopy, RemoteCopy, call_each
from trl_explore.envs.adapters.gym_families import positions_of
from trl_explore.envs.adapters.gym_packages import register_family
from trl_explore.envs.adapters.gym_pickling import Trial, pickled, unpickled
from trl_explore.envs.adapters.gym_spaces import SpaceEntries
from trl_explore.envs.checks import EnvError
from trl_explore.envs.user.actions import choice_sizes
from trl_explore.envs.user.simulators import Outcome, Seen, Simulators
from trl_explore.modules import Rules
from trl_explore.modules.specs import Path
from trl_explore.transforms.keys import ACTION_MASK_KEY

Wrappers = Sequence[Callable[[gymnasium.Env], gymnasium.Env]]


@dataclasses.dataclass(frozen=True)
class _Maker:
    """How to build one env, with the user's wrappers."""

    env_id: str
    kwargs: Mapping[str, Any]
    wrappers: Wrappers
    fallback_max_steps: int | None
    flatten: bool
    freeze_normalizers: bool

    def __call__(self, **kwargs: Any) -> gymnasium.Env:
        register_family(self.env_id)
        make: Any = minihack.make if minihack.PREFIX in self.env_id else gymnasium.make
        # `PlainCopy` makes the same checks, with errors in place of warnings.
        env = make(self.env_id, **{"disable_env_checker": True, **self.kwargs, **kwargs})
        for wrapper in self.wrappers:
            env = wrapper(env)
        if self.freeze_normalizers:
            gym_wrappers.freeze_normalizers(env)
        if self.fallback_max_steps and not gym_wrappers.is_wrapped_in(env, TimeLimit):
            env = TimeLimit(env, self.fallback_max_steps)
        return gym_spaces.flattened(env) if self.flatten else env


class GymSimulators(Simulators):
    """Copies of a registered Gymnasium env, or of ``"module:Name-v0"``, to give to ``UserEnv``.

    Args:
        env_id: the env.
        num_envs: how many copies.
        kwargs: the arguments of its constructor.
        wrappers: functions that each wrap a copy, from the inside out.
        max_steps: replaces the env's own time limit.
        fallback_max_steps: the time limit if it has none.
        observation_keys: the entries to read, such as ``"sensors.camera"`` or ``"stats[0:2]"``.
            By default, all those that are arrays or integers.
        action_mask: the entry, or else the key of ``info``, that marks the legal actions if the env
            has it. An ``action_masks()`` method serves too. With None, masks are ignored.
        asynchronous: whether each copy steps in a process of its own, which suits slow simulators.
        flatten: whether a Dict, Tuple or discrete observation is first flattened into one vector.
        freeze_normalizers: whether ``NormalizeObservation`` and ``NormalizeReward`` are kept from
            learning, so that they pass values on unchanged, to an agent that normalises them.

    Attributes:
        copies: the envs, or their stand-ins if they step in other processes.
        flattened_space: the observation space that was flattened, if one was.
    """

    action_parts: SpaceActions

    def __init__(
        self,
        env_id: str,
        num_envs: int = 1,
        *,
        kwargs: Mapping[str, Any] | None = None,
        wrappers: Wrappers = (),
        max_steps: int | None = None,
        fallback_max_steps: int | None = None,
        observation_keys: Sequence[str] | None = None,
        action_mask: str | None = ACTION_MASK_KEY,
        asynchronous: bool = False,
        flatten: bool = False,
        freeze_normalizers: bool = False,
    ) -> None:
        if num_envs < 1:
            raise ValueError(f"num_envs must be at least 1, got {num_envs}.")
        limit = {} if max_steps is None else {"max_episode_steps": max_steps}
        kwargs = {**(kwargs or {}), **limit}
        self._make = _Maker(
            env_id, kwargs, wrappers, fallback_max_steps, flatten, freeze_normalizers
        )
        self.num_envs, self._can_be_saved, first = num_envs, not asynchronous, self._make()
        self._note_what_it_offers(first)
        self._plan_reading(first, observation_keys, action_mask)
        makers = [self._maker_of(row) for row in range(num_envs)]
        self._trial = Trial(makers[0], None if self._mask is None else self._legal_action)
        self.copies: list[Any]
        if asynchronous:
            first.close()
            self.copies = [RemoteCopy(make) for make in makers]
        else:
            self.copies = [self._as_copy(first, 0), *(make() for make in makers[1:])]
        self._pending_seed: int | None = None
        self._arrays: tuple[np.ndarray, ...] = ()  # What the copies show, and last any mask.
        self._said: Sequence[tuple[Mapping[str, Any], Any]] = ()  # Each info, with a position.
        self._ended: Any = np.False_  # The copies that need a reset.

    def _note_what_it_offers(self, env: Any) -> None:
        is_flattened = self._make.flatten and isinstance(env, FlattenObservation)
        self.flattened_space = env.env.observation_space if is_flattened else None
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.action_parts = SpaceActions(env.action_space)
        self.grid = positions_of(env.unwrapped)[0]
        self.normalizers = gym_wrappers.normalized_by(env)
        self.can_draw = "rgb_array" in env.metadata.get("render_modes", ())
        self.time_limit = gym_wrappers.time_limit_of(env)
        keeps_its_own = hasattr(env.unwrapped, "max_steps") or hasattr(env.unwrapped, "ale")
        self.has_time_limit = gym_wrappers.is_wrapped_in(env, TimeLimit) or keeps_its_own
        rules = env.get_wrapper_attr("rules") if env.has_wrapper_attr("rules") else None
        self.rules = rules if isinstance(rules, Rules) else None

    def _plan_reading(
        self, env: gymnasium.Env, names: Sequence[str] | None, mask_name: str | None
    ) -> None:
        # A flattened observation is read as its space declares it, whatever the env.
        known = None if self._make.flatten else env
        read = SpaceEntries(env.observation_space, known, names, mask_name)
        self.entries, self.left_out, self.observation_keys = read.specs, read.left_out, names
        self.declared_dtypes = {leaf.path: str(leaf.space.dtype) for leaf in read.leaves}
        self.starts = {leaf.path: gym_spaces.start_of(leaf.space) for leaf in read.leaves}
        self._mask = None if mask_name is None else self._find_mask(env, read, mask_name)
        self.mask_source = None if self._mask is None else str(self._mask)
        self._as_copy = functools.partial(
            PlainCopy,
            leaves=read.leaves,
            mask=self._mask,
            unexpected=None if self._mask else mask_name,
        )

    def _find_mask(self, env: gymnasium.Env, read: SpaceEntries, name: str) -> MaskSource | None:
        size = sum(choice_sizes(self.action_parts.spec))
        if read.mask is not None:
            return MaskSource(size, leaf=read.mask)
        if name == ACTION_MASK_KEY and env.has_wrapper_attr("action_masks"):
            return MaskSource(size)
        if name in PlainCopy(env, 0, [], None, None).reset(seed=0)[1]:
            return MaskSource(size, info_key=name)
        if name != ACTION_MASK_KEY:
            raise ValueError(f"The action mask {name!r} is neither in the observation nor in info.")
        return None

    def _maker_of(self, row: int, **kwargs: Any) -> Callable[[], PlainCopy]:
        make, as_copy = self._make, self._as_copy  # Not `self`, which may not reach a new process.
        return lambda: as_copy(make(**kwargs), row)

    def _legal_action(self, arrays: tuple[np.ndarray, ...], generator: np.random.Generator) -> Any:
        masks = np.split(arrays[-1], np.cumsum(choice_sizes(self.action_parts.spec))[:-1])
        choices = torch.tensor([[generator.choice(x.nonzero()[0]) for x in masks]], device="cpu")
        return self.action_parts.for_each(choices)[0]

    def seed(self, seed: int) -> None:
        self._pending_seed = seed

    def _seen(self, arrays: Sequence[np.ndarray]) -> Seen:
        tensors = [torch.from_numpy(array) for array in arrays]
        mask = tensors.pop().bool() if self.mask_source else None
        return Seen(dict(zip(self.entries, tensors, strict=True)), mask)

    def reset(self, rows: Tensor) -> Seen:
        if (wanted := rows.cpu().numpy()).all():
            seed, self._pending_seed = self._pending_seed, None
            seeds = [None if seed is None else seed + row for row in range(self.num_envs)]
            self._arrays = _stacked([x[0] for x in call_each(self.copies, "reset", seeds)])
        elif wanted.any():
            self._arrays, chosen = tuple(x.copy() for x in self._arrays), wanted.nonzero()[0]
            results = call_each([self.copies[row] for row in chosen], "reset")
            for row, (firsts, _) in zip(chosen, results, strict=True):
                for array, first in zip(self._arrays, firsts, strict=True):
                    array[row] = first
        self._ended = self._ended & ~wanted
        return self._seen([array.copy() for array in self._arrays])

    def step(self, action: Tensor) -> Outcome:
        if self._ended.any():
            raise EnvError(f"Env {self._ended.argmax()}: its episode has ended, so reset it first.")
        steps = call_each(self.copies, "step", self.action_parts.for_each(action))
        observations, *columns, self._said = zip(*steps, strict=True)
        reward, terminated, truncated = map(np.array, columns)
        self._arrays, self._ended = _stacked(observations), terminated | truncated
        with np.errstate(over="ignore"):
            arrays = (reward.astype(np.float32), terminated, truncated)
        return Outcome(self._seen(self._arrays), *map(torch.from_numpy, arrays))

    def infos(self) -> list[Mapping[str, Any]]:
        return [info for info, _ in self._said]

    def place(self) -> Tensor:
        return torch.tensor([position for _, position in self._said], dtype=torch.float64)

    def seen_in(self, observation: Any, info: Mapping[str, Any], mask: Any) -> Seen:
        if self.flattened_space is not None:
            observation = spaces.flatten(self.flattened_space, observation)
        elif self._make.flatten and isinstance(observation, Mapping):
            observation = observation["image"]  # MiniGrid's symbolic view.
        source = self._mask
        if source is not None and mask is not None:
            source = MaskSource(source.size, info_key=ACTION_MASK_KEY)
            info = {ACTION_MASK_KEY: mask}
        elif source is not None and source.leaf is None and source.info_key not in info:
            other_way = "" if source.info_key is None else ", or the step's info="
            raise EnvError(f"The legal actions are in {source}: pass action_mask={other_way}.")
        arrays = self._as_copy(gymnasium.Env(), 0, mask=source).read(observation, info)
        return self._seen([array[None] for array in arrays])

    def own_action(self, action: Tensor) -> Any:
        return self.action_parts.for_one(action)

    def own_tensors(self, action: Tensor) -> dict[Path, Tensor]:
        return {path: x[0] for path, x in self.action_parts.tensors(action).items()}

    def around(self, env: gymnasium.Env) -> "GymSimulators":
        """Return one copy that is ``env``, read as these are."""
        if self._make.freeze_normalizers:
            if gym_wrappers.has_learned(env):
                raise ValueError(
                    "Its NormalizeObservation has learned other statistics than the agent's. "
                    "Pass an env that has not been reset yet, or one without that wrapper."
                )
            gym_wrappers.freeze_normalizers(env)
        env = gym_spaces.flattened(env) if self._make.flatten else env
        if env.action_space != self.action_space:
            raise ValueError(f"Its actions are {env.action_space}, and not {self.action_space}.")
        shapes = {path: x.shape for path, x in SpaceEntries(env.observation_space).specs.items()}
        if any(shapes.get(path) != spec.shape for path, spec in self.entries.items()):
            ours, its = self.observation_space, env.observation_space
            raise ValueError(f"Its observations are {its}, and not {ours}.")
        twin = copy.copy(self)
        twin.num_envs, twin.copies, twin._ended = 1, [self._as_copy(env, 0)], np.False_
        twin.can_draw = twin._can_be_saved = False
        return twin

    def snapshot(self) -> dict[str, Any] | None:
        """Pickle the copies, if a trial shows that they would go on alike."""
        if not (self._can_be_saved and self._trial.survives_pickling):
            return None
        data = pickled(self.copies, self._arrays, self._pending_seed)
        return None if data is None else {"pickle": data}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        """Unpickle the copies, without running any code from the snapshot."""
        state = (
            unpickled(snapshot["pickle"], self.copies, self._trial) if self._can_be_saved else None
        )
        if state is None:
            return False
        self.close()
        (self.copies, self._arrays, self._pending_seed), self._ended = state, np.False_
        # Format 1 holds bare envs, which shows only here: no migration may open a pickle.
        if not isinstance(self.copies[0], PlainCopy):
            self.copies = [self._as_copy(env, row) for row, env in enumerate(self.copies)]
            self._arrays = (state[1],)
        return True

    def draw(self) -> np.ndarray | None:
        return call_each(self.copies[:1], "draw")[0] if self.can_draw else None

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Swap in new copies, the first of which renders in a process of its own."""
        kept = self.copies, self._ended
        self.copies = [RemoteCopy(self._maker_of(0, render_mode="rgb_array"), is_renderer=True)]
        try:
            with closing(self):
                self.copies += (self._maker_of(row)() for row in range(1, self.num_envs))
                self._pending_seed = int(torch.randint(2**30, ()))
                yield
        finally:
            self.copies, self._ended = kept

    def close(self) -> None:
        for env in self.copies:
            env.close()


def _stacked(observations: Sequence[tuple[np.ndarray, ...]]) -> tuple[np.ndarray, ...]:
    return tuple(np.array(entry) for entry in zip(*observations, strict=True))
