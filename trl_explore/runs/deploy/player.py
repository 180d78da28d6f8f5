"""Playing an agent in an env that runs elsewhere: step by step, or attached to that env."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import Compose, EnvBase, GymWrapper, Transform

from trl_explore.envs import EnvError, GymSimulators, MiniGrid, TaskBatch, UserEnv
from trl_explore.envs.batched import SpecsOnly
from trl_explore.modules import GapChooser
from trl_explore.runs.errors import RunError
from trl_explore.transforms import IntrinsicReward, MixRewards
from trl_explore.transforms.keys import ACTION_MASK_KEY, ELAPSED_KEY


def base_of(env: EnvBase) -> Any:
    return getattr(env, "base_env", env)


def transforms_of(env: EnvBase) -> list[Transform]:
    """Return copies of an env's transforms that share their weights, for another env."""
    own: Any = getattr(env, "transform", [])
    is_lone = isinstance(own, Transform) and not isinstance(own, Compose)
    return [transform.clone() for transform in ([own] if is_lone else own)]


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
        if not any(isinstance(x, MixRewards) for x in transforms):  # No policy reads a bonus then.
            transforms = [x for x in transforms if not isinstance(x, IntrinsicReward)]
        # As plain attributes, so that an exported file holds nothing of them.
        vars(self).update(_base=base, source=_chosen(base, task))
        self.policy, self._task = policy, task or next(iter(getattr(base, "tasks", [""])))
        specs = base.full_observation_spec_unbatched
        self.is_timed, spec = ELAPSED_KEY in specs.keys(), specs["observation"]  # noqa: SIM118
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
        return self.transform._reset(step.empty(), step)

    def later(
        self, last: TensorDictBase, values: dict[str, Tensor], reward: Tensor, elapsed: Tensor
    ) -> TensorDictBase:
        """Return it at a later step, where ``last`` is the policy's previous output."""
        step = self._step_of(values, elapsed)
        step["reward"] = reward.view(1, 1).to(step.device)
        if (preset := last.get("next", None)) is not None:
            step = preset.copy().update(step)
        return self.transform._step(last, step)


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


class Player:
    """What :meth:`Agent.act` does. It remembers the last step of the episode."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self.last: TensorDictBase | None = None

    @torch.no_grad()
    def act(self, observation: Any, reward: Any, info: Mapping[str, Any], mask: Any) -> Any:
        stepper, source = self.stepper, self.stepper.source
        if isinstance(source, UserEnv):
            try:
                values = source.read(source.simulators.seen_in(observation, info, mask))
            except EnvError as error:  # Its place in the agent's own env would mislead.
                raise type(error)(re.sub(r"^Env 0[^:]*:", "act():", str(error))) from None
        else:
            values = {"observation": _as_our_env_gives(source, observation)}
        if self.last is None:
            step = stepper.first(values)
        else:
            step = stepper.later(self.last, values, self._reward(reward), self._elapsed(info))
        self.last = stepper.policy(step)
        action = self.last["action"]
        if isinstance(source, UserEnv):
            return source.simulators.own_action(source.actions.for_env(action))
        return action.item() if action.ndim == 1 else action[0].cpu().numpy().copy()

    def _reward(self, reward: Any) -> Tensor:
        if reward is None and "prev_reward" in self.stepper.policy.in_keys:
            raise EnvError("This agent reads the last reward: call act(observation, reward).")
        return _number("the reward", 0.0 if reward is None else reward)

    def _elapsed(self, info: Mapping[str, Any]) -> Tensor:
        is_needed = self.stepper.is_timed and not isinstance(self.stepper.source, UserEnv)
        if is_needed and ELAPSED_KEY not in info:
            raise EnvError("act(): this task's steps differ in length, so pass info['elapsed'].")
        return _number("info['elapsed']", info.get(ELAPSED_KEY, 1) if self.stepper.is_timed else 1)


def _number(name: str, value: Any) -> Tensor:
    try:
        number = float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not math.isfinite(number):
        raise EnvError(f"act(): {name} is {value!r:.80}, but it must be one finite number.")
    return torch.tensor(number)


def _as_our_env_gives(env: Any, observation: Any) -> Tensor:
    spec = env.full_observation_spec_unbatched["observation"]
    if isinstance(env, MiniGrid) and isinstance(observation, Mapping):
        observation = observation["image"]
    given = np.array(observation.cpu() if isinstance(observation, Tensor) else observation)
    sides = tuple(side for side in spec.shape if side != 1)
    if given.dtype.kind not in "biuf" or given.squeeze().shape != sides:
        raise EnvError(
            f"act(): the observation is {list(given.shape)} of {given.dtype}, but this agent takes "
            f"{list(spec.shape)} of {spec.dtype}, as one copy of {type(env).__name__} gives."
        )
    value = torch.from_numpy(given).reshape(1, *spec.shape)
    cast = value.to(spec.dtype)
    if not value.isfinite().all() or not (cast.is_floating_point() or (cast == value).all()):
        raise EnvError(f"act(): the observation has values that are not finite {spec.dtype}.")
    return cast


def attach_to_any(own: EnvBase, append: Callable[[EnvBase], EnvBase], other: Any) -> EnvBase:
    """Call ``append`` on an env with the agent's specs. Convert a Gymnasium env that has others."""
    base = base_of(own)
    reads_gym = isinstance(getattr(base, "simulators", None), GymSimulators)
    if isinstance(other, EnvBase) and not (reads_gym and _needs_converting(other, base)):
        return append(other)
    raw = other._env if isinstance(other, GymWrapper) else other
    if not (reads_gym and isinstance(raw, gymnasium.Env)):
        takes = "one Gymnasium env, one GymEnv without transforms, or " if reads_gym else ""
        raise ValueError(
            f"attach takes {takes}a TorchRL env with the specs of agent.env, but got "
            f"{type(other).__name__}. For any other, call agent.act."
        )
    env, transforms = base.around(base.simulators.around(raw)), transforms_of(own)
    return env.append_transform(Compose(*transforms)) if transforms else env


def _needs_converting(other: EnvBase, base: Any) -> bool:
    def layout(env: EnvBase) -> list[Any]:
        specs, action = env.full_observation_spec_unbatched, env.action_spec_unbatched
        shapes = {key: spec.shape for key, spec in specs.items(True, True)}
        seen = [shapes.get(key) for key in keys]
        bounds = [getattr(action.space, side, None) for side in ("low", "high")]
        return [seen, action.shape, [x if x is None else x.tolist() for x in bounds]]

    keys = list(base.full_observation_spec_unbatched.keys(True, True))
    # `GymEnv` leaves the values as the env gives them, even where the shapes agree.
    is_shifted = any(np.any(start) for start in base.simulators.starts.values())
    differs = is_shifted or base.observations.converts
    return layout(other) != layout(base) or (isinstance(other, GymWrapper) and differs)
