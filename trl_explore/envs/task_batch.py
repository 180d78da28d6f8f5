"""Several tasks as one batch of envs."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Categorical, Composite, TensorSpec, Unbounded

from trl_explore.envs.batched import BatchedEnv
from trl_explore.envs.notes import Notes, stacked
from trl_explore.envs.user.actions import random_legal_action
from trl_explore.modules.specs import ImageSpec, entries_of, is_image_spec
from trl_explore.transforms.keys import ACTION_MASK_KEY, action_mask_key


class TaskBatch(BatchedEnv):
    """Step several tasks together. Row ``i`` plays task ``i % len(tasks)``, which ``"task"`` gives.

    Observations that differ in shape or dtype become float vectors, padded with zeros to the
    widest. There are as many actions as the largest task has. One that a row's task lacks is an
    error, and random actions avoid them. If any task has an ``"action_mask"``, the batch has one.

    Args:
        tasks: this library's envs by name, without transforms, with discrete actions and equal
            ``num_envs``. Images can only join images of the same shape, and composite observations
            only those with the same entries.

    Attributes:
        num_actions: each task's number of actions.

    Example:
        >>> from trl_explore.envs import GymVectorEnv
        >>> ids = ("CartPole-v1", "Acrobot-v1")
        >>> env = TaskBatch({name: GymVectorEnv.from_id(name, num_envs=2) for name in ids})
        >>> start = env.reset()
        >>> start["observation"].shape, start["task"]
        (torch.Size([4, 6]), tensor([0, 1, 0, 1]))
    """

    def __init__(self, tasks: Mapping[str, BatchedEnv]) -> None:
        envs = list(tasks.values())
        if not all(isinstance(env, BatchedEnv) for env in envs):
            raise ValueError("Each task must be one of trl_explore.envs, without transforms.")
        if len(sizes := {env.num_envs for env in envs}) != 1:
            raise ValueError(f"Expected tasks with equal num_envs, got {sorted(sizes)}.")
        counts = [_num_actions(name, env) for name, env in tasks.items()]
        spec, is_padded = _joint_spec(tasks)
        super().__init__(len(envs) * sizes.pop(), spec, Categorical(max(counts)), envs[0].device)
        self.tasks, self.num_actions = dict(tasks), counts
        self.frames_per_step = envs[0].frames_per_step
        self._width = spec.shape[0] if is_padded else None
        self._task = torch.arange(self.num_envs, device=self.device) % len(envs)
        self._limits = torch.tensor(counts, device=self.device)[self._task]
        first, *others = (env.full_observation_spec_unbatched for env in envs)
        # Such as Atari's "game_over".
        self._extras = [key for key in first.keys() if all(key in x.keys() for x in others)]  # noqa: SIM118
        self._extras = [key for key in self._extras if key not in ("observation", ACTION_MASK_KEY)]
        self._is_masked, self.draws_apart = any(map(action_mask_key, envs)), envs[0].draws_apart
        if self._is_masked:
            self._add_observations(**{ACTION_MASK_KEY: Binary(max(counts), dtype=torch.bool)})
        self._add_observations(task=Categorical(len(envs)), **{x: first[x] for x in self._extras})

    def _merged(self, parts: list[Any], keys: list[str]) -> dict[str, Tensor]:
        columns = {key: [part[key] for part in parts] for key in ["observation", *keys]}
        if self._width is not None:
            columns["observation"] = list(map(self._padded, columns["observation"]))
        if self._is_masked:
            columns[ACTION_MASK_KEY] = list(map(self._padded_mask, parts, self.num_actions))
        merged = {key: torch.stack(column, 1).flatten(0, 1) for key, column in columns.items()}
        return merged | {"task": self._task}

    def as_in_the_batch(self, task: str, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return what one copy of a task shows, as this batch would show it."""
        place, values = list(self.tasks).index(task), dict(values)
        if self._is_masked:
            values[ACTION_MASK_KEY] = self._padded_mask(values, self.num_actions[place])
        if self._width is not None:
            values["observation"] = self._padded(values["observation"])
        return values | {"task": torch.full((1,), place, device=self.device)}

    def _padded(self, observations: Tensor) -> Tensor:
        vectors = observations.reshape(len(observations), -1).float()
        return torch.nn.functional.pad(vectors, (0, (self._width or 0) - vectors.shape[1]))

    def _padded_mask(self, part: Any, count: int) -> Tensor:
        mask = part.get(ACTION_MASK_KEY, None)
        if mask is None:
            mask = torch.ones(len(part["observation"]), count, dtype=torch.bool, device=self.device)
        return torch.nn.functional.pad(mask, (0, max(self.num_actions) - count))

    def _by_task(self, values: Tensor) -> list[tuple[BatchedEnv, Tensor]]:
        return list(zip(self.tasks.values(), values.view(-1, len(self.tasks)).T, strict=True))

    def _reset(self, tensordict: TensorDictBase | None = None, **options: object) -> TensorDictBase:
        if tensordict is None or tensordict.get("_reset", None) is None:
            parts = [env._reset() for env in self.tasks.values()]
            keys = [*self._extras, "done", "terminated", "truncated"]
            return TensorDict(self._merged(parts, keys), self.batch_size, self.device)
        return super()._reset(tensordict, **options)

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        return self._merged([env._restart(own) for env, own in self._by_task(rows)], self._extras)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        action = self._action_of_all(tensordict)
        if (lacking := action >= self._limits).any():
            row = int(lacking.nonzero()[0])
            name = list(self.tasks)[row % len(self.tasks)]
            raise ValueError(f"{name} has {self._limits[row]} actions, and so no {action[row]}.")
        parts = [env._step({"action": own}) for env, own in self._by_task(action)]
        keys = [*self._extras, "reward", "done", "terminated", "truncated"]
        return TensorDict(self._merged(parts, keys), self.batch_size, self.device)

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        if self._is_masked and tensordict is not None:
            spec = self.action_spec_unbatched
            return tensordict.set("action", random_legal_action(tensordict[ACTION_MASK_KEY], spec))
        action = (torch.rand(self.num_envs, device=self.device) * self._limits).long()
        empty = TensorDict({}, self.batch_size, self.device)
        return (empty if tensordict is None else tensordict).set("action", action)

    def _set_seed(self, seed: int | None) -> None:
        for place, env in enumerate(self.tasks.values()):
            env._set_seed(None if seed is None else seed * len(self.tasks) % 2**62 + place)

    def said(self, keys: Sequence[str]) -> Notes:
        parts = stacked([env.said(keys) for env in self.tasks.values()], 1)
        return {key: values.flatten(0, 1) for key, values in parts.items()}

    def snapshot(self) -> dict[str, Any] | None:
        parts = [env.snapshot() for env in self.tasks.values()]
        return None if any(part is None for part in parts) else {"tasks": parts}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        return all(map(lambda env, part: env.restore(part), self.tasks.values(), snapshot["tasks"]))

    def draw(self) -> np.ndarray | None:
        return next(iter(self.tasks.values())).draw()

    def drawing(self) -> AbstractContextManager:
        return next(iter(self.tasks.values())).drawing()

    def close(self, *, raise_if_closed: bool = True) -> None:
        for env in self.tasks.values():
            env.close(raise_if_closed=False)
        super().close(raise_if_closed=raise_if_closed)


def _num_actions(name: str, env: BatchedEnv) -> int:
    spec = env.action_spec_unbatched
    if not isinstance(spec, Categorical) or spec.shape:
        raise ValueError(
            f"{name} takes {spec.dtype} actions of shape {list(spec.shape)}, but each task needs "
            "one discrete action, of shape []."
        )
    return int(spec.n)


def _joint_spec(tasks: Mapping[str, BatchedEnv]) -> tuple[TensorSpec, bool]:
    """Return the spec that holds any task's observation, and whether that takes padding."""
    specs = {name: x.full_observation_spec_unbatched["observation"] for name, x in tasks.items()}
    (first_name, first), *others = specs.items()
    differing = [(name, x) for name, x in others if _layout(x) != _layout(first)]
    for name, spec in differing:
        if any(is_image_spec(x) or isinstance(x, Composite) for x in (first, spec)):
            raise ValueError(
                f"{first_name} observes {_layout(first)} and {name} {_layout(spec)}, so they "
                "cannot share one network: images must all be alike, and cannot mix with vectors."
            )
    if differing:
        return Unbounded(max(math.prod(spec.shape) for spec in specs.values())), True
    if isinstance(first, Composite | ImageSpec):
        return first.clone(), False
    return Unbounded(first.shape, dtype=first.dtype), False


def _layout(spec: TensorSpec) -> str:
    entries = entries_of(spec).items()
    return ", ".join(f"{'.'.join(path)} {list(x.shape)} {x.dtype}".strip() for path, x in entries)
