"""The tracer's ``scan``, which stays a few nodes of a graph however long it is.

One step is compiled, and an operator calls it in a loop. The loop is then needed only for what is
truly sequential: the states, and the gradients of the states. All steps are taken once more in one
batch, and autograd gets each weight's gradient from that, in one matrix product. Where a step is so
costly that taking it twice would not pay, the loop sums the weights' gradients itself.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trl_explore.modules.scan import Step, Tensors, scan_replaced_by


def _scan(
    found: list["Loop"], step: Step, first: Tensors, inputs: Tensors, weights: Tensors
) -> list[Tensor]:
    weights = (
        [] if any(x.requires_grad for x in inputs) else [x for x in weights if x.requires_grad]
    )
    found.append(loop := Loop(step, first, inputs, weights))
    inputs = [x.transpose(0, 1).contiguous() for x in inputs]
    fixed = [x.detach() for x in inputs]
    states = torch.ops.trl_explore.loop(loop.number, [x.detach() for x in first], fixed)
    if loop.has_gradient:
        before = [
            torch.cat([x.unsqueeze(0), rest[:-1]]) for x, rest in zip(first, states, strict=True)
        ]
        if weights:
            saved = ([x.detach() for x in before], fixed, states)
            return [
                x.transpose(0, 1) for x in _StepByStep.apply(loop.number, saved, *first, *weights)
            ]
        again = step(*([x.flatten(0, 1) for x in group] for group in (before, inputs)))
        again = [x.to(like.dtype).view_as(like) for x, like in zip(again, states, strict=True)]
        states = _ThroughTime.apply(loop.number, [x.detach() for x in before], fixed, *again)
    return [x.transpose(0, 1) for x in states]


class Loop:
    """One :func:`scan` that was met while a graph was recorded. The graph's owner keeps it."""

    def __init__(self, step: Step, first: Tensors, inputs: Tensors, weights: Tensors) -> None:
        self.weights = weights
        self.step, self.size, self.has_gradient = step, len(first), torch.is_grad_enabled()
        self.kinds = [(x.shape, x.dtype, x.device) for x in (*first, *(x[:, 0] for x in inputs))]
        kind = first[0].device.type
        self.autocast: Any = (
            kind,
            torch.get_autocast_dtype(kind),
            torch.is_autocast_enabled(kind),
            False,
        )
        self.number = next(_numbers)
        _loops[self.number] = self

    def _forward(self, *tensors: Tensor) -> list[Tensor]:
        state, inputs = tensors[: self.size], tensors[self.size :]
        with torch.autocast(*self.autocast):
            after = self.step(state, inputs)
        return [x.to(like.dtype) for x, like in zip(after, state, strict=True)]

    def _backward(self, *tensors: Tensor) -> list[Tensor]:
        """Add what a step's gradient passes back to the gradient that its first state has.

        The step's share of each weight's gradient follows.
        """
        earlier, later = tensors[: self.size], tensors[self.size : 2 * self.size]
        state = [x.detach().requires_grad_() for x in tensors[2 * self.size : 3 * self.size]]
        with torch.enable_grad():
            after = self._forward(*state, *tensors[3 * self.size :])
            passed = torch.autograd.grad(after, [*state, *self.weights], later, allow_unused=True)
        own = [*earlier, *map(torch.zeros_like, self.weights)]
        totals = [x if more is None else x + more for x, more in zip(own, passed, strict=True)]
        shares = [x.flatten() for x in totals[self.size :]]
        return [*totals[: self.size], *([torch.cat(shares)] if shares else [])]

    def build(self, compile_flat: Callable) -> None:
        def examples(kinds: list) -> list[Tensor]:
            return [
                torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in kinds
            ]

        with torch.no_grad():
            self.forward = compile_flat(self._forward, examples(self.kinds))
        if self.has_gradient:
            kinds = 2 * self.kinds[: self.size] + self.kinds
            self.backward = compile_flat(self._backward, examples(kinds))


_numbers = itertools.count()
_loops: weakref.WeakValueDictionary[int, Loop] = weakref.WeakValueDictionary()


@contextmanager
def collecting_loops() -> Iterator[list[Loop]]:
    """Make each :func:`scan` an operator. Build the loops that this yields before running it."""
    with scan_replaced_by(functools.partial(_scan, found := list[Loop]())):
        yield found


def _by_step(sequences: Tensors) -> list[tuple[Tensor, ...]]:
    return list(zip(*(x.unbind() for x in sequences), strict=True))


def _stacked(steps: Sequence[Tensors]) -> list[Tensor]:
    return [torch.stack(parts) for parts in zip(*steps, strict=True)]


@torch.library.custom_op("trl_explore::loop", mutates_args=())
def _loop(number: int, first: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    forward, states = _loops[number].forward, [first]
    for now in _by_step(inputs):
        states.append(forward(*states[-1], *now))
    return _stacked(states[1:])


@torch.library.custom_op("trl_explore::loop_backward", mutates_args=())
def _loop_backward(
    number: int, direct: Sequence[Tensor], before: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor]:
    backward, steps = _loops[number].backward, _by_step([*before, *inputs])
    totals: list[Tensors] = [*_by_step(direct)]
    for t in range(len(totals) - 1, 0, -1):
        totals[t - 1] = backward(*totals[t - 1], *totals[t], *steps[t])
    return _stacked(totals)


@torch.library.custom_op("trl_explore::loop_gradients", mutates_args=())
def _loop_gradients(
    number: int,
    direct: Sequence[Tensor],
    before: Sequence[Tensor],
    inputs: Sequence[Tensor],
    size: int,
) -> list[Tensor]:
    """Return the gradients of the first state, and the ``size`` of the weights, end to end."""
    backward, steps = _loops[number].backward, _by_step([*before, *inputs])
    *own, later = [[torch.zeros_like(x[0]) for x in direct], *_by_step(direct)]
    shares = []
    for earlier, now in zip(reversed(own), reversed(steps), strict=True):
        *later, share = backward(*earlier, *later, *now)
        shares.append(share)
    return [*later, torch.stack(shares).sum(0)]


@_loop_gradients.register_fake
def _(number: int, direct: Tensors, before: Tensors, inputs: Tensors, size: int) -> list[Tensor]:
    return [*(x.new_empty(x.shape[1:]) for x in direct), direct[0].new_empty(size)]


_loop.register_fake(lambda _, first, inputs: [x.new_empty(len(inputs[0]), *x.shape) for x in first])
_loop_backward.register_fake(lambda _, direct, *__: [x.new_empty(x.shape) for x in direct])


class _ThroughTime(torch.autograd.Function):
    """The identity, whose gradient adds to each state what it owes to all the later ones."""

    @staticmethod
    def forward(ctx: Any, number: int, before: Tensors, inputs: Tensors, *states: Tensor) -> Any:
        ctx.loop = (number, before, inputs)
        return tuple(x.view_as(x) for x in states)

    @staticmethod
    def backward(ctx: Any, *direct: Tensor) -> tuple[Tensor | None, ...]:
        number, before, inputs = ctx.loop
        return None, None, None, *_loop_backward(number, direct, before, inputs)


class _StepByStep(torch.autograd.Function):
    """The states that a loop found, as a function of its first state and its weights."""

    @staticmethod
    def forward(ctx: Any, number: int, saved: Any, *sources: Tensor) -> Any:
        before, inputs, states = saved
        ctx.loop = (number, before, inputs)
        ctx.shapes = [x.shape for x in sources[len(states) :]]
        return tuple(x.clone() for x in states)

    @staticmethod
    def backward(ctx: Any, *direct: Tensor) -> tuple[Tensor | None, ...]:
        (number, before, inputs), sizes = ctx.loop, [shape.numel() for shape in ctx.shapes]
        *first, joined = _loop_gradients(number, direct, before, inputs, sum(sizes))
        return None, None, *first, *map(Tensor.view, joined.split(sizes), ctx.shapes)
