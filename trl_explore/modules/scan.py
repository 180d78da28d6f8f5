"""A loop over time that stays a few nodes of a compiled graph, however long it is.

Unrolled, 64 steps of a small network take Inductor minutes. So only one step is compiled, and an
operator calls it in a loop. While the tracer records, its own replacement does that.

Under ``torch.compile``, the operator compiles the step on its own, and calls it once for each time
step under ordinary autograd. It keeps that autograd graph for its backward operator. Only public
APIs are used: torch's own ``scan`` is private, and ``nested_compile_region`` compiles for minutes.
"""

import functools
import itertools
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

Tensors = Sequence[Tensor]
Step = Callable[[Tensors, Tensors], Tensors]
Scan = Callable[[Step, Tensors, Tensors, Tensors], list[Tensor]]

_replacement: ContextVar[Scan | None] = ContextVar("replacement", default=None)
_step_options: ContextVar[dict[str, Any] | None] = ContextVar("step_options", default=None)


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


@contextmanager
def steps_compiled_with(backend: Any, options: dict[str, Any] | None = None) -> Iterator[None]:
    """Give ``torch.compile`` this back end for the steps of the loops that are traced inside.

    An operator cannot ask which back end compiled its caller, so otherwise it takes the default.
    """
    token = _step_options.set({"backend": backend, "options": options})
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

    An operator takes no modules, so it gets a tensor whose address stands for the module. Unlike a
    constant, that lets one graph serve every module of a kind, and unlike a value, it need not be
    read while a CUDA graph is captured.
    """

    __slots__ = ("_loop_key",)  # Copying and pickling pass over a slot.
    _loop_key: Tensor

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        object.__setattr__(module, "_loop_key", key := torch.zeros(1, device="cpu"))
        _owners[key.data_ptr()] = module
        return module


def scan_as_one_node(
    owner: Any,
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
    number = _register(method, constants, tuple(held), len(first), len(inputs), unroll, autocast)
    tensors = [*first, *(x.transpose(0, 1) for x in inputs), *held.values()]
    trained = [torch.is_grad_enabled() and x.requires_grad for x in tensors]
    return [x.transpose(0, 1) for x in _loop(number, owner._loop_key, tensors, trained)[:-1]]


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


@dataclass
class _Loop:
    """One loop in a ``torch.compile`` graph.

    Its tensors are the first state, the ``[T, B, ...]`` inputs, and the owner's in ``names``.
    """

    method: str
    constants: tuple
    names: Sequence[str]
    state_size: int
    input_size: int
    unroll: int
    autocast: torch.dtype | None
    settings: dict[str, Any] | None
    # For each owner, its compiled steps by their shapes: the graph's own may be dynamic.
    compiled: weakref.WeakKeyDictionary = field(default_factory=weakref.WeakKeyDictionary)

    def run(self, key: Tensor, tensors: Sequence[Tensor], trained: Sequence[bool]) -> _Tape:
        owner, trains = _owners[key.data_ptr()], any(trained)
        module = _Steps(owner, self.method, self.constants)
        with _autograd(trains):
            # Copies, since the caller's graph may reuse their memory before the backward pass.
            leaves = [
                x.detach().clone(memory_format=torch.contiguous_format).requires_grad_(wanted)
                for x, wanted in zip(tensors, trained, strict=True)
            ]
            states, others = [leaves[: self.state_size]], leaves[self.state_size :]
            inputs = list(zip(*(x.unbind() for x in others[: self.input_size]), strict=True))
            held, size = others[self.input_size :], min(self.unroll, len(inputs))
            kind = (size, *(x.shape for x in (*states[0], *inputs[0], *held)))
            compiled = self.compiled.setdefault(owner, {})
            for t in range(0, len(inputs), size):
                # The compiled steps take every state to be alike, in needing a gradient too.
                state = [x.requires_grad_(trains and x.is_floating_point()) for x in states[-1]]
                arguments = (module, state, inputs[t : t + size], held)
                if t + size > len(inputs):
                    states += self._plain()(*arguments)
                elif kind in compiled:
                    states += compiled[kind](*arguments)
                else:
                    advance, some = self._compile(*arguments)
                    self._check_unchanged(held, tensors[len(tensors) - len(held) :])
                    compiled[kind], states = advance, states + some
            stacked = [torch.stack(parts) for parts in zip(*states[1:], strict=True)]
        return _Tape(stacked, list(itertools.compress(leaves, trained)))

    def _plain(self) -> Callable:
        names, autocast = self.names, self.autocast

        def advance(module: _Steps, state: list, inputs: list, held: list) -> list[list[Tensor]]:
            weights = {f"owner.{name}": x for name, x in zip(names, held, strict=True)}
            with torch.autocast(state[0].device.type, autocast, autocast is not None, False):
                return torch.func.functional_call(module, weights, (state, inputs))

        return advance

    def _compile(self, *arguments: Any) -> tuple[Callable, list[list[Tensor]]]:
        """Return the compiled steps, and the states that they give."""
        settings, plain = dict(self.settings or {}), self._plain()
        settings["options"] = (settings.get("options") or {}) | {"guard_filter_fn": _needed_guards}
        compiled = compile_apart(plain, **settings)
        try:
            return compiled, compiled(*arguments)
        except Exception as error:
            if self.settings is not None:
                raise
            # The caller may have chosen a back end that needs no C++ compiler.
            states, reason = plain(*arguments), str(error).strip().partition("\n")[0]
            warnings.warn(f"A loop's step runs uncompiled: {reason}", RuntimeWarning, stacklevel=1)
            return plain, states

    def _check_unchanged(self, copies: Sequence[Tensor], originals: Sequence[Tensor]) -> None:
        for name, copy, original in zip(self.names, copies, originals, strict=True):
            if not torch.allclose(copy, original, rtol=0, atol=0, equal_nan=True):
                raise RuntimeError(
                    f"A loop's step changes {name}, which a compiled loop would not keep. Change "
                    "it outside the step, as a bonus does in `observe`, or run uncompiled."
                )


def _needed_guards(guards: Sequence[Any]) -> list[bool]:
    """Guard Python values alone. The caller's graph guards the dtypes, and ``run`` the shapes.

    In a graph's first call the tensors' dispatch keys differ, which would compile the step twice.
    """
    return [guard.guard_type != "TENSOR_MATCH" for guard in guards]


@contextmanager
def _autograd(enabled: bool) -> Iterator[None]:
    """Autograd is switched off inside an operator. Leaving inference mode switches it on."""
    with torch.inference_mode(False), torch.set_grad_enabled(enabled):
        yield


_owners: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_loops: list[_Loop] = []
_tapes: dict[int, _Tape] = {}


@torch.compiler.assume_constant_result
def _register(*description: Any) -> int:
    """Number a loop. This runs while ``torch.compile`` traces it, and at no other time."""
    _loops.append(_Loop(*description, settings=_step_options.get()))  # type: ignore[misc]
    return len(_loops) - 1


# Inductor's own CUDA graphs would take the tape for a leak. A capture of a whole update is fine.
_operator = functools.partial(
    torch.library.custom_op, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)


@_operator("trl_explore::scan")
def _loop(
    number: int, key: Tensor, tensors: Sequence[Tensor], trained: Sequence[bool]
) -> list[Tensor]:
    """Return the states, and then a ticket. The tape is kept for as long as the ticket is."""
    tape = _loops[number].run(key, tensors, trained)
    ticket = tensors[0].new_zeros(1, dtype=torch.int8)
    if any(trained):
        _tapes[ticket.data_ptr()] = tape
        weakref.finalize(ticket.untyped_storage(), _tapes.pop, ticket.data_ptr(), None)
    return [*(x.detach() for x in tape.states), ticket]


@_operator("trl_explore::scan_backward")
def _loop_backward(
    number: int,
    key: Tensor,
    tensors: Sequence[Tensor],
    trained: Sequence[bool],
    ticket: Tensor,
    grads: Sequence[Tensor],
) -> list[Tensor]:
    """Return the gradient of each trained tensor. A second backward pass takes the steps again."""
    tape = _tapes.pop(ticket.data_ptr(), None) or _loops[number].run(key, tensors, trained)
    floats = [x for x in tape.states if x.is_floating_point()]
    pairs = [(x, grad) for x, grad in zip(floats, grads, strict=True) if x.requires_grad]
    with _autograd(False):
        found = torch.autograd.grad(
            [x for x, _ in pairs], tape.leaves, [x for _, x in pairs], materialize_grads=True
        )
    return [x.detach().clone(memory_format=torch.contiguous_format) for x in found]


@_loop.register_fake
def _(number: int, key: Tensor, tensors: Sequence[Tensor], trained: Sequence[bool]) -> list[Tensor]:
    size = _loops[number].state_size
    states = [x.new_empty(tensors[size].shape[0], *x.shape) for x in tensors[:size]]
    return [*states, tensors[0].new_empty(1, dtype=torch.int8)]


@_loop_backward.register_fake
def _(
    number: int, key: Tensor, tensors: Sequence[Tensor], trained: Sequence[bool], *_: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, wanted in zip(tensors, trained, strict=True) if wanted]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    ctx.number, key, tensors, ctx.trained = inputs
    ctx.save_for_backward(key, *tensors, output[-1])
    ctx.is_float = [x.is_floating_point() for x in output]


def _gradients(ctx: Any, grads: Sequence[Tensor]) -> tuple:
    key, *tensors, ticket = ctx.saved_tensors
    grads = list(itertools.compress(grads, ctx.is_float))
    found = iter(_loop_backward(ctx.number, key, tensors, ctx.trained, ticket, grads))
    return None, None, [next(found) if wanted else None for wanted in ctx.trained], None


_loop.register_autograd(_gradients, setup_context=_save)
