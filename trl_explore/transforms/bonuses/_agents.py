"""A bonus for each agent of a group: the agents are scored as if each were an env of its own."""

from typing import TYPE_CHECKING

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase

from trl_explore.functional.nested import leaves
from trl_explore.transforms.batches import check_time_is_last
from trl_explore.transforms.keys import (
    EPISODE_KEY,
    MASK_KEY,
    is_in_group_of,
    key_parts,
    members,
    next_key,
)

if TYPE_CHECKING:
    from trl_explore.transforms.bonuses.base import IntrinsicReward

_MARKS = ("is_init", "index", "priority_weight", MASK_KEY, EPISODE_KEY, ("next", "original_reward"))


def per_agent(bonus: "IntrinsicReward", batch: TensorDictBase, *also: NestedKey) -> TensorDictBase:
    """Return what the bonus reads, as ``[..., agents, T]`` steps.

    A flat batch stays flat, one agent after another. Entries outside the group are repeated.
    """
    if (agents := bonus.num_agents) is None:
        return batch
    check_time_is_last(batch)
    read = members(*bonus.read_keys, bonus.observation_key, next_key(bonus.observation_key))
    states = [*bonus.state_keys, *map(next_key, bonus.state_keys)]
    others = [next_key(bonus.done_key), *bonus.reward_inputs.values(), *_MARKS, *also]
    wanted = [key_parts(key) for key in (*read, *states, *others)]
    dims, columns = batch.ndim, {}
    for key, value in leaves(batch).items():
        if any(key_parts(key)[: len(x)] == x for x in wanted):
            if not is_in_group_of(key, bonus.out_key):
                value = value.unsqueeze(dims).expand(*batch.shape, agents, *value.shape[dims:])
            if key == EPISODE_KEY:
                value = value * agents + torch.arange(agents, device=value.device)
            value = value.movedim(dims, max(0, dims - 1))
            columns[key] = value.flatten(0, 1) if dims == 1 else value
    shape = [*batch.shape[:-1], agents, batch.shape[-1]] if dims > 1 else [agents * batch.numel()]
    return TensorDict(columns, shape)


def write_back(
    bonus: "IntrinsicReward", batch: TensorDictBase, steps: TensorDictBase, keys: list[NestedKey]
) -> None:
    """Copy entries of :func:`per_agent`'s result into the group that it came from."""
    for key in keys if bonus.num_agents is not None else ():
        if (value := steps.get(key, None)) is not None:
            value = value.unflatten(0, (bonus.num_agents, -1)) if batch.ndim == 1 else value
            batch.set(key, value.movedim(max(0, batch.ndim - 1), batch.ndim))
