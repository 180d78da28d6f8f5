"""Recording a whole step, gradients included, as one graph without guards.

``torch.compile`` on a loss leaves autograd and Dynamo's guards to run at every call, and Inductor
builds each of its kernels against torch's headers. On a small network, the first takes several
times as long as the arithmetic, and the second as long as a short run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trl_explore.runs.compile._traced.decompositions import DECOMPOSITIONS
from trl_explore.runs.compile._traced.loops import collecting_loops
from trl_explore.runs.compile._traced.program import Program

Flat = Callable[..., Sequence[Tensor]]
Named = Callable[..., dict[Any, Tensor]]

aten = torch.ops.aten


def compile_named(function: Named, examples: Sequence[Tensor]) -> Named:
    """As :func:`compile_flat`, for a function that names its outputs."""
    names: list[Any] = []

    def flat(*tensors: Tensor) -> list[Tensor]:
        outputs = function(*tensors)
        names[:] = outputs
        return list(outputs.values())

    compiled = compile_flat(flat, examples)
    return lambda *tensors: dict(zip(names, compiled(*tensors), strict=True))


def compile_flat(function: Flat, examples: Sequence[Tensor]) -> Flat:
    """Return ``function`` compiled, without running it.

    The caller must give it tensors of the shapes and dtypes of ``examples``, which are contiguous.
    As in a CUDA graph, Python values and branches are fixed from now on, and every other tensor
    that it touches is read or changed in place at each call. Reading a tensor's value is an error.
    """
    with collecting_loops() as loops:
        graph = record(function, examples)
    for loop in loops:
        loop.build(compile_flat)
    program = Program(graph)
    program.loops = loops  # type: ignore[attr-defined]
    return program


def record(function: Flat, examples: Sequence[Tensor]) -> fx.GraphModule:
    """Return the operators that ``function`` would run, found without running them."""

    def traced(*tensors: Tensor) -> list[Tensor]:
        with _StandIns(), _KeepsStorage(), _PlainLSTM():
            return list(function(*tensors))

    with _as_compiling():
        module = make_fx(traced, DECOMPOSITIONS, "fake", _allow_non_fake_inputs=True)(*examples)
    module.graph.eliminate_dead_code()
    return module


class _StandIns(TorchDispatchMode):
    """Pass real tensors on as fake views. Fake mode would really do their sums and products."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def stand_in(value: Tensor) -> Tensor:
            return value if isinstance(value, FakeTensor) else aten.alias.default(value)

        if op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
            raise RuntimeError(f"{op} gives a tensor another storage")
        if op is not aten.lift_fresh.default:
            args, kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))
        result = op(*args, **(kwargs or {}))
        sizes = (
            n for x in tree_leaves(result) for n in (x.shape if isinstance(x, Tensor) else [x])
        )
        if any(isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) for x in sizes):
            raise RuntimeError(f"{op} is data-dependent: it reads a tensor's value")
        return result


class _KeepsStorage(TorchFunctionMode):
    """A program knows each tensor by its storage, and so could not follow it to another."""

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise RuntimeError("it assigns to a tensor's .data: use .data.copy_()")
        return call(*args, **(kwargs or {}))


class _PlainLSTM(TorchFunctionMode):
    """oneDNN's LSTM returns a workspace whose size no tracing foretells.

    oneDNN stays on for all else, or convolutions would be traced in another layout than they run.
    """

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        backend: Any = torch.backends.mkldnn
        was_enabled = backend.enabled
        backend.enabled = was_enabled and call is not torch.lstm
        try:
            return call(*args, **(kwargs or {}))
        finally:
            backend.enabled = was_enabled


@contextmanager
def _as_compiling() -> Iterator[None]:
    """Make ``is_compiling()`` true, so that TensorDict caches none of the stand-in tensors."""
    if session := getattr(torch.compiler, "_compile_session_context", None):
        with session():
            yield
    else:  # As in torch 2.11.
        with mock.patch.object(torch.compiler, "_is_compiling_flag", True):
            yield
