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
from gymnasium.vector import SyncVectorEnv
from torch import Tensor

from trl_explore.envs.adapters import gym_copy, gym_normalizers, gym_pickling, gym_spaces
from trl_explore.envs.adapters.gym_copy import Leaf, MaskSource, PlainCopy
from trl_explore.envs.adapters.gym_entries import action_entry, entry_spec, why_unreadable
from trl_explore.envs.adapters.gym_positions import grid_of
from trl_explore.envs.adapters.gym_processes import in_processes
from trl_explore.envs.adapters.gym_renderer import RenderingCopy
from trl_explore.envs.adapters.gym_stepping import reset_some, step_all
from trl_explore.envs.errors import EnvError
from trl_explore.envs.user.simulators import Outcome, Seen, Simulators, chosen_entries
from trl_explore.modules import Rules
from trl_explore.modules.specs import name_of
from trl_explore.transforms.keys import ACTION_MASK_KEY

Wrappers = Sequence[Callable[[gymnasium.Env], gymnasium.Env]]


@dataclasses.dataclass(frozen=True)
class _Maker:
    """How to build one copy, with the user's wrappers."""

    env_id: str
    kwargs: Mapping[str, Any]
    wrappers: Wrappers
    fallback_max_steps: int | None
    flatten: bool
    freeze_normalizers: bool

    def __call__(self, **kwargs: Any) -> gymnasium.Env:
        gym_spaces.register_family(self.env_id)
        # `PlainCopy` makes the same checks, with errors in place of warnings.
        env = gymnasium.make(self.env_id, **{"disable_env_checker": True, **self.kwargs, **kwargs})
        for wrapper in self.wrappers:
            env = wrapper(env)
        if self.freeze_normalizers:
            gym_normalizers.freeze(env)
        if self.fallback_max_steps and not _is_wrapped_in_a_limit(env):
            env = gymnasium.wrappers.TimeLimit(env, self.fallback_max_steps)
        return gym_spaces.flattened(env) if self.flatten else env


def _is_wrapped_in_a_limit(env: gymnasium.Env) -> bool:
    return any(isinstance(x, gymnasium.wrappers.TimeLimit) for x in gym_spaces.layers_of(env))


class GymSimulators(Simulators):
    """Copies of a registered Gymnasium env, or of ``"module:Name-v0"``, to give to ``UserEnv``.

    Args:
        env_id: the env.
        num_envs: how many copies.
        kwargs: the arguments of its constructor.
        wrappers: functions that each wrap a copy, from the inside out.
        max_steps: replaces the env's own time limit.
        fallback_max_steps: the time limit if it has none.
        observation_keys: the entries to read, such as ``"sensors.camera"``. By default, all those
            that are arrays or integers.
        action_mask: the entry, or else the key of ``info``, that marks the legal actions if the env
            has it. An ``action_masks()`` method serves too. With None, masks are ignored.
        asynchronous: whether each copy steps in a process of its own, which suits slow simulators.
        flatten: whether a Dict, Tuple or discrete observation is first flattened into one vector.
        freeze_normalizers: whether ``NormalizeObservation`` and ``NormalizeReward`` are kept from
            learning, so that they pass values on unchanged, to an agent that normalises them.

    Attributes:
        vector_env: Gymnasium's.
        flattened_space: the observation space that was flattened, if one was.
    """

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
        self.num_envs, first = num_envs, self._make()
        self._note_what_it_offers(first)
        self._wrap = self._plan_reading(first, observation_keys, action_mask)
        makers = [self._maker_of(row) for row in range(num_envs)]
        self.vector_env: Any
        if asynchronous:
            first.close()
            self.vector_env = in_processes(makers)
        else:
            own = self._wrap(first, 0)
            self.vector_env = SyncVectorEnv([lambda: own, *makers[1:]], autoreset_mode="Disabled")
            self.vector_env.env_fns = makers  # A spare copy is made from the first.
        self._pending_seed: int | None = None
        self._info: Any = {}
        self._ended: Any = np.False_  # The copies that need a reset.

    def _note_what_it_offers(self, env: Any) -> None:
        is_flattened = self._make.flatten and isinstance(env, gymnasium.wrappers.FlattenObservation)
        self.flattened_space = env.env.observation_space if is_flattened else None
        self.action_spec, self._decode = action_entry(env.action_space)
        self.grid, self.spaces = grid_of(env), (env.observation_space, env.action_space)
        self.normalizers = gym_normalizers.kinds_in(env)
        self.can_draw = "rgb_array" in env.metadata.get("render_modes", ())
        self.time_limit = gym_spaces.time_limit_of(env)
        keeps_its_own = hasattr(env.unwrapped, "max_steps") or hasattr(env.unwrapped, "ale")
        self.has_time_limit = _is_wrapped_in_a_limit(env) or keeps_its_own
        rules = env.get_wrapper_attr("rules") if env.has_wrapper_attr("rules") else None
        self.rules = rules if isinstance(rules, Rules) else None

    def _plan_reading(
        self, env: gymnasium.Env, names: Sequence[str] | None, mask_name: str | None
    ) -> Callable[..., PlainCopy]:
        leaves = {
            leaf.path: leaf for leaf in gym_copy.leaves_of(env, as_declared=self._make.flatten)
        }
        self.left_out = {
            path: kind for path, x in leaves.items() if (kind := why_unreadable(x.space))
        }
        readable = [path for path in leaves if path not in self.left_out]
        mask = None if mask_name is None else self._find_mask(env, leaves, mask_name)
        self._mask, self.mask_source = mask, None if mask is None else str(mask)
        mask_path = mask.leaf.path if mask is not None and mask.leaf is not None else None
        chosen = chosen_entries(readable, self.left_out, names, mask_path)
        self.entries = {path: entry_spec(leaves[path].space) for path in chosen}
        self.declared_dtypes = {path: str(leaves[path].space.dtype) for path in chosen}
        self.starts = {path: getattr(leaves[path].space, "start", 0) for path in chosen}
        read, unexpected = [leaves[path] for path in chosen], None if mask else mask_name
        return functools.partial(PlainCopy, leaves=read, mask=mask, unexpected=unexpected)

    def _find_mask(
        self, env: gymnasium.Env, leaves: Mapping[Any, Leaf], name: str
    ) -> MaskSource | None:
        size = sum(_choice_sizes(self.action_spec))
        for path, leaf in leaves.items():
            if path and name in (name_of(path), path[-1]):
                return MaskSource(size, leaf=leaf)
        if name == ACTION_MASK_KEY and env.has_wrapper_attr("action_masks"):
            return MaskSource(size)
        if name in PlainCopy(env, 0, [], None, None).reset(seed=0)[1]["own"].values:
            return MaskSource(size, info_key=name)
        if name != ACTION_MASK_KEY:
            raise ValueError(f"The action mask {name!r} is neither in the observation nor in info.")
        return None

    def _maker_of(self, row: int, **kwargs: Any) -> Callable[[], PlainCopy]:
        return functools.partial(_wrapped, self._make, self._wrap, row, kwargs)

    def seed(self, seed: int) -> None:
        self._pending_seed = seed

    def _seen(self, arrays: tuple[np.ndarray, ...]) -> Seen:
        tensors = [torch.from_numpy(array) for array in arrays]
        mask = tensors.pop().bool() if self.mask_source else None
        return Seen(dict(zip(self.entries, tensors, strict=True)), mask)

    def reset(self, rows: Tensor) -> Seen:
        if (wanted := rows.cpu().numpy().copy()).all():
            seed, self._pending_seed = self._pending_seed, None
            self._arrays, self._ended = self.vector_env.reset(seed=seed)[0], np.False_
        elif wanted.any():
            self._arrays = reset_some(self.vector_env, wanted, self._arrays)
            self._ended = self._ended & ~wanted
        return self._seen(tuple(array.copy() for array in self._arrays))

    def step(self, action: Tensor) -> Outcome:
        if self._ended.any():
            raise EnvError(f"Env {self._ended.argmax()}: its episode has ended, so reset it first.")
        self._arrays, reward, terminated, truncated, self._info = step_all(
            self.vector_env, self._decode(action.cpu().numpy())
        )
        self._ended = terminated | truncated
        with np.errstate(over="ignore"):
            columns = (reward.astype(np.float32), terminated, truncated)
        return Outcome(self._seen(self._arrays), *map(torch.from_numpy, columns))

    def infos(self) -> list[Mapping[str, Any]]:
        return [own.values for own in self._info.get("own", ())]

    def place(self) -> Tensor:
        return torch.tensor([own.position for own in self._info["own"]], dtype=torch.float64)

    def seen_in(self, observation: Any, info: Mapping[str, Any], mask: Any) -> Seen:
        if (space := self.flattened_space) is not None:
            observation = spaces.flatten(space, observation)
        elif self._make.flatten and isinstance(observation, Mapping):
            observation = observation["image"]  # MiniGrid's symbolic view.
        source = self._mask
        if source is not None and mask is not None:
            source, info = (
                MaskSource(source.size, info_key=ACTION_MASK_KEY),
                {ACTION_MASK_KEY: mask},
            )
        elif source is not None and source.leaf is None and source.info_key not in info:
            other_way = "" if source.info_key is None else ", or the step's info="
            raise EnvError(f"The legal actions are in {source}: pass action_mask={other_way}.")
        arrays = self._wrap(_Nothing(), 0, mask=source).read(observation, info)
        return self._seen(tuple(array[None] for array in arrays))

    def own_action(self, action: Tensor) -> Any:
        own = self._decode(action.cpu().numpy())[0]
        return int(own) if isinstance(self.spaces[1], spaces.Discrete) else np.asarray(own)

    def around(self, env: gymnasium.Env) -> "GymSimulators":
        """Return one copy that is ``env``, read as these are."""
        if self._make.freeze_normalizers:
            if gym_normalizers.has_learned(env):
                raise ValueError(
                    "Its NormalizeObservation has learned other statistics than the agent's. "
                    "Pass an env that has not been reset yet, or one without that wrapper."
                )
            gym_normalizers.freeze(env)
        env = gym_spaces.flattened(env) if self._make.flatten else env
        if env.action_space != self.spaces[1]:
            raise ValueError(f"Its actions are {env.action_space}, and not {self.spaces[1]}.")
        leaves = gym_copy.leaves_of(env, as_declared=self._make.flatten)
        shapes = {x.path: entry_spec(x.space).shape for x in leaves if not why_unreadable(x.space)}
        if any(shapes.get(path) != spec.shape for path, spec in self.entries.items()):
            ours, its = self.spaces[0], env.observation_space
            raise ValueError(f"Its observations are {its}, and not {ours}.")
        twin = copy.copy(self)
        twin.num_envs, twin.vector_env = 1, _in_this_process([self._wrap(env, 0)])
        twin.can_draw, twin._survives_pickling = False, False
        return twin

    @functools.cached_property
    def _survives_pickling(self) -> bool:
        return gym_pickling.survives_pickling(self.vector_env, self._chooser)

    @property
    def _chooser(self) -> gym_pickling.Chooser | None:
        return None if self._mask is None else self._legal_action

    def _legal_action(self, arrays: tuple[np.ndarray, ...], generator: np.random.Generator) -> Any:
        masks = np.split(arrays[-1], np.cumsum(_choice_sizes(self.action_spec))[:-1])
        return self._decode(np.array([[generator.choice(x.nonzero()[0]) for x in masks]]))[0]

    def snapshot(self) -> dict[str, Any] | None:
        """Pickle the copies, if a trial shows that they would go on alike."""
        state = (self.vector_env, self._arrays, None, self._pending_seed)
        data = gym_pickling.pickled(state) if self._survives_pickling else None
        return None if data is None else {"pickle": data}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        """Unpickle the copies, without running any code from the snapshot."""
        state = gym_pickling.unpickled(snapshot["pickle"], self.vector_env, self._chooser)
        if state is None:
            return False
        self.vector_env.close()
        self.vector_env, self._arrays, _, self._pending_seed = state
        self._ended = np.False_
        if not isinstance(self.vector_env.envs[0], PlainCopy):  # The first release saved it.
            self._adopt(self.vector_env.envs, self._arrays)
        return True

    def _adopt(self, envs: list[gymnasium.Env], observations: np.ndarray) -> None:
        copies = [self._wrap(env, row) for row, env in enumerate(envs)]
        self.vector_env = _in_this_process(copies)
        self.vector_env.env_fns = [self._maker_of(row) for row in range(self.num_envs)]
        self._arrays = (observations,)

    def draw(self) -> np.ndarray | None:
        if not (self.can_draw and isinstance(self.vector_env, SyncVectorEnv)):
            return None
        first: Any = self.vector_env.envs[0]
        first.unwrapped.render_mode = "rgb_array"  # No copy was built with a renderer.
        return first.render()

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Swap in new copies, the first of which renders in a process of its own."""
        kept, make_first = self.vector_env, self._maker_of(0, render_mode="rgb_array")
        ended = self._ended
        first = RenderingCopy(make_first, kept.single_observation_space, kept.single_action_space)
        with closing(first):
            others = [self._maker_of(row)() for row in range(1, self.num_envs)]
            try:
                self.vector_env, self._pending_seed = (
                    _in_this_process([first, *others]),
                    int(torch.randint(2**30, ())),
                )
                yield
            finally:
                self.vector_env, self._ended = kept, ended
                for env in others:
                    env.close()

    def close(self) -> None:
        self.vector_env.close()


class _Nothing(gymnasium.Env):
    action_space = spaces.Discrete(1)


def _choice_sizes(spec: Any) -> list[int]:
    return spec.nvec.flatten().tolist() if hasattr(spec, "nvec") else [int(getattr(spec, "n", 0))]


def _wrapped(make: _Maker, wrap: Callable, row: int, kwargs: dict[str, Any]) -> PlainCopy:
    return wrap(make(**kwargs), row)


def _in_this_process(envs: Sequence[gymnasium.Env]) -> SyncVectorEnv:
    return SyncVectorEnv([lambda env=env: env for env in envs], autoreset_mode="Disabled")
