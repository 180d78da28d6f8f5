"""A bonus's work on stored steps: scoring batches."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_explore.functional.masks import blank, blank_input, select
from trl_explore.transforms.batches import (
    Rows,
    check_are_finite,
    check_begin_episodes,
    is_in_a_graph,
    links,
    on_rows,
)
from trl_explore.transforms.bonuses._agents import per_agent, write_back
from trl_explore.transforms.bonuses._scan import chained_states
from trl_explore.transforms.bonuses.step import BonusStep
from trl_explore.transforms.keys import (
    EPISODE_KEY,
    next_key,
    require,
    sibling_key,
)
from trl_explore.transforms.normalizers import State

if TYPE_CHECKING:
    from trl_explore.transforms.bonuses.base import IntrinsicReward


def rescore(bonus: "IntrinsicReward", tensordict: TensorDictBase) -> TensorDictBase:
    def work(batch: TensorDictBase, rows: Rows) -> dict[str, Tensor]:
        first = _first_state(bonus, rows, bonus._whole_initial_state())
        bonus._score_rows(batch, rows, first, 0, write=True, terms=False)
        return {}

    with torch.no_grad():
        _on_rows(bonus, work, tensordict, write=True, must_be_a_rollout=False)
    return tensordict


def score(
    bonus: "IntrinsicReward", batch: TensorDictBase, burn_in: int, write: bool, any_shape: bool
) -> dict[str, Tensor]:
    def work(batch: TensorDictBase, rows: Rows) -> dict[str, Tensor]:
        if not 0 <= burn_in < rows.done.shape[1]:
            raise ValueError(
                f"burn_in is {burn_in}, but the sequences have {rows.done.shape[1]} steps."
            )
        first = _first_state(
            bonus, rows, bonus._whole_initial_state() if write else bonus.initial_state()
        )
        terms = bonus._score_rows(batch, rows, first, burn_in, write=write, terms=True).losses
        learned = None if rows.valid is None else rows.valid[:, burn_in:]
        return {name: blank(term, learned) for name, term in terms.items()}

    return _on_rows(bonus, work, batch, write, must_be_a_rollout=burn_in > 0 or not any_shape)


def _on_rows(
    bonus: "IntrinsicReward",
    work: Callable,
    batch: TensorDictBase,
    write: bool,
    must_be_a_rollout: bool,
) -> dict[str, Tensor]:
    bonus._check_dtype()
    state = bonus._whole_initial_state() if write else bonus.initial_state()
    # An episodic factor that was not stored is found by going through the steps in order.
    lacks_inputs = write and any(batch.get(x, None) is None for x in bonus.reward_inputs.values())
    steps, writes = per_agent(bonus, batch), [next_key(x) for x in bonus._reward_keys() if write]
    order_matters = len(state) > 0 or lacks_inputs
    terms = on_rows(
        work,
        steps,
        bonus,
        writes=writes,
        order_matters=order_matters,
        must_be_a_rollout=must_be_a_rollout,
    )
    write_back(bonus, batch, steps, writes)
    if write:
        bonus.dependents.refresh(batch, bonus)
    return terms


def read(bonus: "IntrinsicReward", rows: Rows, key: NestedKey) -> Tensor:
    return bonus._as_seen(key, blank_input(require(rows.steps, key, bonus), rows.valid))


def score_rows(
    bonus: "IntrinsicReward",
    batch: TensorDictBase,
    rows: Rows,
    first: State,
    burn_in: int,
    *,
    write: bool,
    terms: bool,
) -> BonusStep:
    """``terms`` says whether the caller wants the losses, which a subclass may then skip."""
    values = [read(bonus, rows, key) for key in bonus.read_keys]
    extras = {name: read(bonus, rows, key) for name, key in bonus.reward_inputs.items() if write}
    if rows.steps.get(EPISODE_KEY, None) is not None:  # A TorchRL collector made these.
        check_are_finite(values, bonus)
    if write and bonus.update_stats:
        bonus.observe(values, rows.valid)

    def scan(part: slice, state: State, *, trains: bool) -> BonusStep:
        parts = [value[:, part] for value in values]
        inputs = bonus.encode(*parts) | {name: value[:, part] for name, value in extras.items()}
        if trains:
            valid = torch.ones_like(rows.done) if rows.valid is None else rows.valid
            kept = [read(bonus, rows, next_key(key))[:, part] for key in bonus.training_keys]
            inputs |= bonus.training_inputs([*parts, *kept], valid[:, part])
        return bonus.scan(inputs, state, rows.starts[:, part])

    state, rewards = {name: first[name] for name in bonus.initial_state()}, []
    if state and batch.ndim == 1 and rows.done.shape[1] == 1:
        state = _along_slices(bonus, batch, values, extras, state)
    if burn_in:
        with torch.no_grad():
            warm = scan(slice(burn_in), state, trains=False)
            state = {name: value[:, -1] for name, value in warm.state.items()}
        rewards.append(warm.reward)
    result = scan(slice(burn_in, None), state, trains=terms)
    if not write:
        return result
    raw = torch.cat([*rewards, result.reward.detach()], dim=1)
    return BonusStep(
        raw, result.losses, result.state | write_rewards(bonus, batch, rows, raw, first)
    )


def _along_slices(
    bonus: "IntrinsicReward",
    batch: TensorDictBase,
    values: list[Tensor],
    extras: State,
    stored: State,
) -> State:
    """Return the state before each step of a flat batch, carried along any slices in it."""
    linked = links(batch, bonus.observation_key, bonus.done_key, bonus)
    if linked is None or not (is_in_a_graph() or linked.any()):
        return stored
    inputs = {name: value[:, 0] for name, value in (bonus.encode(*values) | extras).items()}
    return chained_states(bonus, inputs, stored, linked)


def write_rewards(
    bonus: "IntrinsicReward", batch: TensorDictBase, rows: Rows, raw: Tensor, first: State
) -> State:
    raw = blank(raw.float(), rows.valid)
    reward, carried = bonus._normalize(raw, first, rows.starts, rows.valid)
    batch.set(next_key(bonus.out_key), blank(reward, rows.valid).reshape(*batch.batch_size, 1))
    batch.set(next_key(bonus.raw_key), raw.reshape(*batch.batch_size, 1))
    return carried


def _first_state(bonus: "IntrinsicReward", rows: Rows, initial: State) -> State:
    state = {}
    for name, value in initial.items():
        key = sibling_key(bonus.out_key, name)
        state[name] = value.expand(len(rows.done), *value.shape)
        stored = None if bonus.start_state == "initial" else rows.steps.get(key, None)
        if stored is None:
            check_may_start_afresh(bonus, rows, key)
        elif rows.valid is None:
            state[name] = stored[:, 0].detach()
        else:
            state[name] = select(rows.valid[:, 0], stored[:, 0].detach(), state[name])
    return state


def check_may_start_afresh(bonus: "IntrinsicReward", rows: Rows, missing: NestedKey) -> None:
    if bonus.start_state != "initial":
        check_begin_episodes(
            rows,
            f"{type(bonus).__name__} needs its state {missing!r} to score a batch that may "
            "begin in mid-episode. Collect with the bonus on the env, or pass each rollout to "
            "`follow`, and keep its `state_keys` and `step_keys`. Or pass "
            "start_state='initial' to begin each row from the initial state.",
        )
