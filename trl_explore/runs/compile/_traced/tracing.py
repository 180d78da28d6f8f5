"""Compiling a whole step, gradients included, into one graph without guards.

``torch.compile`` on a loss leaves autograd and Dynamo's guards to run at every call, which on a
small network takes several times as long as the arithmetic. Here the step is recorded once, as
operators, and the graph goes to the same back end.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trl_explore.functional import private_ops
from trl_explore.runs.compile._traced.loops import collecting_loops
from trl_explore.runs.resources import one_thread

Flat = Callable[..., Sequence[Tensor]]
Named = Callable[..., dict[Any, Tensor]]

aten = torch.ops.aten

# About 100 microseconds of one core. Waking other threads for less costs more than it saves.
_MOST_PRODUCTS_ON_ONE_THREAD = 2**22
_PRODUCTS_FOR_AN_ENTRY = 32  # An entry of any other operator takes about as long as this many.
# Their work does not grow with the table that they index, which may be a whole replay buffer.
_READS_SOME = (aten.index, aten.index_select, aten.gather, aten.take, aten.embedding)
_WRITES_SOME = (aten.index_put_, aten.index_copy_, aten.scatter_, aten.scatter_add_)

# Below these, oneDNN's set-up costs more than its wider vectors save.
_FEWEST_PRODUCTS, _SHORTEST_SIDE = 2**22, 8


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
    _tidy(graph)
    is_small = _is_small(graph)
    used, held = _drop_unused_arguments(graph), _lift_constants(graph)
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

    replacements = {**_plain_products(), aten.native_batch_norm.default: _batch_norm}
    with _as_compiling():
        return make_fx(traced, replacements, "fake", _allow_non_fake_inputs=True)(*examples)


def _batch_norm(inputs: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Any:
    """The usual operator does not declare that it moves the statistics, and may be dropped."""
    if mean is None or not rest[0]:
        return NotImplemented
    return aten._native_batch_norm_legit.default(inputs, weight, bias, mean, var, *rest)


class _StandIns(TorchDispatchMode):
    """Pass real tensors on as fake views. Fake mode would really do their sums and products."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def stand_in(value: Tensor) -> Tensor:
            return value if isinstance(value, FakeTensor) else aten.alias.default(value)

        if op is not aten.lift_fresh.default:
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


def _tidy(module: fx.GraphModule) -> None:
    """Remove what only autograd needed, and what leads nowhere, so that no later pass reads it."""
    for node in list(module.graph.nodes):
        if node.target in (aten.alias.default, aten.detach.default):
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
    module.graph.eliminate_dead_code()


def _drop_unused_arguments(module: fx.GraphModule) -> list[int]:
    """Return the places of those that remain."""
    arguments = module.graph.find_nodes(op="placeholder")
    used = [place for place, node in enumerate(arguments) if node.users]
    for node in arguments:
        if not node.users:
            module.graph.erase_node(node)
    return used


def _lift_constants(module: fx.GraphModule) -> list[Tensor]:
    """Turn the weights and buffers into arguments, or the compiler would fold their values in."""
    graph, arguments, held = module.graph, {}, list[Tensor]()
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in [node for node in graph.nodes if node.op == "get_attr"]:
        value: Any = getattr(module, str(node.target))
        is_literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        if not isinstance(value, Tensor) or is_literal:
            continue
        # `weight` and `weight.data` are two objects, and must become one argument.
        place = (value.data_ptr(), value.dtype, value.shape, value.stride())
        if place not in arguments:
            with graph.inserting_before(first):
                arguments[place] = graph.placeholder(f"held_{len(held)}")
            held.append(value.detach())
        node.replace_all_uses_with(arguments[place])
    for node in [node for node in graph.nodes if node.op == "get_attr" and not node.users]:
        graph.erase_node(node)
    # A back end passes the module's own tensors as arguments too. One that then comes twice cannot
    # be changed in place, so each call would copy a whole priority table or buffer.
    kept = {node.target for node in graph.find_nodes(op="get_attr")}
    for name in {*module._parameters, *module._buffers} - kept:
        delattr(module, name)
    graph.set_codegen(fx.graph.CodeGen())
    module.recompile()
    return held


def _is_small(module: fx.GraphModule) -> bool:
    """Whether each operator is too little work to share between a CPU's threads."""
    operators = [node for node in module.graph.nodes if not getattr(node.target, "is_view", True)]
    return all(_work(node) <= _MOST_PRODUCTS_ON_ONE_THREAD for node in operators)


def _work(node: Any) -> float:
    """Estimate an operator's time, in the products of two numbers that would take as long."""
    if node.target.namespace == "trl_explore" or "convolution" in node.target.name():
        return math.inf
    values = tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    if node.target in (aten.mm.default, aten.bmm.default, aten.addmm.default):
        return values[0].numel() * node.args[-2].meta["val"].shape[-1]
    if node.target.overloadpacket in _READS_SOME:
        values = values[:1]
    elif node.target.overloadpacket in _WRITES_SOME:
        values = values[2:]
    sizes = [x.numel() for x in values if isinstance(x, Tensor)]
    return _PRODUCTS_FOR_AN_ENTRY * max(sizes, default=0)


def _plain_products() -> dict[Any, Callable]:
    """Return decompositions into ``mm``, the product that a CPU reaches soonest, or into oneDNN's.

    A bias then joins the kernel that follows, where ``addmm`` would first copy it to every row.
    """

    def addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
        is_plain = left.is_cpu and left.dtype == torch.float32 and set(factors.values()) <= {1}
        return left.mm(right) + bias if is_plain else NotImplemented

    def bmm(left: Tensor, right: Tensor) -> Any:
        is_single = left.is_cpu and len(left) == 1
        return left.squeeze(0).mm(right.squeeze(0)).unsqueeze(0) if is_single else NotImplemented

    products: dict[Any, Callable] = {aten.addmm.default: addmm, aten.bmm.default: bmm}
    if private_ops.IS_TESTED_TORCH and torch.backends.mkldnn.enabled and _mkl_lags():
        products[aten.mm.default] = _mm
    return products


@functools.cache
def _mkl_lags() -> bool:
    """On AMD's CPUs with AVX-512, ``mm`` goes to MKL, and takes about twice as long as oneDNN.

    This asks what the CPU is, and times nothing, so that a seed gives the same weights each run.
    """
    cpu = torch.cpu.get_capabilities()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)


def _mm(left: Tensor, right: Tensor) -> Any:
    (rows, inner), columns = left.shape, right.shape[1]
    is_large = rows * inner * columns >= _FEWEST_PRODUCTS
    is_thin = min(rows, inner, columns) < _SHORTEST_SIDE
    if not (left.is_cpu and left.dtype == torch.float32) or is_thin or not is_large:
        return NotImplemented
    # oneDNN reads its left side by rows. Of a weight's gradient, copy the smaller factor.
    if left.stride(1) != 1 and columns < rows:
        return torch.ops.trl_explore.onednn_mm(right.T.contiguous(), left.T).T.contiguous()
    return torch.ops.trl_explore.onednn_mm(left.contiguous(), right)


def _onednn_mm(left: Tensor, right: Tensor) -> Tensor:
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(left, weight, None, "none", [], "")


# An operator of our own, since Inductor takes oneDNN's only for frozen weights.
_library = torch.library.Library("trl_explore", "FRAGMENT")
_library.define("onednn_mm(Tensor left, Tensor right) -> Tensor")
_library.impl("onednn_mm", _onednn_mm, "CPU")
torch.library.register_fake(
    "trl_explore::onednn_mm", lambda left, right: left.new_empty(len(left), right.shape[1])
)
