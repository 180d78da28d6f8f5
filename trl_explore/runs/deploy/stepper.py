"""An agent's step for one env that runs elsewhere, from tensors to tensors."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import CatFrames, Compose, EnvBase, Transform

from trl_explore.envs import TaskBatch
from trl_explore.envs.batched import SpecsOnly
from trl_explore.modules import GapChooser
from trl_explore.runs.errors import RunError
from trl_explore.transforms.keys import ACTION_MASK_KEY, ELAPSED_KEY


def base_of(env: EnvBase) -> Any:
    return getattr(env, "base_env", env)


def transforms_of(env: EnvBase) -> list[Transform]:
    """Return copies of an env's transforms that share their weights, for another env."""
    own = getattr(env, "transform", [])
    return [
        CatFrames(x.N, x.dim, x.in_keys) if isinstance(x, CatFrames) else x.clone()
        for x in ([own] if isinstance(own, Transform) and not isinstance(own, Compose) else own)
    ]


class Stepper(nn.Module):
    """Apply an agent's transforms and policy to a batch of one. It keeps no state itself.

    Args:
        policy: the agent's.
        env: the agent's, which is only looked at.
        task: which task of a ``TaskBatch``.

    Attributes:
        source: the env, or that task's, without transforms.
        is_timed: whether it is told how long each step took.
    """

    source: Any
    _base: Any
    _shell: Any

    def __init__(self, policy: Any, env: EnvBase, task: str | None) -> None:
        super().__init__()
        if not next(policy.parameters(), torch.empty(0)).numel():
            raise RunError("This run has no trained policy, since it plays at random.")
        if any(isinstance(module, GapChooser) for module in policy.modules()):
            raise RunError("This agent also chooses when to act next: add eval.gaps=env.")
        base, transforms = base_of(env), transforms_of(env)
        # As plain attributes, so that an exported file holds nothing of them.
        vars(self).update(_base=base, source=_chosen(base, task))
        self.policy, self._task = policy, task or next(iter(getattr(base, "tasks", [""])))
        specs = base.full_observation_spec_unbatched
        self.is_timed, spec = ELAPSED_KEY in specs.keys(), specs["observation"]  # noqa: SIM118
        # `CatFrames` would keep the frames in a buffer, and not in the state.
        self._frames = transforms.pop(0).N if _stacks_frames(transforms) else 1
        if self._frames > 1:
            spec = env.full_observation_spec_unbatched["observation"]
        shell = SpecsOnly(1, spec, base.action_spec_unbatched, base.device)
        passed_on = (ACTION_MASK_KEY, ELAPSED_KEY, "task")
        shell._add_observations(**{key: x for key, x in specs.items() if key in passed_on})
        vars(self)["_shell"] = shell.append_transform(Compose(*transforms))
        self.transform = self._shell.transform

    def _step_of(self, values: dict[str, Tensor], elapsed: Tensor) -> TensorDictBase:
        if isinstance(self._base, TaskBatch):
            values = self._base.as_in_the_batch(self._task, values)
        never = torch.zeros(1, 1, dtype=torch.bool)
        values = values | dict.fromkeys(("done", "terminated", "truncated"), never)
        values |= {ELAPSED_KEY: elapsed.view(1, 1)} if self.is_timed else {}
        return TensorDict(values, [1], self._base.device)

    def first(self, values: dict[str, Tensor]) -> TensorDictBase:
        """Return the policy's input at an episode's start, from what the env shows."""
        step = self._step_of(values, torch.zeros(()))
        if self._frames > 1:
            step["observation"] = step["observation"].repeat(1, self._frames, 1, 1)
        return self.transform._reset(step.empty(), step)

    def later(
        self, last: TensorDictBase, values: dict[str, Tensor], reward: Tensor, elapsed: Tensor
    ) -> TensorDictBase:
        """Return it at a later step, where ``last`` is the policy's previous output."""
        step = self._step_of(values, elapsed)
        step["reward"] = reward.view(1, 1).to(step.device)
        if self._frames > 1:
            newest = step["observation"]
            step["observation"] = torch.cat([last["observation"][:, newest.shape[1] :], newest], 1)
        if (preset := last.get("next", None)) is not None:
            step = preset.copy().update(step)
        return self.transform._step(last, step)


def _stacks_frames(transforms: list[Transform]) -> bool:
    return bool(transforms) and isinstance(transforms[0], CatFrames)


def _chosen(base: Any, task: str | None) -> Any:
    if not isinstance(base, TaskBatch):
        if task is not None:
            raise RunError(f"This agent has one task, so it cannot be given the task {task!r}.")
        return base
    if task is None and len(base.tasks) == 1:
        return next(iter(base.tasks.values()))
    if task not in base.tasks:
        raise RunError(f"This agent has several tasks, so name one: {', '.join(base.tasks)}.")
    return base.tasks[task]
