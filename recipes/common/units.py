"""Standardising observations and scaling rewards, with first statistics from random play."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase, Transform, TransformedEnv

from trl_explore.envs import FrameStack
from trl_explore.envs.user.actions import random_action, random_legal_action
from trl_explore.envs.user.observations import as_key
from trl_explore.functional import running_returns
from trl_explore.functional.nested import Observation, entry_at
from trl_explore.modules import ConvEncoder, JoinedEncoder
from trl_explore.modules.specs import Path, entries_of, name_of, parts_named
from trl_explore.modules.standardizer import entries_with_units
from trl_explore.recipes.common.settings import (
    as_setting_error,
    names_in,
)
from trl_explore.runs import Accelerator
from trl_explore.transforms import NormalizedEncoder, ObservationView, RewardScale
from trl_explore.transforms.keys import action_mask_key


def random_policy(env: EnvBase) -> TensorDictModule:
    if (key := action_mask_key(env)) is not None:
        sample = functools.partial(random_legal_action, spec=env.action_spec_unbatched)
        return TensorDictModule(sample, in_keys=[key], out_keys=["action"])
    sample_any = functools.partial(random_action, env.action_spec)
    return TensorDictModule(sample_any, in_keys=[], out_keys=["action"])


def random_play(env: EnvBase) -> TensorDictBase:
    """Return enough steps to take the mean and spread of observations from."""
    return env.rollout(math.ceil(1024 / env.batch_size[0]), break_when_any_done=False)


def standardize_on_random_play(encoder: nn.Module, env: EnvBase) -> None:
    """Have each of our convolutional networks in ``encoder`` subtract its mean image."""
    if _calibrates(env) and (found := list(_convolutions(encoder, lambda x: x))):
        observations = random_play(env)["observation"]
        for network, read in found:
            network.standardize_on(read(observations))


def _convolutions(encoder: nn.Module, read: Callable) -> Iterator[tuple[ConvEncoder, Callable]]:
    """Yield each with the function that takes its images from the env's observations."""
    if isinstance(encoder := getattr(encoder, "trunk", encoder), ConvEncoder):
        yield encoder, read
    elif isinstance(encoder, NormalizedEncoder):
        yield from _convolutions(encoder.inner, lambda x: encoder.view(read(x)))
    elif isinstance(encoder, JoinedEncoder):
        for path, entry in zip(encoder.paths, encoder.entries, strict=True):
            yield from _convolutions(entry, lambda x, path=path: entry_at(read(x), path))


def _calibrates(env: EnvBase) -> bool:
    """Only the learner takes statistics from random play. Any other agent loads them."""
    return getattr(env, "role", None) == "learner"


def ask_for_standardizing(env: EnvBase) -> None:
    """Have the networks that are made for ``env`` standardise its vectors."""
    env.first_observations = functools.cache(
        lambda: random_play(env)["observation"] if _calibrates(env) else None
    )


def _first_observations(env: EnvBase) -> Callable[[], Any] | None:
    return vars(env).get("first_observations")


def _calibrated(view: ObservationView, env: EnvBase, *, counts: bool = False) -> ObservationView:
    view, sample = view.to(env.device), _first_observations(env)
    if view.standardizes and sample is not None and sample() is not None:
        view.update(sample())
        if counts:
            view.shrink_noise(sample())
    return view


def observation_spec(env: EnvBase) -> TensorSpec:
    """Return one copy's, as the env gives it."""
    return env.full_observation_spec_unbatched["observation"]


def _frames(env: EnvBase) -> int:
    return next((x.frames for x in env.modules() if isinstance(x, FrameStack)), 1)


def _picked(env: EnvBase, key: str, value: Any) -> list[Path] | None:
    """Return the entries and parts that a key such as ``bonus.observation_keys`` names."""
    if (names := names_in(key, value)) is None:
        return None
    paths = [as_key(tuple(name.split("."))) for name in names]
    with as_setting_error(f"{key}={value}"):
        parts_named(entries_of(observation_spec(env)), list(map(name_of, paths)), _frames(env))
    return paths


def _view_of_a_network(env: EnvBase, keys: Any) -> ObservationView | None:
    picked = _picked(env, "network.observation_keys", keys)
    standardized: Any = [] if _first_observations(env) is None else None
    view = ObservationView(observation_spec(env), picked, standardized, frames=_frames(env))
    return view if view.standardizes or picked else None


def observed_spec(env: EnvBase, keys: Any = None) -> TensorSpec:
    """Return the spec to make an encoder for, which :func:`normalized` then wraps.

    ``keys`` is ``network.observation_keys``, here and there.
    """
    view = _view_of_a_network(env, keys)
    return observation_spec(env) if view is None else view.spec


def normalized(encoder: nn.Module, env: EnvBase, keys: Any = None) -> nn.Module:
    if (view := _view_of_a_network(env, keys)) is not None:
        encoder = NormalizedEncoder(_calibrated(view, env), encoder)
    return encoder.to(env.device)


def as_the_bonus_sees(
    env: EnvBase, keys: Any, *, counts: bool = False
) -> tuple[EnvBase, ObservationView | None]:
    """Return an env with the observation to make a bonus for, and the view that gives it.

    The view has the entries that ``keys`` name. It keeps the statistics of random play, so that
    counts and random targets stay put.
    """
    spec, picked = observation_spec(env), _picked(env, "bonus.observation_keys", keys)
    is_asked = _first_observations(env) is not None
    standardized = entries_with_units(spec, to_count=counts) if is_asked else []
    if picked is None and not standardized and not (counts and is_asked):
        # An encoder that is made for `env` itself would standardise, and its statistics move.
        return TransformedEnv(env) if is_asked else env, None
    view = ObservationView(spec, picked, standardized, is_fixed=is_asked, frames=_frames(env))
    view = _calibrated(view, env, counts=counts)
    return TransformedEnv(env, _Viewed(view), auto_unwrap=False), view


class _Viewed(Transform):
    def __init__(self, view: ObservationView) -> None:
        super().__init__(in_keys=[], out_keys=[])
        self.view = view

    def _call(self, step: TensorDictBase) -> TensorDictBase:
        return step.set("observation", self.view(step.pop("observation")))

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        return self._call(reset)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        del spec["observation"]
        spec["observation"] = self.view.spec.expand(*spec.shape, *self.view.spec.shape)
        return spec


def with_reward_scale(env_keys: Any, network: Any, **options: Any) -> Any:
    """Give the scale to the network whose values are in its units, so that they travel together."""
    if getattr(env_keys, "normalize_rewards", False):
        network.reward_scale = RewardScale(**options).to(next(network.parameters()).device)
    return network


def reward_scales(networks: nn.Module | None) -> dict[str, RewardScale]:
    """Return the ``scales`` of a ``MixRewards``."""
    modules = () if networks is None else networks.modules()
    scale = next((module for module in modules if isinstance(module, RewardScale)), None)
    return {} if scale is None else {"reward": scale}


class Units:
    """Keep the networks' running statistics up to date with the rollouts that they learn from.

    Args:
        networks: hold the statistics.
        gamma: the discount of the returns whose spread scales the rewards.
        bound: the size that rewards are clipped to, if any.
        tasks: the rows of a rollout are this many tasks in turn, each with its own encoder.
        accelerator: if it traces, :meth:`update` is one graph.
    """

    def __init__(
        self,
        networks: nn.Module,
        gamma: float,
        bound: float | None,
        tasks: int,
        accelerator: Accelerator,
    ) -> None:
        self._views = [x.view for x in networks.modules() if isinstance(x, NormalizedEncoder)]
        self._scale, self._tasks = reward_scales(networks).get("reward"), tasks
        self._gamma, self._bound = gamma, bound
        self._returns: Tensor | None = None
        self._compiler = accelerator.compiler
        self._traced = accelerator.function(self._update_all, "the statistics")

    def update(self, rollout: TensorDictBase) -> None:
        if self._scale is None and not any(view.standardizes for view in self._views):
            return
        update = self._traced if self._compiler.name == "traced" else self._update_all
        self._returns = update(*self._rewards_in(rollout), rollout["observation"])["returns"]

    def update_observations(self, rollout: TensorDictBase) -> None:
        self._update_views(rollout["observation"])

    def update_rewards(self, rollout: TensorDictBase) -> None:
        if self._scale is not None:
            self._returns = self._update_scale(*self._rewards_in(rollout))

    def _rewards_in(self, rollout: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        rewards, starts = rollout["next", "reward"].squeeze(-1), rollout["is_init"].squeeze(-1)
        before = torch.zeros_like(rewards[:, 0]) if self._returns is None else self._returns
        return rewards, starts, before.to(rewards)

    def _update_all(
        self, rewards: Tensor, starts: Tensor, before: Tensor, observation: Observation
    ) -> dict[str, Tensor]:
        self._update_views(observation)
        return {"returns": self._update_scale(rewards, starts, before)}

    def _update_views(self, observation: Observation) -> None:
        for place, view in enumerate(self._views):
            view.update(observation[place % self._tasks :: self._tasks])

    def _update_scale(self, rewards: Tensor, starts: Tensor, before: Tensor) -> Tensor:
        """Return each env's discounted sum after these rewards."""
        if self._scale is None:
            return before
        rewards = rewards if self._bound is None else rewards.clamp(-self._bound, self._bound)
        returns = running_returns(rewards, starts, before, gamma=self._gamma)
        self._scale.update(rewards, returns)
        return returns[:, -1].clone()

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self._returns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._returns = state["returns"]
