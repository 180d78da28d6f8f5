"""Copies of any TorchRL env, for :class:`UserEnv`."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl import data
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase, SerialEnv, StepCounter, Transform

from trl_explore.envs.errors import EnvError
from trl_explore.envs.user.simulators import Outcome, Seen, Simulators, chosen_entries
from trl_explore.modules import Rules
from trl_explore.modules.encoders import one_hot_columns
from trl_explore.modules.specs import Path, name_of
from trl_explore.transforms.keys import ACTION_MASK_KEY, ELAPSED_KEY, key_parts

# TorchRL lists these beside the observations, but they are not the task's state.
_BOOKKEEPING = ("step_count", "is_init", "episode_reward", ELAPSED_KEY)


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

        self.num_envs, self._max_steps, self.env = num_envs, max_steps, make()
        self._note_what_it_offers(observation_keys, action_mask)
        if not self.has_time_limit:
            self._max_steps = fallback_max_steps
        self._is_stateless = not self.env.batch_size and not self.env.batch_locked
        if not self.env.batch_size and not self._is_stateless:
            self.env.close(raise_if_closed=False)
            self.env = SerialEnv(num_envs, make)
        elif self.env.batch_size and self.env.batch_size != (num_envs,):
            raise ValueError(
                f"Its batch size is {list(self.env.batch_size)}, but {num_envs} copies are needed. "
                "Give its constructor a num_envs argument, or leave it unbatched."
            )
        self._state: TensorDictBase | None = None
        self._steps = torch.zeros(num_envs, dtype=torch.long)

    def _note_what_it_offers(self, names: Sequence[str] | None, mask_name: str | None) -> None:
        env, base = self.env, getattr(self.env, "base_env", self.env)
        rewards = list(env.full_reward_spec_unbatched.values(True, True))
        is_one_reward = sum(spec.shape.numel() for spec in rewards) == 1
        if len(env.action_keys) != 1 or not is_one_reward or "done" not in env.done_keys:
            raise ValueError(
                f"It has the actions {env.action_keys}, the rewards {env.reward_keys} and the "
                f"flags {env.done_keys}, but an agent here takes one action and one reward a step."
            )
        self._action_key, self._reward_key = env.action_keys[0], env.reward_keys[0]
        self._native_action = env.full_action_spec_unbatched[self._action_key]
        self.action_spec = _plain_action(self._native_action)
        specs = {key_parts(x): y for x, y in env.full_observation_spec_unbatched.items(True, True)}
        self.left_out = {path: kind for path, x in specs.items() if (kind := _unreadable(x))}
        self._mask = next((x for x in specs if mask_name in (name_of(x), x[-1])), None)
        if self._mask is None and mask_name not in (None, ACTION_MASK_KEY):
            raise ValueError(f"The action mask {mask_name!r} is not in the observation.")
        self.mask_source = None if self._mask is None else f"the entry {name_of(self._mask)!r}"
        readable = [
            x for x in specs if x not in self.left_out and (names or x[-1] not in _BOOKKEEPING)
        ]
        chosen = chosen_entries(readable, self.left_out, names, self._mask)
        self.entries = {path: specs[path].to("cpu") for path in chosen}
        rules, limit = (inspect.getattr_static(base, x, None) for x in ("rules", "max_steps"))
        self.rules = rules if isinstance(rules, Rules) else None
        self.has_time_limit = bool(self._max_steps or limit) or any(
            isinstance(x, StepCounter) and x.max_steps for x in env.modules()
        )

    def seed(self, seed: int) -> None:
        self.env.set_seed(seed)

    def _seen(self, state: TensorDictBase) -> Seen:
        entries = {
            path: self._entry(state, path, spec.shape) for path, spec in self.entries.items()
        }
        mask = None if self._mask is None else state[self._mask].reshape(self.num_envs, -1).bool()
        return Seen(entries, mask)

    def _entry(self, state: TensorDictBase, path: Path, shape: torch.Size) -> Tensor:
        value = state.get(path, None)
        if value is None or value.numel() != self.num_envs * math.prod(shape):
            fault = "is missing" if value is None else f"has the shape {list(value.shape[1:])}"
            raise EnvError(
                f"The observation's {name_of(path)!r} {fault}, but its spec has {list(shape)}."
            )
        return value.reshape(self.num_envs, *shape).clone()  # The env may write into it again.

    def reset(self, rows: Tensor) -> Seen:
        self._steps[rows.cpu()] = 0
        state = self._state
        if state is None or rows.all():
            fresh = range(self.num_envs)
            state = (
                torch.stack([self.env.reset() for _ in fresh])
                if self._is_stateless
                else self.env.reset()
            )
        elif self._is_stateless:
            state = state.clone()
            for row in rows.nonzero().flatten().tolist():
                first = self.env.reset()
                state[row] = first.select(*state.keys(True, True), strict=False)
        elif rows.any():
            wanted = rows.to(state["done"].device).view_as(state["done"])
            state = self.env.reset(state.copy().set("_reset", wanted))
        self._state = state
        return self._seen(state)

    def step(self, action: Tensor) -> Outcome:
        assert self._state is not None, "reset() comes first."
        spec = self._native_action
        if isinstance(spec, data.OneHot):
            action = one_hot_columns(action.reshape(self.num_envs, -1), _sizes(spec))
        elif isinstance(spec, data.Bounded) and not spec.dtype.is_floating_point:
            action = action.reshape(self.num_envs, -1) + spec.space.low.flatten().to(action.device)
        action = action.reshape(self.num_envs, *spec.shape).to(spec.device or "cpu", spec.dtype)
        step = self.env.step(self._state.copy().set(self._action_key, action))
        self._state, after = self.env.step_mdp(step), step["next"]
        done = after["done"].flatten().clone()
        terminated = after.get("terminated", after["done"]).flatten().clone()
        self._steps += 1
        is_late = (self._steps >= (self._max_steps or math.inf)).to(done.device)
        reward = after[self._reward_key].flatten().float().clone()
        return Outcome(self._seen(after), reward, terminated, (done & ~terminated) | is_late)

    def infos(self) -> list[Mapping[str, Any]]:
        gaps = None if self._state is None else self._state.get(ELAPSED_KEY, None)
        return [] if gaps is None else [{ELAPSED_KEY: gap} for gap in gaps.flatten().tolist()]

    def close(self) -> None:
        self.env.close(raise_if_closed=False)


def _unreadable(spec: TensorSpec) -> str | None:
    if isinstance(spec, data.NonTensor) or spec.dtype is None:
        return "not a tensor"
    if -1 in spec.shape or 0 in spec.shape:
        return "of no fixed size"
    return "complex" if spec.dtype.is_complex else None


def _sizes(spec: TensorSpec) -> list[int]:
    return [int(n) for n in getattr(spec, "nvec", None) or [spec.n]] * math.prod(spec.shape[:-1])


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
