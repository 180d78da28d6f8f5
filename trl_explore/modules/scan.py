"""A loop over time that stays a few nodes of a compiled graph, however long it is.

Unrolled, 64 steps of a small network take Inductor minutes. So only one step is compiled, and an
operator calls it in a loop: ``scan_operator`` under ``torch.compile``, and the tracer's own
replacement while it records.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from trl_explore.modules.scan_operator import scan_as_one_node

Tensors = Sequence[Tensor]
Step = Callable[[Tensors, Tensors], Tensors]
Scan = Callable[[Step, Tensors, Tensors, Tensors], list[Tensor]]

_replacement: ContextVar[Scan | None] = ContextVar("replacement", default=None)


def scan(
    step: Step,
    first: Tensors,
    inputs: Tensors,
    weights: Tensors = (),
    *,
    owner: nn.Module | None = None,
    unroll: int = 1,
) -> list[Tensor]:
    """Return the state after each step, as ``[B, T, ...]`` tensors.

    Args:
        step: maps ``(state, inputs)`` to the next state, row by row. If gradients are taken, it
            uses no random numbers.
        first: the float state before the first step, each ``[B, ...]``.
        inputs: each ``[B, T, ...]``.
        weights: for a costly step, all the weights that it may read. The tracer then sums their
            gradients step by step, unless an input needs one too.
        owner: the ``LoopOwner`` that has ``step`` as a method, and holds every weight that it
            trains. Without one, ``torch.compile`` unrolls the loop.
        unroll: the steps that ``torch.compile`` puts in one call. A step of a few small operators
            needs several, or the calls cost more than compiling saves.
    """
    if torch.compiler.is_dynamo_compiling():
        if owner is not None:
            method = step.__func__.__name__  # type: ignore[attr-defined]
            return scan_as_one_node(owner, method, first, inputs, unroll=unroll)
    elif (replacement := _replacement.get()) is not None:
        return replacement(step, first, inputs, weights)
    states = [first]
    for now in zip(*(x.unbind(1) for x in inputs), strict=True):
        states.append(step(states[-1], now))
    return [torch.stack(parts, dim=1) for parts in zip(*states[1:], strict=True)]


@contextmanager
def scan_replaced_by(replacement: Scan) -> Iterator[None]:
    token = _replacement.set(replacement)
    try:
        yield
    finally:
        _replacement.reset(token)
