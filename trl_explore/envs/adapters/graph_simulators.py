"""A batched TorchRL env, stepped and reset in a form that a graph can hold."""

import math
import random
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchrl.envs import EnvBase, TransformedEnv

from trl_explore.envs.adapters.torchrl_simulators import TorchRLSimulators
from trl_explore.envs.user.simulators import Outcome, Seen
from trl_explore.functional.masks import select
from trl_explore.functional.nested import leaves

_READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__"}
_READS |= {"__index__", "nonzero", "argwhere", "masked_select", "unique", "equal", "allclose"}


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
        everyone = torch.ones(num_envs, dtype=torch.bool, device=self.device)
        self._steps = self._steps.to(self.device)
        with torch.random.fork_rng([] if self.device.type == "cpu" else [self.device]):
            super().reset(everyone)
            first = leaves(self._states[0].filter_non_tensor_data())
            self._state = {key: value.contiguous().clone() for key, value in first.items()}
            self._try_a_step(everyone)

    def _try_a_step(self, rows: Tensor) -> None:
        env = self.envs[0]
        spec = self.action_spec.expand(self.num_envs, *self.action_spec.shape)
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
        after = self.envs[0]._step(self._packed(copies | {self._action_key: self._for_env(action)}))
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
