"""Playing one episode at a time, on plain observations."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_explore.envs import EnvError, MiniGrid, UserEnv
from trl_explore.runs.deploy.stepper import Stepper
from trl_explore.transforms.keys import ELAPSED_KEY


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
