"""The default scan: a bonus's ``step``, taken along time."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trl_explore.functional.masks import select
from trl_explore.modules.scan_operator import scan_as_one_node
from trl_explore.transforms.batches import is_in_a_graph
from trl_explore.transforms.bonuses.step import BonusStep
from trl_explore.transforms.normalizers import State

if TYPE_CHECKING:
    from trl_explore.transforms.bonuses.base import IntrinsicReward

Names = tuple[str, ...]

_MOST_STEPS_UNROLLED = 3  # Up to here, unrolling compiles sooner than a loop does.
_STORED = (
    "stored state: "  # Marks an input that a step restarts from, in place of the initial state.
)


def scan_steps(bonus: "IntrinsicReward", inputs: State, state: State, starts: Tensor) -> BonusStep:
    if not bonus.initial_state():
        flat = bonus.step({name: value.flatten(0, 1) for name, value in inputs.items()}, {})
        losses = {name: loss.reshape(starts.shape) for name, loss in flat.losses.items()}
        return BonusStep(flat.reward.reshape(starts.shape), losses, {})

    def step_at(t: int, state: State) -> BonusStep:
        return _restart_and_step(bonus, {x: inputs[x][:, t] for x in inputs}, state, starts[:, t])

    steps = [step_at(0, state)]
    if torch.compiler.is_dynamo_compiling() and starts.shape[1] > _MOST_STEPS_UNROLLED:
        return _rest_as_one_node(bonus, steps[0], inputs, starts)
    for t in range(1, starts.shape[1]):
        steps.append(step_at(t, steps[-1].state))
    return BonusStep(
        torch.stack([step.reward for step in steps], dim=1),
        _stack_in_time([step.losses for step in steps]),
        _stack_in_time([step.state for step in steps]),
    )


def chained_states(bonus: "IntrinsicReward", inputs: State, stored: State, linked: Tensor) -> State:
    """Return the state before each of ``[N]`` steps: the previous step's where they are ``linked``.

    The others keep their ``stored`` one. Gradients flow along the links.
    """
    if is_in_a_graph():  # The runs' lengths are unknown, so it takes every step.
        steps = inputs | {_STORED + name: value for name, value in stored.items()}
        first = {name: value[:1] for name, value in stored.items()}
        rows = {name: value.unsqueeze(0) for name, value in steps.items()}
        after = scan_steps(bonus, rows, first, ~linked.unsqueeze(0)).state
        return {name: select(linked, after[name][0].roll(1, 0), x) for name, x in stored.items()}
    # All the runs advance together.
    follows, states = linked.roll(-1), stored
    now = (~linked & follows).nonzero().squeeze(1)
    while len(now):
        own = ({name: value[now] for name, value in x.items()} for x in (inputs, states))
        after, now = bonus.step(*own).state, now + 1
        states = {name: value.index_copy(0, now, after[name]) for name, value in states.items()}
        now = now[follows[now]]
    return states


def flat_step(
    bonus: "IntrinsicReward",
    inputs: Names,
    losses: Names,
    state: Names,
    before: list[Tensor],
    now: list[Tensor],
) -> list[Tensor]:
    """A step on lists of tensors, which is all that an operator can pass."""
    named = dict(zip(inputs, now[1:], strict=True))
    return _flat(_restart_and_step(bonus, named, _named(before, losses, state).state, now[0]))


def _restart_and_step(
    bonus: "IntrinsicReward", inputs: State, state: State, starts: Tensor
) -> BonusStep:
    restarted = {
        name: select(starts, inputs.get(_STORED + name, first.expand_as(state[name])), state[name])
        for name, first in bonus.initial_state().items()
    }
    return bonus.step(inputs, restarted)


def _rest_as_one_node(
    bonus: "IntrinsicReward", first: BonusStep, inputs: State, starts: Tensor
) -> BonusStep:
    """Take all steps after the first as one node of a ``torch.compile`` graph."""
    names, firsts = (tuple(inputs), tuple(first.losses), tuple(first.state)), _flat(first)
    later = [x[:, 1:] for x in (starts, *inputs.values())]
    rest = scan_as_one_node(bonus, "_flat_step", firsts, later, names)
    joined = [torch.cat([x.unsqueeze(1), y], dim=1) for x, y in zip(firsts, rest, strict=True)]
    return _named(joined, *names[1:])


def _stack_in_time(steps: list[State]) -> State:
    return {name: torch.stack([step[name] for step in steps], dim=1) for name in steps[0]}


def _flat(step: BonusStep) -> list[Tensor]:
    return [step.reward, *step.losses.values(), *step.state.values()]


def _named(flat: list[Tensor], losses: Names, state: Names) -> BonusStep:
    split = 1 + len(losses)
    return BonusStep(
        flat[0],
        dict(zip(losses, flat[1:split], strict=True)),
        dict(zip(state, flat[split:], strict=True)),
    )
