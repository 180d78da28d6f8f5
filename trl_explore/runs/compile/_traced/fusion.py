"""Joining statements into few loops, and finding room for what passes between them."""

import itertools
import math
import operator
from collections.abc import Sequence

from trl_explore.runs.compile._traced.steps import (
    Block,
    Call,
    Kernel,
    Kind,
    Owner,
    Sizes,
    Statement,
    Step,
    View,
)

# An inner loop shorter than this fills no vector, which matters in all but a small nest.
_SHORTEST_INNER_LOOP, _SMALL_NEST = 16, 256
_CACHE_LINE = 64


def place(steps: list[Step], statement: Statement) -> None:
    """Add a statement, in the kernel that it must follow if their loops can be one."""
    statement = _in_memory_order(statement)
    last = _last_dependency(steps, statement)
    # Work on single numbers goes early and together, so that it parts no larger loops.
    is_scalar = statement.out.shape == (1,)
    for step in steps[max(last, 0) : last + 1 + is_scalar]:
        if isinstance(step, Kernel) and _join(step, statement):
            break
    else:
        steps.insert(last + 1 if is_scalar else len(steps), step := Kernel([statement]))
    step.reads |= statement.reads
    step.writes.add(statement.out.block)


def _last_dependency(steps: list[Step], statement: Statement) -> int:
    out, touched = statement.out.block, {x.block for x in statement.views}
    for index in reversed(range(len(steps))):
        step = steps[index]
        # An operator may read weights that it was not given, as a scan does.
        may_be_read = out in step.reads or (isinstance(step, Call) and out.owner is Owner.CALLER)
        if may_be_read or not touched.isdisjoint(step.writes):
            return index
    return -1


def _in_memory_order(statement: Statement) -> Statement:
    """Return it over as few dimensions as possible, of which the last is the closest in memory."""
    views = statement.views
    lead = views[-1 if statement.kind in (Kind.SUMS, Kind.IN_ORDER) else 0]
    order = sorted(range(len(lead.shape)), key=lambda dim: -lead.strides[dim])
    sizes, strides = list[int](), list[Sizes]()
    for dim in (dim for dim in order if lead.shape[dim] > 1):
        size, own = lead.shape[dim], tuple(x.strides[dim] for x in views)
        if strides and strides[-1] == tuple(size * x for x in own):
            sizes[-1], strides[-1] = sizes[-1] * size, own
        else:
            sizes.append(size)
            strides.append(own)
    columns = zip(views, zip(*strides or [(0,) * len(views)], strict=True), strict=True)
    shape = tuple(sizes or [1])
    return statement.with_views([x._replace(shape=shape, strides=own) for x, own in columns])


def _join(kernel: Kernel, statement: Statement) -> bool:
    """Add it to the kernel, if each entry that they share is used at one index alone."""
    sizes = _shared_sizes(kernel.sizes, statement.out.shape)
    if sizes is None or Kind.IN_ORDER in (statement.kind, kernel.statements[0].kind):
        return False
    *earlier, new = (_over(x, sizes) for x in (*kernel.statements, statement))
    if _slows(kernel.statements, earlier, [new]) or _slows([statement], [new], earlier):
        return False
    for old in earlier:
        for writer, other in ((old, new), (new, old)):
            for position, view in enumerate(other.views):
                is_a_table = other.kind is Kind.LOOKS_UP and position == 1
                reaches_further = is_a_table or writer.kind is Kind.SUMS
                if view.block is writer.out.block and (reaches_further or view != writer.out):
                    return False
    kernel.statements = [*earlier, new]
    return True


def _slows(alone: list[Statement], joined: list[Statement], others: list[Statement]) -> bool:
    """Whether a join would take the vectors from a loop that works more than it reads."""
    sizes, before = joined[0].out.shape, alone[0].out.shape
    if math.prod(sizes) <= _SMALL_NEST or not any("math::" in x.formula for x in alone):
        return False
    is_ragged = sizes[-1] < before[-1] and sizes[-1] % _SHORTEST_INNER_LOOP
    return bool(is_ragged) or any(view.strides[-1] > 1 for x in others for view in x.views)


def _shared_sizes(first: Sizes, second: Sizes) -> Sizes | None:
    """Return loops that go through both shapes in order, as [2, 3, 4] does [6, 4] and [2, 12]."""
    if first == second:
        return first
    if (count := math.prod(first)) != math.prod(second):
        return None
    cuts = sorted({1, *(x for own in (first, second) for x in _spans(own))})
    if any(outer % inner for inner, outer in itertools.pairwise(cuts)):
        return None
    if count > _SMALL_NEST and cuts[1] < min(_SHORTEST_INNER_LOOP, max(first[-1], second[-1])):
        return None
    return tuple(outer // inner for inner, outer in itertools.pairwise(cuts))[::-1]


def _spans(sizes: Sizes) -> list[int]:
    return list(itertools.accumulate(reversed(sizes), operator.mul))


def _over(statement: Statement, sizes: Sizes) -> Statement:
    if statement.out.shape == sizes:
        return statement
    return statement.with_views([_split(view, sizes) for view in statement.views])


def _split(view: View, sizes: Sizes) -> View:
    dims, strides, within = list(zip(view.shape, view.strides, strict=True)), [], 1
    for size in reversed(sizes):
        strides.append(dims[-1][1] * within)
        within *= size
        if within == dims[-1][0]:
            dims, within = dims[:-1], 1
    return view._replace(shape=sizes, strides=tuple(reversed(strides)))


def pruned(steps: list[Step], outputs: Sequence[View]) -> list[Step]:
    """Drop the statements whose results nothing reads, and the stores that no later step needs."""
    needed, kept = {x.block for x in outputs}, []
    for step in reversed(steps):
        if isinstance(step, Kernel):
            stored = {x for x in step.writes if x in needed or x.owner is Owner.CALLER}
            used, statements = set(stored), list[Statement]()
            for statement in reversed(step.statements):
                if statement.out.block in used:
                    used |= statement.reads
                    statements.insert(0, statement)
            if not statements:
                continue
            step.statements, step.writes, step.reads = statements, stored, _loaded(statements)
        elif isinstance(step, Call):
            step.results = [x if x and x.block in needed else None for x in step.results]
        needed |= step.reads
        kept.append(step)
    return kept[::-1]


def _loaded(statements: list[Statement]) -> set[Block]:
    """Return the blocks that they read before writing them."""
    loaded, written = set[Block](), set[Block]()
    for statement in statements:
        loaded |= statement.reads - written
        written.add(statement.out.block)
    return loaded


def last_uses(steps: list[Step], outputs: Sequence[View]) -> dict[Block, int]:
    """Return the index of the last step that touches each block."""
    last = {block: index for index, step in enumerate(steps) for block in step.reads | step.writes}
    return last | {x.block: len(steps) for x in outputs}


def addresses(steps: list[Step], outputs: Sequence[View], order: list[Block]) -> dict[Block, int]:
    """Place the program's own blocks in one arena, and reuse its room so that it stays cached.

    Ties follow ``order``, so that the same graph always gives the same source.
    """
    last, rank = last_uses(steps, outputs), {block: i for i, block in enumerate(order)}
    found: dict[Block, int] = {}
    live: list[tuple[int, int, int]] = []
    touched = [*(x.reads | x.writes for x in steps), {x.block for x in outputs}]
    for index, blocks in enumerate(touched):
        live = [x for x in live if x[2] >= index]
        new = [x for x in blocks if x.owner is Owner.PROGRAM and x not in found]
        for block in sorted(new, key=rank.__getitem__):
            start, size = 0, -(-block.size // _CACHE_LINE) * _CACHE_LINE
            for first, end, _ in sorted(live):
                if first - start >= size:
                    break
                start = end
            found[block] = start
            live.append((start, start + size, last[block]))
    return found
