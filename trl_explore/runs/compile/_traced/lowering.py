"""From a graph of torch's operators to a program's steps.

Each tensor lies in memory as it would in eager mode. A view is then free, and a change in place
reaches all that shares the storage. Whatever has no rule here becomes a call of the operator.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only

from trl_explore.runs.compile._traced import formulas
from trl_explore.runs.compile._traced.formulas import C_TYPES, cast, literal
from trl_explore.runs.compile._traced.fusion import place
from trl_explore.runs.compile._traced.steps import (
    Block,
    Call,
    Check,
    Kind,
    Owner,
    Product,
    Sizes,
    Statement,
    Step,
    View,
    views_in,
)

# They share their argument's storage, although their schemas do not say so.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk")
# From this many multiplications, BLAS uses many cores better than our products do.
_FEWEST_FOR_BLAS = 2**29
# A longer sum is taken in float64, since plain float32 sums lose more than torch's do.
_LONGEST_FLOAT32_SUM = 4096
# On more entries, torch's vectorised maximum is faster than our plain loop.
_MOST_IN_ORDER = 2**14
# A recurrence on constants may double its text at each step.
_LONGEST_CONSTANT = 300

Place = tuple[View, list[View]]


class Lowering:
    """The steps that compute a graph.

    Attributes:
        steps: in the order in which they run.
        wholes: each block that the steps may touch, with the view that it was made for.
        inputs: the blocks of the graph's arguments.
        held: the block of each weight or buffer, with a tensor at the start of its storage.
        outputs: what the graph returns.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self.steps, self.inputs = list[Step](), list[Block]()
        self.wholes: dict[Block, View] = {}
        self.held: dict[Block, Tensor] = {}
        self._by_storage: dict[Any, Block] = {}
        # The blocks that hold one number throughout, which is then written into the formulas.
        self._constants: dict[Block, tuple[str, torch.dtype]] = {}
        values: dict[fx.Node, Any] = {}
        for node in module.graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = self._new(node.meta["val"], Owner.CALLER)
                self.inputs.append(values[node].block)
            elif node.op == "get_attr":
                node.meta["val"] = value = operator.attrgetter(node.target)(module)
                values[node] = self._hold(value) if isinstance(value, Tensor) else value
            elif node.op == "output":
                self.outputs = views_in(args)
            elif node.target is operator.getitem:
                values[node] = args[0][args[1]]
            else:
                values[node] = self._operator(node, args, kwargs)

    # Memory.

    def _new(self, like: Tensor, owner: Owner = Owner.PROGRAM) -> View:
        if not like.is_cpu or like.layout is not torch.strided:
            raise NotImplementedError(f"it takes dense CPU tensors, but one is on {like.device}")
        _check_is_plain(like)
        return self._allocated(like.dtype, tuple(like.shape), like.stride(), owner)

    def _allocated(self, dtype: torch.dtype, shape: Sizes, strides: Sizes, owner: Owner) -> View:
        entries = 1 + sum(max(n - 1, 0) * x for n, x in zip(shape, strides, strict=True))
        block = Block(owner, entries * dtype.itemsize)
        return self.wholes.setdefault(block, View(block, dtype, shape, strides))

    def _temporary(self, shape: Sizes, dtype: torch.dtype) -> View:
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return self._allocated(dtype, shape, strides, Owner.PROGRAM)

    def _hold(self, tensor: Tensor) -> View:
        view = self._new(tensor, Owner.CALLER)
        block = self._by_storage.setdefault(tensor.untyped_storage(), view.block)
        self.held.setdefault(block, tensor.detach().as_strided([int(tensor.numel() > 0)], [1], 0))
        return view._replace(block=block, offset=_offset(tensor))

    # Choosing a rule.

    def _operator(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op: Any = node.target
        result, schema = node.meta.get("val"), op._schema
        name = op.overloadpacket.__name__ if op.namespace in ("aten", "trl_explore") else ""
        if op.is_view or name in _UNDECLARED_VIEWS or torch.Tag.inplace_view in op.tags:
            start = args[0].offset - _offset(node.all_input_nodes[0].meta["val"])
            return tree_map_only(Tensor, lambda x: _seen_as(args[0].block, x, start), result)
        named = {x.name: kwargs.get(x.name, x.default_value) for x in schema.arguments}
        named |= dict(zip(named, args, strict=False))
        changed = views_in([named[x.name] for x in schema.arguments if x.is_write])
        made = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if any(x.is_out for x in schema.arguments) and any(0 in x.shape for x in changed):
            raise NotImplementedError(f"{op} would resize its out=")
        tensors: list[Any] = [*views_in([args, kwargs]), *made]
        if all(x.dtype in C_TYPES and 0 not in x.shape for x in tensors) and "out" not in named:
            if name == "arange":
                return self._copy(self._new(made[0]), self._hold(op(*args, **kwargs)))
            if rule := _RULES.get(name):
                is_in_place = changed and isinstance(result, Tensor)
                out = changed[0] if is_in_place else tree_map_only(Tensor, self._new, result)
                if rule(self, out, *named.values()) is not NotImplemented:
                    return out
            elif isinstance(result, Tensor):
                out = changed[0] if changed else self._new(result)
                if self._elementwise(name[:-1] if changed else name, out, named):
                    return out
        results = tree_map_only(Tensor, lambda x: self._new(x, Owner.TORCH), result)
        several = [results] if result is None or isinstance(result, Tensor) else results
        if any(isinstance(x, list) for x in several):
            raise NotImplementedError(f"{op} returns a list among its results")
        flat = [x if isinstance(x, View) else None for x in several]
        self.steps.append(Call(op, args, kwargs, flat, changed))
        for view in changed:
            self._constants.pop(view.block, None)
        if any(x.alias_info for x in schema.returns):  # It returns what it has changed.
            return changed[0] if isinstance(result, Tensor) else changed
        return results

    def _elementwise(self, name: str, out: View, named: dict[str, Any]) -> bool:
        operands, dtype = list(named.values()), out.dtype
        is_float, second = dtype.is_floating_point, (*operands, None, None)[1]
        formula = formulas.FOR_ANY_DTYPE.get(name)
        if name in formulas.FILLS:
            fill = formulas.FILLS[name]
            formula, operands = "{0}", [named[fill] if isinstance(fill, str) else fill]
        elif name in formulas.COMPARISONS:
            formula = f"{{0}} {formulas.COMPARISONS[name]} {{1}}"
            dtype = torch.result_type(*map(_stand_in, operands))
        elif name == "pow" and not isinstance(second, View) and second in formulas.POWERS:
            formula = formulas.POWERS[second]
        elif name in formulas.TESTS:
            formula, dtype = formulas.TESTS[name], operands[0].dtype
        elif name == "bitwise_not":
            formula = "{0} == 0" if dtype is torch.bool else "~{0}"
        elif name == "clamp" and None in operands:
            formula = "smaller({0}, {2})" if second is None else "larger({0}, {1})"
        elif formula is None and is_float and not named.keys() & {"rounding_mode", "decimals"}:
            formula = formulas.FOR_FLOATS.get(name)
        elif name in formulas.FOR_INTEGERS and not is_float and isinstance(second, int):
            formula, safe = formulas.FOR_INTEGERS[name]
            is_safe = (
                second in safe and dtype is not torch.bool and second <= torch.iinfo(dtype).max
            )
            formula, dtype = formula if is_safe else None, torch.int64
        if formula is not None:
            self._compute(out, formula, operands, dtype)
        return formula is not None

    # Statements.

    def _compute(
        self, out: View, formula: str, operands: Sequence[Any], dtype: torch.dtype | None = None
    ) -> View:
        """Set ``out`` to a formula of views and numbers, which are first cast to ``dtype``."""
        dtype, inputs, texts = dtype or out.dtype, list[View](), []
        for position, value in enumerate(operands):
            if f"{{{position}}}" not in formula:
                texts.append("")
            elif not isinstance(value, View):
                texts.append(literal(value, dtype))
            elif (known := self._constants.get(value.block)) and known[1] is value.dtype:
                texts.append(cast(known[0], value.dtype, dtype))
            else:
                if value.block is out.block and value != out:  # They may overlap.
                    value = self._copy(self._temporary(value.shape, value.dtype), value)
                texts.append(cast(f"{{{len(inputs)}}}", value.dtype, dtype))
                inputs.append(value.expand(out.shape))
        text = cast(formula.format(*texts, T=C_TYPES[dtype]), dtype, out.dtype)
        self._add(Statement(out.expand(out.shape), text, tuple(inputs)))
        is_whole = math.prod(out.shape) * out.dtype.itemsize == out.block.size
        is_short = len(text) <= _LONGEST_CONSTANT
        if not inputs and is_whole and is_short and out.block.owner is Owner.PROGRAM:
            self._constants[out.block] = text, out.dtype
        return out

    def _copy(self, out: View, source: View | float) -> View:
        return self._compute(out, "{0}", [source])

    def _add(self, statement: Statement) -> None:
        self._constants.pop(statement.out.block, None)
        place(self.steps, statement)

    def _summed(self, source: View, dims: Any, dtype: torch.dtype, formula: str = "{0}") -> View:
        """Return the sums of a formula over ``dims``, without those dimensions."""
        rank = len(source.shape)
        dims = sorted(dim % rank for dim in dims) if dims and rank else range(rank)
        if dtype is torch.float32 and math.prod(source.shape[x] for x in dims) > (
            _LONGEST_FLOAT32_SUM
        ):
            dtype = torch.float64
        shape = tuple(n for dim, n in enumerate(source.shape) if dim not in dims)
        sums = spread = self._temporary(shape, dtype)
        for dim in dims:
            spread = spread.unsqueeze(dim)
        text = formula.format(cast("{0}", source.dtype, dtype))
        self._add(Statement(spread.expand(source.shape), text, (source,), Kind.SUMS))
        return sums

    def _require(self, source: View, failure: str, error: type[Exception], message: str) -> None:
        """Raise ``error`` if a formula is true of any entry."""
        count = self._temporary((), torch.int32)
        self._add(Statement(count.expand(source.shape), f"({failure})", (source,), Kind.SUMS))
        self.steps.append(Check(count, error, message))

    # The rules. Each takes its result's view, and then the operator's arguments.

    def _sum(self, out: View, source: View, *options: Any, is_mean: bool = False) -> Any:
        if out.dtype is torch.bool:
            return NotImplemented
        sums = self._summed(source, options[0] if len(options) > 1 else None, out.dtype)
        count = math.prod(source.shape) // math.prod(sums.shape) if is_mean else 1
        self._compute(out, "{0} / {1}", [_like(sums, out), count], sums.dtype)

    def _mean(self, out: View, source: View, *options: Any) -> Any:
        return self._sum(out, source, *options, is_mean=True)

    def _norm(self, out: View, source: View, order: float, dims: Any = None, *_: Any) -> Any:
        if order != 2:
            return NotImplemented
        sums = self._summed(source, dims, out.dtype, "{0} * {0}")
        self._compute(out, "math::sqrt({0})", [_like(sums, out)], sums.dtype)

    def _norms(self, outs: list[View], sources: list[View], order: float, *_: Any) -> Any:
        return [self._norm(*pair, order) for pair in zip(outs, sources, strict=True)][-1]

    def _cat(self, out: View, parts: list[View], dim: int) -> None:
        starts = itertools.accumulate((x.shape[dim] for x in parts), initial=0)
        for part, start in zip(parts, starts, strict=False):
            self._copy(out.narrow(dim % len(out.shape), start, part.shape[dim]), part)

    def _stack(self, out: View, parts: list[View], dim: int) -> None:
        self._cat(out, [x.unsqueeze(dim % len(out.shape)) for x in parts], dim)

    def _product(self, out: View, left: View, right: View) -> Any:
        is_small = math.prod(out.shape) * left.shape[-1] < _FEWEST_FOR_BLAS
        if not (is_small and out.dtype is left.dtype is torch.float32):
            return NotImplemented
        if out.strides[-2:] != (out.shape[-1], 1):
            return NotImplemented
        views = [x if len(x.shape) == 3 else x.unsqueeze(0) for x in (out, left, right)]
        self.steps.append(Product(*views))

    def _product_and_bias(
        self, out: View, bias: View, left: View, right: View, *scales: Any
    ) -> Any:
        product = self._temporary(out.shape, out.dtype)
        if scales != (1, 1) or self._product(product, left, right) is NotImplemented:
            return NotImplemented
        self._compute(out, "{0} + {1}", [product, bias])

    def _extreme(self, out: View, source: View, dims: Any = (), *_: Any, pick: str) -> Any:
        if not isinstance(out, View) or not isinstance(dims, list | tuple):  # Another overload.
            return NotImplemented
        if math.prod(source.shape) > _MOST_IN_ORDER:
            return NotImplemented
        rank, first = len(source.shape), source
        for dim in [x % rank for x in dims] if dims and rank else range(rank):
            first = first.narrow(dim, 0, 1)
        best = self._copy(self._temporary(first.shape, out.dtype), first)
        formula = f"*{{out}} = {pick}(*{{out}}, {{0}})"
        self._add(Statement(best.expand(source.shape), formula, (source,), Kind.IN_ORDER))
        self._copy(out, _like(best, out))

    def _cumsum(self, out: View, source: View, dim: int, *_: Any) -> Any:
        # torch sums float32 in float64.
        if not source.shape or (rest := source.shape[dim] - 1) == 0 or out.dtype is torch.bool:
            return NotImplemented
        dtype = torch.float64 if out.dtype.is_floating_point else out.dtype
        sums = self._copy(self._temporary(out.shape, dtype), self._copy(out, source))
        earlier, later = (sums.narrow(dim % len(out.shape), first, rest) for first in (0, 1))
        self._add(Statement(later, "*{out} += {0}", (earlier,), Kind.IN_ORDER))
        self._copy(out, sums)

    # Indexing. A place is a view of a table's first entries, and of how far to go on from them.

    def _distance(self, index: View, table: View, dim: int, *, wraps: bool = False) -> View:
        size, stride = table.shape[dim], table.strides[dim]
        given = f"{{0}} + ({{0}} < 0) * {size}" if wraps else "{0}"
        index = self._compute(self._temporary(index.shape, torch.int64), given, [index])
        message = f"An index is out of range for a dimension of size {size}."
        self._require(index, f"uint64_t({{0}}) >= {size}", IndexError, message)
        # The check may run after the loop that uses it, which must stay within the table.
        safe = f"pick(uint64_t({{0}}) < {size}, {{0}}, int64_t(0)) * {stride}"
        return self._compute(self._temporary(index.shape, torch.int64), safe, [index])

    def _by_indices(self, table: View, indices: list[Any], *, wraps: bool = False) -> Place | None:
        """As in ``table[:, rows, columns]``."""
        dims = [dim for dim, index in enumerate(indices) if index is not None]
        if not table.shape or any(indices[dim].dtype.itemsize == 1 for dim in dims):  # A mask.
            return None
        others = [dim for dim in range(len(table.shape)) if dim not in dims]
        first = dims[0] if dims[-1] - dims[0] < len(dims) else 0
        shape, strides = ([own[dim] for dim in others] for own in (table.shape, table.strides))
        shape[first:first] = picked = torch.broadcast_shapes(*(indices[dim].shape for dim in dims))
        strides[first:first] = [0] * len(picked)
        distances = [self._distance(indices[dim], table, dim, wraps=wraps) for dim in dims]
        for _ in others[first:]:
            distances = [x.unsqueeze(len(x.shape)) for x in distances]
        return table._replace(shape=tuple(shape), strides=tuple(strides)), distances

    def _by_rows(self, table: View, dim: int, index: View) -> Place | None:
        """As in ``table.index_select(dim, index)``."""
        if not (table.shape and index.shape):
            return None
        return self._by_indices(table, [*[None] * (dim % len(table.shape)), index])

    def _by_entries(self, table: View, dim: int, index: View) -> Place | None:
        """As in ``table.gather(dim, index)``."""
        if not (table.shape and index.shape):
            return None
        strides = list(table.strides)
        strides[dim] = 0
        start = table._replace(shape=index.shape, strides=tuple(strides))
        return start, [self._distance(index, table, dim)]

    def _read(self, out: View, place: Place | None) -> Any:
        if place is None:
            return NotImplemented
        start, distances = place
        inputs = tuple(x.expand(out.shape) for x in (start, *distances))
        steps = " + ".join(f"{{{i}}}" for i in range(1, len(inputs)))
        self._add(Statement(out, f"{{0}}[{steps}]", inputs, Kind.LOOKS_UP))

    def _write(self, place: Place | None, values: Any, *, adds: bool = False) -> Any:
        if place is None or len(place[1]) > 1:
            return NotImplemented
        start, (distance,) = place
        if not isinstance(values, View) or values.block is start.block:
            values = self._copy(self._temporary(getattr(values, "shape", ()), start.dtype), values)
        if len(values.shape) > len(start.shape) or (adds and start.dtype is torch.bool):
            return NotImplemented
        inputs = distance.expand(start.shape), values.expand(start.shape)
        self._add(Statement(start, f"{{out}}[{{0}}] {'+' * adds}= {{1}}", inputs, Kind.IN_ORDER))

    def _index(self, out: View, table: View, indices: list[Any]) -> Any:
        return self._read(out, self._by_indices(table, indices, wraps=True))

    def _index_select(self, out: View, table: View, dim: int, index: View) -> Any:
        return self._read(out, self._by_rows(table, dim, index))

    def _embedding(self, out: View, table: View, index: View, *_: Any) -> Any:
        return self._read(out, self._by_indices(table, [index]))

    def _gather(self, out: View, table: View, dim: int, index: View, *_: Any) -> Any:
        return self._read(out, self._by_entries(table, dim, index))

    def _index_put_(self, out: View, _: View, indices: list[Any], values: View, adds: bool) -> Any:
        return self._write(self._by_indices(out, indices, wraps=True), values, adds=adds)

    def _scatter(
        self,
        out: View,
        table: View,
        dim: int,
        index: View,
        values: Any,
        *more: Any,
        adds: bool = False,
    ) -> Any:
        if more:  # A reduction.
            return NotImplemented
        if out is not table:
            self._copy(out, table)
        values = values._replace(shape=index.shape) if isinstance(values, View) else values
        return self._write(self._by_entries(out, dim, index), values, adds=adds)

    def _sum_by_row(self, out: View, values: View, rows: View, _: int) -> Any:
        return self._write(self._by_rows(self._copy(out, 0), 0, rows), values, adds=True)

    # The rest.

    def _assert(self, _: None, condition: View, message: str = "A check failed.") -> None:
        self._require(condition, "{0} == 0", RuntimeError, message)

    def _add_to_each(self, _: None, targets: list[View], others: Any, alpha: float = 1) -> Any:
        if not (isinstance(others, list) and isinstance(others[0], View)):
            return NotImplemented
        for target, other in zip(targets, others, strict=True):
            self._compute(target, "{0} + {2} * {1}", [target, other, alpha])

    def _adam(self, _: None, *arguments: Any) -> Any:
        weights, gradients, means, squares, _, counts, rate, *settings = arguments
        first, second, decay, eps, *variants = settings
        if any(variants):
            return NotImplemented
        for weight, gradient, mean, square, count in zip(
            weights, gradients, means, squares, counts, strict=True
        ):
            size, root = (self._temporary((), weight.dtype) for _ in range(2))
            correction = "(1 - math::pow({0}, {1}))"
            self._compute(size, f"{{2}} / {correction}", [first, count, rate], torch.float64)
            self._compute(root, f"math::sqrt{correction}", [second, count], torch.float64)
            pull = "({1} + {4} * {5})" if decay else "{1}"
            for moment, beta, term in ((mean, first, pull), (square, second, f"{pull} * {pull}")):
                formula = f"math::flushed({{2}} * {{0}} + {{3}} * {term})"
                self._compute(moment, formula, [moment, gradient, beta, 1 - beta, decay, weight])
            formula = "{0} - {1} * {2} / (math::sqrt({3}) / {4} + {5})"
            self._compute(weight, formula, [weight, size, mean, square, root, eps])


_RULES: dict[str, Any] = {
    "_assert_async": Lowering._assert,
    "_foreach_add_": Lowering._add_to_each,
    "_foreach_norm": Lowering._norms,
    "_fused_adam_": Lowering._adam,
    "addmm": Lowering._product_and_bias,
    "amax": functools.partial(Lowering._extreme, pick="larger"),
    "amin": functools.partial(Lowering._extreme, pick="smaller"),
    "max": functools.partial(Lowering._extreme, pick="larger"),
    "min": functools.partial(Lowering._extreme, pick="smaller"),
    "cumsum": Lowering._cumsum,
    "index_put_": Lowering._index_put_,
    "look_up": Lowering._embedding,
    "scatter": Lowering._scatter,
    "scatter_": Lowering._scatter,
    "scatter_add": functools.partial(Lowering._scatter, adds=True),
    "scatter_add_": functools.partial(Lowering._scatter, adds=True),
    "sum_by_row": Lowering._sum_by_row,
    "baddbmm": Lowering._product_and_bias,
    "bmm": Lowering._product,
    "cat": Lowering._cat,
    "embedding": Lowering._embedding,
    "gather": Lowering._gather,
    "index": Lowering._index,
    "index_select": Lowering._index_select,
    "linalg_vector_norm": Lowering._norm,
    "mean": Lowering._mean,
    "mm": Lowering._product,
    "stack": Lowering._stack,
    "sum": Lowering._sum,
}


def _check_is_plain(tensor: Tensor) -> None:
    if tensor.is_conj() or tensor.is_neg():  # A view has no place for these two marks.
        raise NotImplementedError("it takes no conjugates of complex tensors")


def _offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _seen_as(block: Block, like: Tensor, start: int) -> View:
    _check_is_plain(like)
    return View(block, like.dtype, tuple(like.shape), like.stride(), start + _offset(like))


def _like(sums: View, out: View) -> View:
    """Return contiguous sums in the shape of a result that may have kept its summed dimensions."""
    strides = tuple(math.prod(out.shape[dim + 1 :]) for dim in range(len(out.shape)))
    return sums._replace(shape=out.shape, strides=strides)


def _stand_in(value: Any) -> Any:
    """Return what takes the same part in type promotion."""
    is_view = isinstance(value, View)
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if is_view else value
