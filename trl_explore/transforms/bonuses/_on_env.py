"""A bonus on an env: its checks, specs, resets and steps."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase

from trl_explore.transforms import placement
from trl_explore.transforms.keys import (
    Keys,
    agents_under,
    before_step,
    is_in_group_of,
    key_parts,
    members,
    require,
    specs_of,
)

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
    bonus.num_agents = agents_under(env.full_observation_spec, bonus.out_key)
    specs = (bonus._observation_spec(env), specs_of(env, *keys, bonus.out_key)[1])
    for key, spec in zip(keys, specs, strict=True):
        if not isinstance(key, list) and spec.shape != bonus.expected_shapes.get(key, spec.shape):
            raise ValueError(
                f"{type(bonus).__name__} was made for {key!r} of shape "
                f"{list(bonus.expected_shapes[key])}, but this env's is {list(spec.shape)}."
            )
    rewards = [key_parts(key) for key in env.reward_keys]
    for parts in map(key_parts, members(*bonus._step_keys())):
        if parts[0] == "next" and parts[1:] not in rewards:
            require(env.full_observation_spec, parts[1:] if parts[2:] else parts[1], bonus)


@torch.no_grad()
def step(bonus: "IntrinsicReward", before: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
    envs = _scored_apart(bonus, before.batch_size)

    def as_rows(key: NestedKey, value: Any) -> Any:
        if bonus.num_agents is not None and not is_in_group_of(key, bonus.out_key):
            value = value.unsqueeze(before.ndim).expand(*envs, *value.shape[before.ndim :])
        return value if len(envs) == 1 else value.reshape(-1, *value.shape[len(envs) :])

    def read(key: Keys) -> Any:
        chosen = placement.policy_action(bonus, before) if key == bonus.action_key else None
        if not isinstance(key, list):
            return as_rows(key, find(key) if chosen is None else chosen)
        rows = {before_step(x): as_rows(x, find(x) if chosen is None else chosen[x]) for x in key}
        return TensorDict(rows, [envs.numel()])

    def find(key: NestedKey) -> Any:
        is_next = key_parts(key)[0] == "next"
        return require(after, key[1:], bonus) if is_next else require(before, key, bonus)

    for key, value in bonus.score_step(*map(read, bonus._step_keys())).items():
        after.set(key, value if len(envs) == 1 else value.reshape(*envs, *value.shape[1:]))
    return after


def _scored_apart(bonus: "IntrinsicReward", envs: torch.Size) -> torch.Size:
    return envs if bonus.num_agents is None else torch.Size([*envs, bonus.num_agents])


def reset(bonus: "IntrinsicReward", asked: TensorDictBase, first: TensorDictBase) -> TensorDictBase:
    if asked.get("_reset", None) is None:
        bonus._check_dtype()
        placement.check_nothing_later_rewrites(bonus, bonus.observation_key, bonus.action_key)
        placement.check_sees_each_step(bonus, bonus.out_key, bonus.raw_key)
        placement.check_weights_are_the_learners(bonus)
        bonus.dependents.note(bonus)
    # In a partial reset, the env keeps these values only in the rows that restart.
    rows = _scored_apart(bonus, first.batch_size)
    for key, value in bonus._outputs_at_reset().items():
        if key not in bonus.summed_keys:
            first.set(key, value.detach().expand(*rows, *value.shape).clone())
    return first


def note_neighbours(bonus: "IntrinsicReward") -> None:
    if placement.later_than(bonus):  # A clone in a later transform's parent keeps what was noted.
        bonus.dependents.note(bonus)
        summed = [key for key in bonus._reward_keys() if placement.is_summed_later(bonus, key)]
        bonus.summed_keys = list(dict.fromkeys([*bonus.summed_keys, *summed]))


def with_outputs(bonus: "IntrinsicReward", output_spec: Composite) -> Composite:
    note_neighbours(bonus)
    output_spec = output_spec.clone()
    seen = output_spec["full_observation_spec"]
    require(seen, bonus.observation_key, bonus)
    rows = _scored_apart(bonus, seen.shape)
    for key, value in bonus._outputs_at_reset().items():
        if any(key in part.keys(True) for part in output_spec.values()):
            raise ValueError(f"The env already has {key!r}. Give the bonus another out_key.")
        # A second reward makes `env.reward_key` raise, so it is one only where it has to be.
        spec = output_spec["full_reward_spec"] if key in bonus.summed_keys else seen
        spec[key] = Unbounded((*rows, *value.shape), seen.device, value.dtype)
    return output_spec
