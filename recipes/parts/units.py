"""``env.normalize_observations`` and ``env.normalize_rewards``, and what a bonus sees."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase, Transform, TransformedEnv

from trl_explore.envs.user.observations import as_key
from trl_explore.functional import running_returns
from trl_explore.modules.specs import entries_of, named
from trl_explore.modules.standardizer import entries_with_units
from trl_explore.recipes.configs.shared.bonus import BonusConfig
from trl_explore.recipes.configs.shared.envs import entry_names
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.recipes.parts.errors import as_setting_error
from trl_explore.recipes.parts.random_play import random_play
from trl_explore.transforms import NormalizedEncoder, ObservationView, RewardScale

# Observations.


def ask_for_standardizing(env: EnvBase, *, calibrate: bool) -> None:
    """Have the networks that are made for ``env`` standardise its vectors.

    With ``calibrate``, their first statistics come from random play. Otherwise they are loaded.
    """
    env.first_observations = functools.cache(
        lambda: random_play(env)["observation"] if calibrate else None
    )


def _first_observations(env: EnvBase) -> Callable[[], Any] | None:
    return vars(env).get("first_observations")


def _calibrated(view: ObservationView, env: EnvBase) -> ObservationView:
    view, sample = view.to(env.device), _first_observations(env)
    if view.standardizes and sample is not None and sample() is not None:
        view.update(sample())
    return view


def observed_spec(env: EnvBase) -> TensorSpec:
    """Return the spec to make an encoder for, which :func:`normalized` then wraps."""
    spec = env.full_observation_spec_unbatched["observation"]
    return spec if _first_observations(env) is None else ObservationView(spec).spec


def normalized(encoder: nn.Module, env: EnvBase) -> nn.Module:
    view = ObservationView(env.full_observation_spec_unbatched["observation"])
    if _first_observations(env) is None or not view.standardizes:
        return encoder.to(env.device)
    return NormalizedEncoder(_calibrated(view, env), encoder).to(env.device)


def as_the_bonus_sees(
    cfg: BonusConfig, env: EnvBase, *, counts: bool = False
) -> tuple[EnvBase, ObservationView | None]:
    """Return an env with the observation to make a bonus for, and the view that gives it.

    The view keeps the statistics of random play, so that counts and random targets stay put.
    """
    spec, picked = env.full_observation_spec_unbatched["observation"], None
    entries = entries_of(spec)
    if (names := entry_names("bonus.observation_keys", cfg.observation_keys)) is not None:
        with as_setting_error(f"bonus.observation_keys={cfg.observation_keys}"):
            if not isinstance(spec, Composite):
                raise ValueError("The agent reads one entry alone, so there is none to pick.")
            picked = named(list(entries), [".".join(as_key(tuple(x.split(".")))) for x in names])
    is_asked = _first_observations(env) is not None
    standardized = entries_with_units(spec, to_count=counts) if is_asked else []
    if picked is None and not standardized and not (counts and is_asked):
        # An encoder that is made for `env` itself would standardise, and its statistics move.
        return TransformedEnv(env) if is_asked else env, None
    view = _calibrated(ObservationView(spec, picked, standardized, is_fixed=is_asked), env)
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


# Rewards.


def with_reward_scale(cfg: RunConfig, network: Any, **options: Any) -> Any:
    """Give the scale to the network whose values are in its units, so that they travel together."""
    if getattr(cfg.env, "normalize_rewards", False):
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
        cfg: the run's config.
        networks: hold the statistics.
        gamma: the discount of the returns whose spread scales the rewards.
        tasks: the rows of a rollout are this many tasks in turn, each with its own encoder.

    Attributes:
        state: what a run must save.
    """

    def __init__(self, cfg: RunConfig, networks: nn.Module, gamma: float, tasks: int = 1) -> None:
        self._views = [x.view for x in networks.modules() if isinstance(x, NormalizedEncoder)]
        self._scale, self._tasks = reward_scales(networks).get("reward"), tasks
        self._gamma, self._bound = gamma, cfg.env.clip_reward
        self._returns: Tensor | None = None
        self.state: dict[str, Any] = {} if self._scale is None else {"units": self}

    def update(self, rollout: TensorDictBase) -> None:
        self.update_rewards(rollout)
        self.update_observations(rollout)

    def update_observations(self, rollout: TensorDictBase) -> None:
        for place, view in enumerate(self._views):
            view.update(rollout["observation"][place % self._tasks :: self._tasks])

    def update_rewards(self, rollout: TensorDictBase) -> None:
        if self._scale is None:
            return
        rewards, starts = rollout["next", "reward"].squeeze(-1), rollout["is_init"].squeeze(-1)
        rewards = rewards if self._bound is None else rewards.clamp(-self._bound, self._bound)
        before = torch.zeros_like(rewards[:, 0]) if self._returns is None else self._returns
        returns = running_returns(rewards, starts, before.to(rewards), gamma=self._gamma)
        self._scale.update(rewards, returns)
        self._returns = returns[:, -1].clone()

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self._returns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._returns = state["returns"]
