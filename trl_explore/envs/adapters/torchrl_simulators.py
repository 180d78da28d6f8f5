"""Copies of any TorchRL env for :class:`UserEnv`, stepped plainly or inside a graph."""

import copy
import inspect
import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchrl import data
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase, Transform, TransformedEnv

from trl_explore.envs.checks import EnvError
from trl_explore.envs.notes import Notes
from trl_explore.envs.user.actions import ActionParts
from trl_explore.envs.user.simulators import Outcome, Seen, Simulators, chosen_entries, find_entry
from trl_explore.functional.masks import select
from trl_explore.functional.nested import leaves
from trl_explore.modules import Rules
from trl_explore.modules.flat import one_hot_columns
from trl_explore.modules.specs import Path, name_of, one_hot_sizes
from trl_explore.transforms.keys import ACTION_MASK_KEY, ELAPSED_KEY, key_parts, time_limit

# TorchRL lists these beside the observations, but they are not the task's state.
_BOOKKEEPING = ("step_count", "is_init", "episode_reward", "success", "is_success", ELAPSED_KEY)
_READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__"}
_READS |= {"__index__", "nonzero", "argwhere", "masked_select", "unique", "equal", "allclose"}


class TorchRLSimulators(Simulators):
    """Copies of a single-agent ``EnvBase``, to give to ``UserEnv``.

    A class with a ``num_envs`` argument is built once, with that many. An env that is not
    batch-locked steps all copies as one batch. Any other is built once for each copy.

    Args:
        kind: the env's class.
        num_envs: how many copies.
        kwargs: the arguments of its constructor.
        transforms: functions that each return a transform to append.
        max_steps: a time limit, beside any that the env has.
        fallback_max_steps: the time limit if it has none.
        observation_keys: the entries to read, such as ``"params.g"``. By default, all tensors.
        action_mask: the entry that marks the legal actions if the env has it, or None to ignore it.

    Example:
        >>> from torchrl.envs import PendulumEnv
        >>> from trl_explore.envs import UserEnv
        >>> copies = TorchRLSimulators(PendulumEnv, 4, observation_keys=["th", "thdot"])
        >>> UserEnv(copies).rollout(3)["observation", "th"].shape
        torch.Size([4, 3, 1])
    """

    def __init__(
        self,
        kind: type[EnvBase],
        num_envs: int = 1,
        *,
        kwargs: Mapping[str, Any] | None = None,
        transforms: Sequence[Callable[[], Transform]] = (),
        max_steps: int | None = None,
        fallback_max_steps: int | None = None,
        observation_keys: Sequence[str] | None = None,
        action_mask: str | None = ACTION_MASK_KEY,
    ) -> None:
        takes_count = "num_envs" in inspect.signature(kind.__init__).parameters
        options = {**(kwargs or {}), **({"num_envs": num_envs} if takes_count else {})}

        def make() -> EnvBase:
            env = kind(**options)
            for transform in transforms:
                env = env.append_transform(transform())
            return env

        self.num_envs, self._max_steps, first = num_envs, max_steps, make()
        self._note_what_it_offers(first, observation_keys, action_mask)
        if not self.has_time_limit:
            self._max_steps = fallback_max_steps
        if first.batch_size and first.batch_size != (num_envs,):
            raise ValueError(
                f"Its batch size is {list(first.batch_size)}, but {num_envs} copies are needed. "
                "Give its constructor a num_envs argument, or leave it unbatched."
            )
        # Not a `SerialEnv`, whose partial resets fail on an env that observes text.
        self._is_serial = not first.batch_size and first.batch_locked
        self.envs = [first, *(make() for _ in range(num_envs - 1 if self._is_serial else 0))]
        self._states: list[TensorDictBase] = []
        self._steps = torch.zeros(num_envs, dtype=torch.long)
        action_device = next(iter(self._native_actions.values())).device
        self.device = torch.device(first.device or action_device or "cpu")
        self._already_reset = torch.zeros(num_envs, dtype=torch.bool)

    def _note_what_it_offers(
        self, env: EnvBase, names: Sequence[str] | None, mask_name: str | None
    ) -> None:
        base = env.base_env if isinstance(env, TransformedEnv) else env
        rewards = list(env.full_reward_spec_unbatched.values(True, True))
        is_one_reward = sum(spec.shape.numel() for spec in rewards) == 1
        if not env.action_keys or not is_one_reward or "done" not in env.done_keys:
            raise ValueError(
                f"It has the actions {env.action_keys}, the rewards {env.reward_keys} and the "
                f"flags {env.done_keys}, but an agent here takes one reward and one flag a step."
            )
        self._reward_key, self.observation_keys = env.reward_keys[0], names
        actions = env.full_action_spec_unbatched
        self._native_actions = {key_parts(key): actions[key] for key in env.action_keys}
        self.action_parts = ActionParts(
            {k: _plain_action(x) for k, x in self._native_actions.items()}
        )
        # TorchRL's mark on an env whose step gives the next episode's first observation.
        self.loses_observations = vars(env).get("_torchrl_native_autoreset", False)
        if self.loses_observations:
            self.remarks = ["It resets itself, so the bonus leaves each episode's last step out."]
        specs = {key_parts(x): y for x, y in env.full_observation_spec_unbatched.items(True, True)}
        self.left_out = {path: kind for path, x in specs.items() if (kind := _unreadable(x))}
        self._mask = find_entry(specs, mask_name)
        if self._mask is None and mask_name not in (None, ACTION_MASK_KEY):
            raise ValueError(f"The action mask {mask_name!r} is not in the observation.")
        self._mask_size = 0 if self._mask is None else specs[self._mask].shape.numel()
        self.mask_source = None if self._mask is None else f"the entry {name_of(self._mask)!r}"
        readable = [
            x for x in specs if x not in self.left_out and (names or x[-1] not in _BOOKKEEPING)
        ]
        chosen = chosen_entries(readable, self.left_out, names, self._mask)
        self.entries = {path: specs[path].to("cpu") for path in chosen}
        rules, limit = (inspect.getattr_static(base, x, None) for x in ("rules", "max_steps"))
        self.rules = rules if isinstance(rules, Rules) else None
        limits = (self._max_steps, limit, time_limit(env))
        self.time_limit = min((x for x in limits if isinstance(x, int) and x > 0), default=None)
        self.has_time_limit = any(limits)

    def seed(self, seed: int) -> None:
        for place, env in enumerate(self.envs):
            env.set_seed(seed + place)
        self._already_reset[:] = False

    def _gather(self, states: list[TensorDictBase], key: NestedKey, *shape: int) -> Tensor:
        """Return a new ``[num_envs, *shape]`` tensor, since an env may write into its own again."""
        values, rows = [state.get(key, None) for state in states], self.num_envs // len(states)
        for value in values:
            if value is None or value.numel() != rows * math.prod(shape):
                fault = "is missing" if value is None else f"has the shape {list(value.shape)}"
                raise EnvError(
                    f"{name_of(key_parts(key))!r} {fault}, but its spec has {list(shape)}."
                )
        return torch.cat([value.detach().reshape(rows, *shape) for value in values])

    def _seen(self, states: list[TensorDictBase]) -> Seen:
        entries = {path: self._gather(states, path, *x.shape) for path, x in self.entries.items()}
        if self._mask is None:
            return Seen(entries, None)
        return Seen(entries, self._gather(states, self._mask, self._mask_size).bool())

    def reset(self, rows: Tensor) -> Seen:
        self._steps[rows := rows.cpu()] = 0
        rows, self._already_reset = rows & ~self._already_reset, self._already_reset & ~rows
        env, restarted = self.envs[0], rows.nonzero().flatten().tolist()
        if self._is_serial:
            fresh = {row: self.envs[row].reset() for row in restarted}
            self._states = [
                fresh[x] if x in fresh else self._states[x] for x in range(self.num_envs)
            ]
        elif len(restarted) == self.num_envs:
            whole = env.reset() if env.batch_size else torch.stack([env.reset() for _ in restarted])
            self._states = [whole]
        elif restarted and env.batch_size:
            wanted = rows.to((state := self._states[0])["done"].device).view_as(state["done"])
            self._states = [env.reset(state.copy().set("_reset", wanted))]
        elif restarted:  # All of its state is in the TensorDict.
            self._states = [state := self._states[0].clone()]
            for row in restarted:
                state[row] = env.reset().select(*state.keys(True, True), strict=False)
        return self._seen(self._states)

    def _for_env(self, action: Tensor) -> dict[Path, Tensor]:
        parts = self.action_parts.split(action).items()
        return {key: _native_action(self._native_actions[key], x) for key, x in parts}

    def step(self, action: Tensor) -> Outcome:
        whole = TensorDict(self._for_env(action), [self.num_envs])
        earlier = self._seen(self._states).entries if self.loses_observations else {}
        actions = whole.unbind(0) if self._is_serial else [whole]
        steps = [
            env.step(state.copy().update(own))
            for env, state, own in zip(self.envs, self._states, actions, strict=True)
        ]
        self._states = [env.step_mdp(step) for env, step in zip(self.envs, steps, strict=True)]
        self._after = after = [step["next"] for step in steps]
        reward = self._gather(after, self._reward_key)
        done, terminated = (self._gather(after, x).bool() for x in ("done", "terminated"))
        self._steps += 1
        is_late = (self._steps >= (self._max_steps or math.inf)).to(done.device)
        seen, lost = self._seen(after), done if self.loses_observations else None
        if lost is not None:
            self._already_reset = lost.cpu()
            seen.entries.update({k: select(lost, earlier[k], x) for k, x in seen.entries.items()})
            for state, key in itertools.product(self._states, self.envs[0].done_keys):
                state.set(key, torch.zeros_like(state.get(key)))
        return Outcome(seen, reward.float(), terminated, (done & ~terminated) | is_late, lost)

    def seen_in(self, observation: Any, info: Mapping[str, Any], mask: Any) -> Seen:
        if not isinstance(observation, Mapping | TensorDictBase):
            raise EnvError("A TorchRL env's observation is the TensorDict of one copy's step.")
        step, twin = TensorDict(dict(observation.items())), copy.copy(self)
        if self._mask is not None and mask is not None:
            step = step.copy().set(self._mask, torch.as_tensor(mask))
        twin.num_envs = 1
        return twin._seen([step])

    def own_action(self, action: Tensor) -> Tensor | TensorDictBase:
        parts = self.own_tensors(action)
        return parts[()] if () in parts else TensorDict(parts)

    def own_tensors(self, action: Tensor) -> dict[Path, Tensor]:
        parts = self._for_env(action)
        return {path if len(parts) > 1 else (): x[0] for path, x in parts.items()}

    def infos(self) -> list[Mapping[str, Any]]:
        if not self._states or ELAPSED_KEY not in self._states[0]:
            return []
        return [{ELAPSED_KEY: gap} for gap in self._gather(self._states, ELAPSED_KEY).tolist()]

    def said(self, keys: Sequence[str]) -> Notes:
        """A TorchRL env has no ``info``, so these are entries of its step."""
        found = [x for x in keys if self._after[0].get(tuple(x.split(".")), None) is not None]
        columns = {x: [after.get(tuple(x.split("."))) for after in self._after] for x in found}
        if texts := [x for x, values in columns.items() if not isinstance(values[0], Tensor)]:
            raise EnvError(f"{texts[0]!r} is not a tensor, so it cannot be logged.")
        notes = {k: torch.stack(x).reshape(self.num_envs, -1).double() for k, x in columns.items()}
        return notes if self.has_fixed_shapes else {key: x.cpu() for key, x in notes.items()}

    def close(self) -> None:
        for env in self.envs:
            env.close(raise_if_closed=False)


def _unreadable(spec: TensorSpec) -> str | None:
    if isinstance(spec, data.NonTensor) or spec.dtype is None:
        return "not a tensor"
    if -1 in spec.shape or 0 in spec.shape:
        return "of no fixed size"
    return "complex" if spec.dtype.is_complex else None


def _sizes(spec: TensorSpec) -> list[int]:
    return one_hot_sizes(spec) * math.prod(spec.shape[:-1])


def _native_action(spec: TensorSpec, action: Tensor) -> Tensor:
    """Undo :func:`_plain_action` on ``[num_envs, ...]`` actions."""
    rows = len(action)
    if isinstance(spec, data.OneHot):
        action = one_hot_columns(action.reshape(rows, -1), _sizes(spec))
    elif isinstance(spec, data.Bounded) and not spec.dtype.is_floating_point:
        action = action.reshape(rows, -1) + spec.space.low.flatten().to(action.device)
    return action.reshape(rows, *spec.shape).to(spec.device or "cpu", spec.dtype)


def _plain_action(spec: TensorSpec) -> TensorSpec:
    """Return the action as indices, or as a vector of floats."""
    count = math.prod(spec.shape)
    if kind := _unreadable(spec):
        raise ValueError(f"Its action is {kind}.")
    if isinstance(spec, data.OneHot):
        sizes = _sizes(spec)
    elif isinstance(spec, data.MultiCategorical):
        sizes = spec.nvec.expand(spec.shape).flatten().tolist()
    elif isinstance(spec, data.Categorical):
        sizes = [2 if isinstance(spec, data.Binary) else int(spec.n)] * count
    elif spec.dtype.is_floating_point:
        if not isinstance(spec, data.Bounded):
            return data.Bounded(-torch.inf, torch.inf, (count,))
        low, high = (x.flatten().float().cpu() for x in (spec.space.low, spec.space.high))
        return data.Bounded(low, high, (count,))
    elif isinstance(spec, data.Bounded):
        sizes = (spec.space.high - spec.space.low + 1).flatten().tolist()
    else:
        raise ValueError("Its actions are integers without bounds. Declare them as Categorical.")
    return data.Categorical(sizes[0]) if len(sizes) == 1 else data.MultiCategorical(sizes)


class GraphSimulators(TorchRLSimulators):
    """A :class:`TorchRLSimulators` whose env joins the graph of a ``GraphCollector``.

    It calls the env's ``_step`` and ``_reset`` directly. It calls ``_reset`` after every step, with
    the mask ``"_reset"``, and keeps the rows that the mask marks. A trial step raises
    ``ValueError`` if the env reads a tensor's value, assigns to an attribute, or samples from
    anything but torch's global generator. The trial cannot see a branch that it does not take, or
    state in other objects.

    Args:
        kind: the env's class. It takes ``num_envs``, or is not batch-locked.
        num_envs: how many copies.
        **options: the other arguments of :class:`TorchRLSimulators`, except ``transforms``.
    """

    has_fixed_shapes = True

    def __init__(self, kind: type[EnvBase], num_envs: int = 1, **options: Any) -> None:
        super().__init__(kind, num_envs, **options)
        env = self.envs[0]
        if self._is_serial or isinstance(env, TransformedEnv):
            fault = "it is not batched" if self._is_serial else "it has transforms"
            raise ValueError(_refusal(fault))
        if self.loses_observations:
            raise ValueError(_refusal("it resets itself"))
        everyone = torch.ones(num_envs, dtype=torch.bool, device=self.device)
        self._steps = self._steps.to(self.device)
        with torch.random.fork_rng([] if self.device.type == "cpu" else [self.device]):
            super().reset(everyone)
            first = leaves(self._states[0].filter_non_tensor_data())
            self._state = {key: value.contiguous().clone() for key, value in first.items()}
            self._try_a_step(everyone)

    def _try_a_step(self, rows: Tensor) -> None:
        env = self.envs[0]
        spec = self.action_parts.spec.expand(self.num_envs, *self.action_parts.spec.shape)
        action, before, generators = spec.zero().to(self.device), _attributes(env), _generators()
        with _Trial(is_on_a_cpu=self.device.type == "cpu"):
            self.step(action)
            self.reset(rows)
        for name, value in _attributes(env).items():
            if value is not before.get(name):
                hint = "Keep its state in tensors, and change them in place."
                raise ValueError(f"{_refusal(f'it assigns to self.{name}')} {hint}")
        if _generators() != generators:
            raise ValueError(_refusal("it samples from Python's or NumPy's generator"))

    def _packed(self, entries: dict[Any, Tensor]) -> TensorDictBase:
        return TensorDict(entries, [self.num_envs], self.envs[0].device)

    def reset(self, rows: Tensor) -> Seen:
        rows = rows.to(self.device)
        asked = self._packed({"_reset": rows.view_as(self._state["done"])})
        fresh = leaves(self.envs[0]._reset(asked).filter_non_tensor_data())
        self._keep({key: select(rows, x, old) for key, x, old in self._beside_the_state(fresh)})
        self._steps.mul_(~rows)
        return self._seen([self._packed(self._state)])

    def step(self, action: Tensor) -> Outcome:
        copies = {key: value.clone() for key, value in self._state.items()}
        after = self.envs[0]._step(self._packed(copies | self._for_env(action)))
        given = leaves(after.filter_non_tensor_data())
        self._keep({key: value.clone() for key, value, _ in self._beside_the_state(given)})
        self._after = self._states = [after]
        never = torch.zeros_like(self._steps, dtype=torch.bool)
        done, terminated, truncated = (
            self._gather([after], name).bool() if name in given else never
            for name in ("done", "terminated", "truncated")
        )
        if "terminated" not in given:  # As TorchRL completes the flags.
            terminated = done & ~truncated
        is_late = self._steps.add_(1) >= (self._max_steps or math.inf)
        reward = self._gather([after], self._reward_key).float()
        truncated = ((done | truncated) & ~terminated) | is_late
        return Outcome(self._seen([after]), reward, terminated, truncated)

    def _beside_the_state(self, given: dict[Any, Tensor]) -> list[tuple[Any, Tensor, Tensor]]:
        flags = self.envs[0].done_keys  # The env is only ever handed steps that have not ended.
        shared = [key for key in self._state if key in given and key not in flags]
        return [(key, given[key].reshape_as(self._state[key]), self._state[key]) for key in shared]

    def _keep(self, values: dict[Any, Tensor]) -> None:
        for key, value in values.items():
            self._state[key].copy_(value.detach())


class _Trial(TorchFunctionMode):
    """Refuse what a graph cannot hold."""

    def __init__(self, *, is_on_a_cpu: bool) -> None:
        super().__init__()
        self._is_on_a_cpu = is_on_a_cpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _READS:
            raise ValueError(_refusal(f"it reads a tensor's values, with {name}"))
        if name in ("__getitem__", "__setitem__") and _has_a_mask(args[1]):
            raise ValueError(f"{_refusal('it indexes with a mask')} Use torch.where.")
        if kwargs.get("generator") is not None:
            raise ValueError(_refusal("it samples from a generator of its own"))
        if name in ("tensor", "new_tensor") and not self._is_on_a_cpu:
            raise ValueError(_refusal(f"it sends values to the GPU, with {name}"))
        return func(*args, **kwargs)


def _has_a_mask(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, Tensor) and part.dtype == torch.bool for part in parts)


def _attributes(env: EnvBase) -> dict[str, Any]:
    return vars(env) | dict(env.named_buffers())


def _generators() -> Any:
    return random.getstate(), str(np.random.get_state())


def _refusal(fault: str) -> str:
    return f"This env cannot step inside a graph, because {fault}."
