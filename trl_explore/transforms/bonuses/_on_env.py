"""A bonus on an env: its checks, specs, resets and steps."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase

from trl_explore.transforms import placement
from trl_explore.transforms.keys import key_parts, require, specs_of

if TYPE_CHECKING:
    from trl_explore.transforms.bonuses.base import IntrinsicReward

# Finding a transform's parent attaches clones of the earlier ones, which need no second look.
_checking = ContextVar("checking", default=False)


def check_parent(bonus: "IntrinsicReward") -> None:
    if bonus.is_on_an_env and not _checking.get():
        token = _checking.set(True)
        try:
            bonus._check_env(bonus.parent)
        finally:
            _checking.reset(token)
            bonus.empty_cache()


def check_env(bonus: "IntrinsicReward", env: EnvBase) -> None:
    keys = (bonus.observation_key, bonus.action_key)
    specs = (bonus._observation_spec(env), specs_of(env, *keys)[1])
    for key, spec in zip(keys, specs, strict=True):
        if spec.shape != bonus.expected_shapes.get(key, spec.shape):
            raise ValueError(
                f"{type(bonus).__name__} was made for {key!r} of shape "
                f"{list(bonus.expected_shapes[key])}, but this env's is {list(spec.shape)}."
            )
    for parts in map(key_parts, bonus._step_keys()):
        if parts[0] == "next":
            require(env.full_observation_spec, parts[1:] if parts[2:] else parts[1], bonus)


@torch.no_grad()
def step(bonus: "IntrinsicReward", before: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
    envs = before.batch_size

    def read(key: NestedKey) -> Tensor:
        if key == bonus.action_key:
            value = placement.policy_action(bonus, before)
        elif key_parts(key)[0] == "next":
            value = require(after, key[1:], bonus)
        else:
            value = require(before, key, bonus)
        value = value if len(envs) == 1 else value.reshape(-1, *value.shape[len(envs) :])
        return bonus._as_seen(key, value)

    for key, value in bonus.score_step(*map(read, bonus._step_keys())).items():
        after.set(key, value if len(envs) == 1 else value.reshape(*envs, *value.shape[1:]))
    return after


def reset(bonus: "IntrinsicReward", asked: TensorDictBase, first: TensorDictBase) -> TensorDictBase:
    if asked.get("_reset", None) is None:
        placement.check_nothing_later_rewrites(bonus, bonus.observation_key, bonus.action_key)
        placement.check_weights_are_the_learners(bonus)
    # In a partial reset, the env keeps these values only in the rows that restart.
    for key, value in bonus._outputs_at_reset().items():
        first.set(key, value.detach().expand(*first.batch_size, *value.shape).clone())
    return first


def with_outputs(bonus: "IntrinsicReward", output_spec: Composite) -> Composite:
    output_spec = output_spec.clone()
    # As a reward spec, a second key would make `env.reward_key` raise.
    spec = output_spec["full_observation_spec"]
    require(spec, bonus.observation_key, bonus)
    for key, value in bonus._outputs_at_reset().items():
        if any(key in part.keys(True) for part in output_spec.values()):
            raise ValueError(f"The env already has {key!r}. Give the bonus another out_key.")
        spec[key] = Unbounded((*spec.shape, *value.shape), spec.device, value.dtype)
    return output_spec
