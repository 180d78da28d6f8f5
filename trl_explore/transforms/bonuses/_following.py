"""Scoring rollouts one after another, with each episode's state carried between them."""

import itertools
from typing import TYPE_CHECKING

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_explore.functional.masks import delay, select
from trl_explore.functional.nested import tensors_in
from trl_explore.transforms.batches import (
    Rows,
    as_rows,
    check,
    check_single_steps,
    check_time_is_last,
)
from trl_explore.transforms.bonuses._agents import per_agent, write_back
from trl_explore.transforms.keys import (
    EPISODE_KEY,
    MASK_KEY,
    next_key,
    optional_flag,
    require,
    sibling_key,
)

if TYPE_CHECKING:
    from trl_explore.transforms.bonuses.base import IntrinsicReward

_LAST_SEEN = "last_observation_"
_NOT_CONTINUED = (
    "These rows do not continue what `follow` saw last, and do not all begin episodes. Pass it "
    "every rollout of the same envs, in order, from their reset on. Rollouts of several workers "
    "need ('collector', 'traj_ids'): without those, put a clone of the bonus on each env."
)


@torch.no_grad()
def follow(bonus: "IntrinsicReward", rollout: TensorDictBase) -> TensorDictBase:
    if bonus.is_on_an_env:
        raise RuntimeError("This bonus is on an env already. Follow with `bonus.clone()`.")
    bonus._check_dtype()
    check_single_steps(rollout, bonus)
    check_time_is_last(rollout)
    if rollout.get(MASK_KEY, None) is not None:
        raise ValueError("`follow` takes unbroken rollouts. Collect with split_trajs=False.")
    rows = rollout if rollout.ndim > 1 else rollout.reshape(1, -1)
    steps, states = per_agent(bonus, rows), bonus.state_keys
    written = [*map(next_key, [*bonus._reward_keys(), *bonus.training_keys]), *states]
    written += [next_key(key) for key in states if rollout.get(next_key(key), None) is not None]
    pieces = _unbroken_pieces(bonus, steps)
    for piece in pieces:
        follow_rows(bonus, piece)
    for key in written if len(pieces) > 1 else ():
        steps.set(key, torch.cat([piece.get(key) for piece in pieces], dim=steps.ndim - 1))
    write_back(bonus, rows, steps, written)
    for key in written if rows is not rollout else ():
        rollout.set(key, rows.get(key).reshape(*rollout.shape, *rows.get(key).shape[2:]))
    bonus.dependents.refresh(rollout, bonus)
    return rollout


def _unbroken_pieces(bonus: "IntrinsicReward", steps: TensorDictBase) -> list[TensorDictBase]:
    """Cut time wherever a collector has put another worker's steps after an unfinished episode."""
    episode = optional_flag(steps, EPISODE_KEY)
    if episode is None or torch.compiler.is_compiling():
        return [steps]
    ended = require(steps, next_key(bonus.done_key), bonus).reshape(steps.shape)[..., :-1]
    jumps = (episode.diff(dim=-1) != 0) & (~ended | _is_under_way(bonus, episode[..., 1:]))
    cuts = (
        (jumps.reshape(-1, jumps.shape[-1]).any(0).nonzero().flatten() + 1).tolist()
        if jumps.numel()
        else []
    )
    edges = itertools.pairwise([0, *cuts, steps.shape[-1]])
    return [steps[..., start:stop].copy() for start, stop in edges] if cuts else [steps]


def _is_under_way(bonus: "IntrinsicReward", episode: Tensor) -> Tensor:
    known = [*bonus.waiting, *bonus.carried.get("episode", episode.new_zeros(0)).tolist()]
    return torch.isin(episode, episode.new_tensor(known))


def follow_rows(bonus: "IntrinsicReward", steps: TensorDictBase) -> None:
    """Score steps whose every row is one env's. A row that is padding must be marked as done."""
    shape = torch.Size([steps.batch_size[:-1].numel(), steps.batch_size[-1]])
    rows, initial = as_rows(steps, shape, bonus.done_key, bonus), bonus._whole_initial_state()
    episode = optional_flag(rows.steps, EPISODE_KEY)
    if episode is not None and not torch.compiler.is_compiling():
        _take_up(bonus, episode[:, 0], optional_flag(rows.steps, "is_init"))
    restarted = _restarted(bonus, rows)
    last_seen = _check_continues(bonus, rows, restarted)
    bonus._follow(steps, rows, restarted)
    first = {
        name: select(restarted, x.expand(len(restarted), *x.shape), bonus.carried.get(name, x))
        for name, x in initial.items()
    }
    after = bonus._score_rows(steps, rows, first, 0, write=True, terms=False).state
    for name, value in after.items():
        before = select(rows.starts, initial[name].expand_as(value), delay(value, first[name]))
        key, whole = sibling_key(bonus.out_key, name), (*steps.shape, *value.shape[2:])
        steps.set(key, before.reshape(whole))
        if steps.get(next_key(key), None) is not None:
            steps.set(next_key(key), value.reshape(whole))
    last = {name: value[:, -1] for name, value in after.items()} | last_seen
    bonus.carry(
        {
            "ended": rows.done[:, -1],
            **last,
            **({} if episode is None else {"episode": episode[:, -1]}),
        }
    )


def _take_up(bonus: "IntrinsicReward", episode: Tensor, is_init: Tensor | None) -> None:
    """Have ``carried`` hold these episodes, and let any others that are under way wait."""
    carried, wanted = bonus.carried, episode.tolist()
    if "episode" not in carried:
        return
    had, ended = carried["episode"].tolist(), carried["ended"].tolist()
    if len(had) == len(wanted) and all(
        new == old or (is_over and new not in bonus.waiting and new not in had)
        for old, new, is_over in zip(had, wanted, ended, strict=True)
    ):
        return
    names = list(carried)
    for row, number in enumerate(had):
        if not ended[row]:
            bonus.waiting[number] = {name: carried[name][row].clone() for name in names}
    is_new = [number not in bonus.waiting for number in wanted]
    if is_init is not None:
        check((is_init[:, 0] | ~is_init.new_tensor(is_new)).all(), _NOT_CONTINUED)
    # A row that has "ended" restarts, whatever else it holds.
    fresh = {name: carried[name][0] for name in names} | {"ended": carried["ended"].new_ones(())}
    own = [bonus.waiting.pop(number, fresh) for number in wanted]
    bonus.carry({name: torch.stack([row[name] for row in own]) for name in names})


def _restarted(bonus: "IntrinsicReward", rows: Rows) -> Tensor:
    """Return which rows of a followed rollout begin an episode."""
    is_init, ended = optional_flag(rows.steps, "is_init"), bonus.carried.get("ended")
    if ended is not None and len(ended) == len(rows.done):
        if is_init is None:
            return ended
        # A collector with `set_truncated` marks each rollout's end as done, and then goes on.
        return is_init[:, 0] | (ended & ~_shows_the_last_seen(bonus, rows))
    if is_init is not None:
        check(is_init[:, 0].all(), _NOT_CONTINUED)
    elif ended is not None:
        raise ValueError(_NOT_CONTINUED)
    return torch.ones_like(rows.done[:, 0])


def _shows_the_last_seen(bonus: "IntrinsicReward", rows: Rows) -> Tensor:
    is_same = torch.ones_like(rows.done[:, 0])
    if f"{_LAST_SEEN}0" not in bonus.carried:
        return ~is_same
    for place, seen in enumerate(tensors_in(require(rows.steps, bonus.observation_key, bonus))):
        earlier = bonus.carried[f"{_LAST_SEEN}{place}"]
        is_same = is_same & (earlier == seen[:, 0]).reshape(len(seen), -1).all(1)
    return is_same


def _check_continues(bonus: "IntrinsicReward", rows: Rows, restarted: Tensor) -> dict[str, Tensor]:
    """Refuse steps that do not begin where the last ended. Return what the next call must know."""
    if not (bonus._whole_initial_state() or getattr(bonus, "initial_memory", dict)()):
        return {}  # It remembers nothing of an episode.
    key, last_seen = bonus.observation_key, {}
    starts = torch.cat([restarted.unsqueeze(1), rows.starts[:, 1:]], dim=1)
    sides = (tensors_in(require(rows.steps, x, bonus)) for x in (key, next_key(key)))
    for place, (seen, after) in enumerate(zip(*sides, strict=True)):
        earlier = bonus.carried.get(name := f"{_LAST_SEEN}{place}")
        earlier = earlier if earlier is not None and len(earlier) == len(seen) else seen[:, 0]
        is_same = (delay(after, earlier) == seen).reshape(*starts.shape, -1).all(2)
        check((is_same | starts).all(), _NOT_CONTINUED)
        last_seen[name] = after[:, -1]
    return last_seen
