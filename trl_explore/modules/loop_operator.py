"""A loop over a module's method, as one operator in a ``torch.compile`` graph.

The operator compiles the step on its own, and calls it once for each time step under ordinary
autograd. It keeps that autograd graph for its backward operator. Only public APIs are used:
torch's own ``scan`` is private, and ``nested_compile_region`` still compiles for minutes.
"""

import functools
import itertools
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

_step_options: ContextVar[dict[str, Any] | None] = ContextVar("step_options", default=None)


@contextmanager
def steps_compiled_with(**options: Any) -> Iterator[None]:
    """Give ``torch.compile`` these options for the steps of the loops that are traced inside.

    An operator cannot ask which back end compiled its caller, so otherwise it takes the default.
    """
    token = _step_options.set(options)
    try:
        yield
    finally:
        _step_options.reset(token)


def compile_apart(function: Callable, **options: Any) -> Callable:
    """Compile a function as one graph of fixed shapes, with a cache of its own.

    ``torch.compile`` keeps one cache for each code object, which all closures of a function share.
    They would count as recompiles of each other, and fail at the ninth.
    """
    code = function.__code__.replace()
    twin = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    return torch.compile(twin, fullgraph=True, dynamic=False, **options)


class LoopOwner(nn.Module):
    """A module with a method that is a loop's step.

    Only constants can leave a trace, so the operator finds the module again by its ``id``.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)  # Copies and unpickled modules come through here too.
        _owners[id(module)] = module
        return module


def scan_as_one_node(
    owner: LoopOwner,
    method: str,
    first: Sequence[Tensor],
    inputs: Sequence[Tensor],
    constants: tuple = (),
    unroll: int = 1,
) -> list[Tensor]:
    """Scan ``owner.method(*constants, state, inputs)``, from inside ``torch.compile``."""
    # As arguments, they get gradients, and are those of any `functional_call` around us.
    held: dict[str, Tensor] = dict(owner.named_parameters())
    held |= {name: x.clone() for name, x in owner.named_buffers()}  # The caller may change these.
    kind = first[0].device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    sizes = (len(first), len(inputs), min(unroll, inputs[0].shape[1]))
    number = _register(id(owner), method, constants, tuple(held), sizes, autocast)
    tensors = [*first, *(x.transpose(0, 1) for x in inputs), *held.values()]
    trained = [torch.is_grad_enabled() and x.requires_grad for x in tensors]
    return [x.transpose(0, 1) for x in _loop(number, tensors, trained)[:-1]]


class _Tape(NamedTuple):
    """A loop's ``[T, B, ...]`` states, and the leaves of the autograd graph behind them."""

    states: list[Tensor]
    leaves: list[Tensor]


class _Steps(nn.Module):
    """Some steps of a loop, as the ``forward`` that ``functional_call`` needs."""

    def __init__(self, owner: nn.Module, method: str, constants: tuple) -> None:
        super().__init__()
        self.owner, self.method, self.constants = owner, method, constants

    def forward(self, state: list[Tensor], inputs: list[tuple]) -> list[list[Tensor]]:
        states = []
        for now in inputs:
            after = getattr(self.owner, self.method)(*self.constants, state, now)
            state = [x.to(like.dtype).contiguous() for x, like in zip(after, state, strict=True)]
            states.append(state)
        return states


class _Loop:
    """One loop that ``torch.compile`` has met. It lasts as long as the step's module."""

    def __init__(
        self,
        owner: nn.Module,
        method: str,
        constants: tuple,
        names: Sequence[str],
        sizes: tuple[int, int, int],
        autocast: torch.dtype | None,
    ) -> None:
        def advance(module: _Steps, state: list, inputs: list, held: list) -> list[list[Tensor]]:
            weights = {f"owner.{name}": x for name, x in zip(names, held, strict=True)}
            with torch.autocast(state[0].device.type, autocast, autocast is not None, False):
                return torch.func.functional_call(module, weights, (state, inputs))

        self.owner, self.step = weakref.ref(owner), (method, constants)
        self.state_size, self.input_size, self.unroll = sizes
        self.options, self.plain = _step_options.get(), advance
        self.compiled: Callable = self._compile_and_advance

    def run(self, tensors: Sequence[Tensor], trained: Sequence[bool]) -> _Tape:
        if (owner := self.owner()) is None:
            raise RuntimeError("A compiled loop has outlived the module whose step it takes.")
        module, trains = _Steps(owner, *self.step), any(trained)
        with _autograd(trains):
            # Copies, since the caller's graph may reuse their memory before the backward pass.
            leaves = [
                x.detach().clone(memory_format=torch.contiguous_format).requires_grad_(wanted)
                for x, wanted in zip(tensors, trained, strict=True)
            ]
            states, others = [leaves[: self.state_size]], leaves[self.state_size :]
            inputs = list(zip(*(x.unbind() for x in others[: self.input_size]), strict=True))
            for t in range(0, len(inputs), self.unroll):
                # The compiled steps take every state to be alike, in needing a gradient too.
                state = [x.requires_grad_(trains and x.is_floating_point()) for x in states[-1]]
                some = inputs[t : t + self.unroll]
                advance = self.compiled if len(some) == self.unroll else self.plain
                states += advance(module, state, some, others[self.input_size :])
            stacked = [torch.stack(parts) for parts in zip(*states[1:], strict=True)]
        return _Tape(stacked, list(itertools.compress(leaves, trained)))

    def _compile_and_advance(self, *arguments: Any) -> list[list[Tensor]]:
        settings = dict(self.options or {})
        settings["options"] = (settings.get("options") or {}) | {"guard_filter_fn": _needed_guards}
        compiled = compile_apart(self.plain, **settings)
        try:
            states = compiled(*arguments)
        except Exception as error:
            if self.options is not None:
                raise
            # The caller may have chosen a back end that needs no C++ compiler.
            compiled, states = self.plain, self.plain(*arguments)
            reason = str(error).strip().partition("\n")[0]
            warnings.warn(f"A loop's step runs uncompiled: {reason}", RuntimeWarning, stacklevel=1)
        self.compiled = compiled
        return states


def _needed_guards(guards: Sequence[Any]) -> list[bool]:
    """Guard Python values alone. The caller's graph has guarded the tensors.

    In its first call their dispatch keys also differ, which would compile the step twice.
    """
    return [guard.guard_type != "TENSOR_MATCH" for guard in guards]


@contextmanager
def _autograd(enabled: bool) -> Iterator[None]:
    """Autograd is switched off inside an operator. Leaving inference mode switches it on."""
    with torch.inference_mode(False), torch.set_grad_enabled(enabled):
        yield


_numbers = itertools.count()
_owners: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_loops: dict[int, _Loop] = {}
_tapes: dict[int, _Tape] = {}


@torch.compiler.assume_constant_result
def _register(owner_id: int, *description: Any) -> int:
    """Number a loop, while it is traced. Unlike an ``id``, that lets Inductor's cache find it."""
    number, owner = next(_numbers), _owners[owner_id]
    _loops[number] = _Loop(owner, *description)
    weakref.finalize(owner, _loops.pop, number)
    return number


# Inductor's own CUDA graphs would take the tape for a leak. A capture of a whole update is fine.
_operator = functools.partial(
    torch.library.custom_op, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)


@_operator("trl_explore::scan")
def _loop(number: int, tensors: Sequence[Tensor], trained: Sequence[bool]) -> list[Tensor]:
    """Return the states, and then a ticket. The tape is kept for as long as the ticket is."""
    tape, ticket = _loops[number].run(tensors, trained), tensors[0].new_zeros(1, dtype=torch.int8)
    if any(trained):
        _tapes[ticket.data_ptr()] = tape
        weakref.finalize(ticket.untyped_storage(), _tapes.pop, ticket.data_ptr(), None)
    return [*(x.detach() for x in tape.states), ticket]


@_operator("trl_explore::scan_backward")
def _loop_backward(
    number: int,
    tensors: Sequence[Tensor],
    trained: Sequence[bool],
    ticket: Tensor,
    grads: Sequence[Tensor],
) -> list[Tensor]:
    """Return the gradient of each trained tensor. A second backward pass takes the steps again."""
    tape = _tapes.pop(ticket.data_ptr(), None) or _loops[number].run(tensors, trained)
    floats = [x for x in tape.states if x.is_floating_point()]
    pairs = [(x, grad) for x, grad in zip(floats, grads, strict=True) if x.requires_grad]
    with _autograd(False):
        found = torch.autograd.grad(
            [x for x, _ in pairs], tape.leaves, [x for _, x in pairs], materialize_grads=True
        )
    return [x.detach().clone(memory_format=torch.contiguous_format) for x in found]


@_loop.register_fake
def _(number: int, tensors: Sequence[Tensor], trained: Sequence[bool]) -> list[Tensor]:
    size = _loops[number].state_size
    states = [x.new_empty(tensors[size].shape[0], *x.shape) for x in tensors[:size]]
    return [*states, tensors[0].new_empty(1, dtype=torch.int8)]


@_loop_backward.register_fake
def _(number: int, tensors: Sequence[Tensor], trained: Sequence[bool], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, wanted in zip(tensors, trained, strict=True) if wanted]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    ctx.number, tensors, ctx.trained = inputs
    ctx.save_for_backward(*tensors, output[-1])
    ctx.is_float = [x.is_floating_point() for x in output]


def _gradients(ctx: Any, grads: Sequence[Tensor]) -> tuple:
    *tensors, ticket = ctx.saved_tensors
    grads = list(itertools.compress(grads, ctx.is_float))
    found = iter(_loop_backward(ctx.number, tensors, ctx.trained, ticket, grads))
    return None, [next(found) if wanted else None for wanted in ctx.trained], None


_loop.register_autograd(_gradients, setup_context=_save)
