"""Compiling a whole step, gradients included, into one graph without guards.

``torch.compile`` on a loss leaves autograd and Dynamo's guards to run at every call, which on a
small network takes several times as long as the arithmetic. Here the step is recorded once, as
operators, and the graph goes to the same back end.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from trl_explore.runs.compile._traced import graphs
from trl_explore.runs.compile._traced.loops import collecting_loops
from trl_explore.runs.compile._traced.products import plain_products
from trl_explore.runs.resources import one_thread

Flat = Callable[..., Sequence[Tensor]]
Named = Callable[..., dict[Any, Tensor]]


def compile_named(
    function: Named, examples: Sequence[Tensor], backend: str, options: dict[str, Any]
) -> Named:
    """As :func:`compile_flat`, with Inductor's options, for a function that names its outputs."""
    from torch._inductor import config

    names: list[Any] = []

    def flat(*tensors: Tensor) -> list[Tensor]:
        outputs = function(*tensors)
        names[:] = outputs
        return list(outputs.values())

    with config.patch(options):
        compiled = compile_flat(flat, examples, backend)
    return lambda *tensors: dict(zip(names, compiled(*tensors), strict=True))


def compile_flat(function: Flat, examples: Sequence[Tensor], backend: str) -> Flat:
    """Return ``function`` compiled, without running it.

    The caller must give it tensors of the shapes and dtypes of ``examples``, which are contiguous.
    As in a CUDA graph, Python values and branches are fixed from now on, and every other tensor
    that it touches is read or changed in place at each call. Reading a tensor's value is an error.
    """
    with collecting_loops() as loops:
        graph = record(function, examples)
    for loop in loops:
        loop.build(functools.partial(compile_flat, backend=backend))
    graphs.tidy(graph)
    is_small = graphs.is_small(graph)
    used, held = graphs.drop_unused_arguments(graph), graphs.lift_constants(graph)
    inputs = [*(examples[i] for i in used), *held]
    threads = one_thread if is_small and all(x.is_cpu for x in inputs) else nullcontext
    with threads():  # Inductor writes the number of threads into its kernels.
        compiled = _through(backend, graph, inputs)

    def call(*tensors: Tensor) -> Sequence[Tensor]:
        with torch.no_grad(), threads():
            return compiled(*[tensors[i].contiguous() for i in used], *held)

    call.loops = loops  # type: ignore[attr-defined]
    return call


def _through(backend: Any, graph: fx.GraphModule, inputs: list[Tensor]) -> Flat:
    from torch._dynamo import lookup_backend
    from torch._guards import TracingContext, tracing
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    # Inductor's caches are keyed through a tracing context, and without one are passed over.
    context = TracingContext(mode := FakeTensorMode(shape_env=ShapeEnv()))
    # Real tensors would get symbols for sizes, which are slower both to compile and to run.
    inputs = [mode.from_tensor(x, static_shapes=True) for x in inputs]
    for node, value in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
        node.meta["val"] = value
    with torch.no_grad(), tracing(context):
        return lookup_backend(backend)(graph, inputs)


def record(function: Flat, examples: Sequence[Tensor]) -> fx.GraphModule:
    """Return the operators that ``function`` would run, found without running them."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def traced(*tensors: Tensor) -> list[Tensor]:
        with _StandIns():
            return list(function(*tensors))

    replacements = {**plain_products(), torch.ops.aten.native_batch_norm.default: _batch_norm}
    with _as_compiling():
        return make_fx(traced, replacements, "fake", _allow_non_fake_inputs=True)(*examples)


def _batch_norm(inputs: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Any:
    """The usual operator does not declare that it moves the statistics, and may be dropped."""
    if mean is None or not rest[0]:
        return NotImplemented
    return torch.ops.aten._native_batch_norm_legit.default(inputs, weight, bias, mean, var, *rest)


class _StandIns(TorchDispatchMode):
    """Pass real tensors on as fake views. Fake mode would really do their sums and products."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def stand_in(value: Tensor) -> Tensor:
            return value if isinstance(value, FakeTensor) else torch.ops.aten.alias.default(value)

        if op is not torch.ops.aten.lift_fresh.default:
            args, kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))
        return op(*args, **(kwargs or {}))


@contextmanager
def _as_compiling() -> Iterator[None]:
    """Make ``is_compiling()`` true, so that TensorDict caches none of the stand-in tensors."""
    if session := getattr(torch.compiler, "_compile_session_context", None):
        with session():
            yield
    else:  # As in torch 2.11.
        with mock.patch.object(torch.compiler, "_is_compiling_flag", True):
            yield
