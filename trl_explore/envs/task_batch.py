"""Several tasks as one batch of envs."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, TensorSpec, Unbounded

from trl_explore.envs.batched import BatchedEnv
from trl_explore.modules.encoders import is_image


class TaskBatch(BatchedEnv):
    """Step several tasks together. Row ``i`` plays task ``i % len(tasks)``, which ``"task"`` gives.

    Observations that differ in shape or dtype become float vectors, padded with zeros to the
    widest. There are as many actions as the largest task has. One that a row's task lacks is an
    error, and random actions avoid them.

    Args:
        tasks: this library's envs by name, without transforms, with discrete actions and equal
            ``num_envs``. Pictures can only join pictures of the same shape.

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
        self._extras.remove("observation")
        self._add_observations(task=Categorical(len(envs)), **{x: first[x] for x in self._extras})

    def _merged(self, parts: list[Any], keys: list[str]) -> dict[str, Tensor]:
        columns = {key: [part[key] for part in parts] for key in ["observation", *keys]}
        if self._width is not None:
            vectors = [x.reshape(len(x), -1).float() for x in columns["observation"]]
            columns["observation"] = [
                torch.nn.functional.pad(x, (0, self._width - x.shape[1])) for x in vectors
            ]
        merged = {key: torch.stack(column, 1).flatten(0, 1) for key, column in columns.items()}
        return merged | {"task": self._task}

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
        if (active := tensordict.get("_step", None)) is not None and not active.all():
            raise NotImplementedError("All tasks step together: use break_when_any_done=False.")
        action = tensordict.get("action")
        if (lacking := action >= self._limits).any():
            row = int(lacking.nonzero()[0])
            name = list(self.tasks)[row % len(self.tasks)]
            raise ValueError(f"{name} has {self._limits[row]} actions, and so no {action[row]}.")
        parts = [env._step({"action": own}) for env, own in self._by_task(action)]
        keys = [*self._extras, "reward", "done", "terminated", "truncated"]
        return TensorDict(self._merged(parts, keys), self.batch_size, self.device)

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        action = (torch.rand(self.num_envs, device=self.device) * self._limits).long()
        empty = TensorDict({}, self.batch_size, self.device)
        return (empty if tensordict is None else tensordict).set("action", action)

    def _set_seed(self, seed: int | None) -> None:
        for place, env in enumerate(self.tasks.values()):
            env._set_seed(None if seed is None else seed * len(self.tasks) % 2**62 + place)

    def snapshot(self) -> dict[str, Any] | None:
        parts = [env.snapshot() for env in self.tasks.values()]
        return None if any(part is None for part in parts) else {"tasks": parts}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        return all(map(lambda env, part: env.restore(part), self.tasks.values(), snapshot["tasks"]))

    def draw(self) -> np.ndarray | None:
        return next(iter(self.tasks.values())).draw()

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
    differing = [
        (name, x) for name, x in others if (x.shape, x.dtype) != (first.shape, first.dtype)
    ]
    for name, spec in differing:
        if is_image(first.shape) or is_image(spec.shape):
            raise ValueError(
                f"{first_name} observes {list(first.shape)} {first.dtype} and {name} "
                f"{list(spec.shape)} {spec.dtype}, so they cannot share one network: pictures must "
                "all be alike, and cannot mix with vectors."
            )
    if differing:
        return Unbounded(max(math.prod(spec.shape) for spec in specs.values())), True
    return Unbounded(first.shape, dtype=first.dtype), False
