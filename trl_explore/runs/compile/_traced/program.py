"""Building a lowered graph, and running it."""

import ctypes
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._library.custom_ops import OPDEFS

from trl_explore.modules._kernels import cpp
from trl_explore.runs.compile._traced.fusion import addresses, last_uses, pruned
from trl_explore.runs.compile._traced.lowering import Lowering
from trl_explore.runs.compile._traced.source import Source
from trl_explore.runs.compile._traced.steps import Block, Call, Owner, View

# Without contraction a formula rounds as eager mode does, which a count's cells depend on.
_FLAGS = ("-O2", "-ffp-contract=off", "-fno-trapping-math", "-fwrapv", "-fno-strict-aliasing")
_PRODUCT, _ARENA, _FIRST_INPUT = range(3)
# These take the same arguments through torch's own functions, which read them sooner.
_DRAWS = ("rand", "rand_like", "randint", "randn", "randn_like")


class Program:
    """A graph, to be called with contiguous tensors. Its results are new tensors.

    The C++ functions find their memory in a table: the product's code, the arena of temporaries,
    the inputs, the held tensors, and then what torch's operators have returned. One thread may
    call a program at a time.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        lowering = Lowering(module)
        steps = pruned(lowering.steps, lowering.outputs)
        self._addresses = addresses(steps, lowering.outputs, list(lowering.wholes))
        size = max((x + block.size for block, x in self._addresses.items()), default=0)
        self._arena = torch.zeros(size + 1, dtype=torch.uint8, device="cpu")
        self._held, self._wholes = lowering.held, lowering.wholes
        made = [x for x in lowering.wholes if x.owner is Owner.TORCH]
        outside = enumerate([*lowering.inputs, *self._held, *made], _FIRST_INPUT)
        self._slots = {block: slot for slot, block in outside}
        self._table = (ctypes.c_void_p * (_FIRST_INPUT + len(self._slots)))()
        self._tensors: list[Any] = [None] * len(self._table)

        source, last = Source(self._address_of), last_uses(steps, lowering.outputs)
        runs: list[tuple[Any, list[int]]] = []
        numbered = itertools.groupby(enumerate(steps), lambda x: isinstance(x[1], Call) and x[1])
        for call, group in numbered:
            indices, own = zip(*group, strict=True)
            spent = [self._slots[x] for x in made if last.get(x) in indices]
            runs.append((self._caller(call) if call else source.add_function(own), spent))
        headers = [Path(__file__).with_name("traced.h")]
        library = cpp.load("traced", str(source), headers, _FLAGS)
        self._checks = source.checks
        self._runs = [(library[x] if isinstance(x, str) else x, spent) for x, spent in runs]
        self._table[_PRODUCT] = ctypes.cast(_product(), ctypes.c_void_p)
        self._table[_ARENA] = self._arena.data_ptr()
        self._outputs = [self._reader(x) for x in lowering.outputs]

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        # A held tensor's storage may have moved, as into shared memory.
        given = [*map(Tensor.contiguous, inputs), *self._held.values()]
        table, tensors, threads = self._table, self._tensors, torch.get_num_threads()
        outside = slice(_FIRST_INPUT, _FIRST_INPUT + len(given))
        tensors[outside], table[outside] = given, list(map(Tensor.data_ptr, given))
        for run, spent in self._runs:
            if failed := run(table, threads):
                check = self._checks[failed - 1]
                raise check.error(check.message)
            for slot in spent:
                tensors[slot] = None
        outputs = [read().clone() for read in self._outputs]
        tensors[:] = [None] * len(tensors)
        return outputs

    def _address_of(self, block: Block) -> str:
        if block.owner is Owner.PROGRAM:
            return f"p[{_ARENA}] + {self._addresses[block]}"
        return f"p[{self._slots[block]}]"

    def _reader(self, view: View) -> Callable[[], Tensor]:
        """Return what gives a view as a tensor, during a call."""
        if view.block.owner is Owner.PROGRAM:
            fixed = _tensor_at(self._arena, view, self._addresses[view.block])
        elif view.block in self._held:
            fixed = _tensor_at(self._held[view.block], view)
        else:
            tensors, slot = self._tensors, self._slots[view.block]
            if view == self._wholes[view.block]:
                return lambda: tensors[slot]
            return lambda: _tensor_at(tensors[slot], view)
        return lambda: fixed

    def _filler(self, value: Any) -> Callable[[], Any]:
        """Return what gives an argument, with tensors in place of its views."""
        if isinstance(value, View):
            return self._reader(value)
        if isinstance(value, list | tuple) and any(isinstance(x, View) for x in value):
            parts = list(map(self._filler, value))
            return lambda: [part() for part in parts]
        return lambda: value

    def _caller(self, call: Call) -> Callable[..., None]:
        args = list(map(self._filler, call.args))
        kwargs = {name: self._filler(value) for name, value in call.kwargs.items()}
        kept = [(i, x, self._slots[x.block]) for i, x in enumerate(call.results) if x is not None]
        operator, table, tensors = call.operator, self._table, self._tensors
        if (
            operator.namespace == "trl_explore" and operator.name() in OPDEFS
        ):  # Skip the dispatcher.
            operator = OPDEFS[operator.name()]._init_fn
        elif operator.overloadpacket.__name__ in _DRAWS:
            operator = getattr(torch, operator.overloadpacket.__name__)

        def run(*_: Any) -> None:
            result = operator(*[x() for x in args], **{name: x() for name, x in kwargs.items()})
            results = [result] if isinstance(result, Tensor) else result
            for place, (_block, dtype, shape, strides, _offset), slot in kept:
                tensor = results[place]
                # The tracing only foretold the layout, and the loops rely on it.
                if (tensor.stride(), tensor.shape, tensor.dtype) != (strides, shape, dtype):
                    tensor = tensor.new_empty_strided(shape, strides, dtype=dtype).copy_(tensor)
                tensors[slot], table[slot] = tensor, tensor.data_ptr()

        return run


def _tensor_at(base: Tensor, view: View, start: int = 0) -> Tensor:
    """Return a view whose block begins ``start`` bytes after ``base`` does."""
    first = (
        int(base.storage_offset()) * base.itemsize + start + view.offset
    ) // view.dtype.itemsize
    if base.dtype is view.dtype:
        return base.as_strided(view.shape, view.strides, first)
    empty = base.new_empty(0, dtype=view.dtype)
    return empty.set_(base.untyped_storage(), first, view.shape, view.strides)


@functools.cache
def _product() -> Any:
    return cpp.load_kernel("product").multiply
