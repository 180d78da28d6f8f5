"""Choosing a compiler, setting Inductor up, and stepping down to the next compiler on a failure."""

import functools
import gc
import os
import shutil
import sys
import sysconfig
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trl_explore.functional import private_ops
from trl_explore.modules.scan import compile_apart, steps_compiled_with
from trl_explore.runs.compile.user_parts import Snapshot, UserParts
from trl_explore.runs.errors import RunError, SettingError
from trl_explore.runs.progress import say

Outputs = dict[Any, Tensor]
Named = Callable[..., Outputs]

COMPILERS = ("auto", "torch", "traced")
_NEXT = {"traced": "torch", "torch": "eager"}
_MOST_BUILDS = 8  # After these, `torch.compile` raises an error in place of compiling again.

_traces = 0


class _UserPartError(Exception):
    """Its arguments are a part's name, and why a graph of it would be wrong."""


class Compiler:
    """Compile functions from tensors to named tensors, with the best compiler that works.

    Args:
        choice: one of ``COMPILERS``, or ``"eager"``. Only ``"auto"`` steps down.
        device: where the functions run.
        backend: ``torch.compile``'s back end.

    Attributes:
        name: ``"traced"``, ``"torch"`` or ``"eager"``. It is the lowest that has been needed.
        steps_down: whether a failure is followed by the next best way, and not by an error.
        graphs: how many have been compiled.
        recompiles: how many of those were for a function that already had one.
        attempts: how many calls have spent time on compiling, with or without success.
        networks: those whose buffers are put back after a failed attempt.
        user_parts: a step that one of these keeps from compiling runs eagerly, whatever the choice.
        eager_parts: the names of those that have done so.
        is_stopping: whether the run was told to stop. Ctrl-C also makes a C++ compiler fail.
        waiting: given what is being done, it returns the context to compile in.
        lock: is held while compiling, which changes how torch behaves on every thread.
    """

    def __init__(self, choice: str, device: torch.device, backend: Any) -> None:
        self.name, self.device, self.backend = choice, device, backend
        self.graphs = self.recompiles = self.attempts = 0
        self.is_stopping: Callable[[], bool] = lambda: False
        self.waiting: Callable[[str], AbstractContextManager] = nullcontext
        self.lock = threading.RLock()
        self.user_parts, self.eager_parts = UserParts(), list[str]()
        self.networks = nn.ModuleList()
        self.steps_down = choice in ("auto", "eager")
        warnings.filterwarnings("ignore", r"Using lock_\(\) inside")  # TorchRL's SACLoss does.
        if choice == "auto":
            self.name = "traced" if private_ops.IS_TESTED_TORCH else "torch"
        if self.name == "traced" and device.type != "cpu":
            if choice == "traced":
                say("The tracer writes code for a CPU, so this run uses torch.compile.")
            self.name = "torch"
        builds = self.name == "traced" or (self.name == "torch" and backend == "inductor")
        if builds and (missing := missing_build_tool(with_python=self.name == "torch")):
            if not self.steps_down:
                raise SettingError(
                    f"compiler={choice}: {missing} was not found. Install it, or set compile=false."
                )
            say(f"{missing} was not found, so this run is not compiled.")
            self.name = "eager"

    def compiled(
        self, function: Named, what: str, finish: Callable[[Outputs], Outputs] = dict
    ) -> Named:
        """Return ``finish(function(*arguments))``, compiled for each kind of call that it meets.

        Arguments that are not tensors come last. Each value of those, and each shape, gets its own
        graph. ``finish`` may take gradients, which only the tracer can put in the same graph.
        The progress bar calls the function ``what``.
        """
        graphs: dict[Hashable, Named] = {}

        def call(*arguments: Any) -> Outputs:
            tensors, others, kind = split_arguments(arguments)
            if kind in graphs:
                return graphs[kind](*tensors)
            self.recompiles += bool(graphs)
            graphs[kind], outputs = self._first_call(
                lambda *given: function(*given, *others), what, finish, tensors
            )
            return outputs

        return call

    def _first_call(
        self,
        function: Named,
        what: str,
        finish: Callable[[Outputs], Outputs],
        tensors: Sequence[Tensor],
    ) -> tuple[Named, Outputs]:
        """Try each compiler in turn. Return the first graph that works, and its result."""

        def eager(*tensors: Tensor) -> Outputs:
            return finish(function(*tensors))

        name, failure, before = self.name, None, self.user_parts.snapshot()
        while name != "eager":
            self.attempts += 1
            try:
                with self.lock, self.waiting(f"compiling {what}"), gc_paused():
                    if name == "torch":
                        graph, outputs = self._through_torch(function, finish, tensors)
                    else:
                        graph, outputs = self._through_tracer(eager, tensors, before), None
            except Exception as error:
                if self.is_stopping():
                    raise
                self.user_parts.restore(before)
                if isinstance(error, _UserPartError) or self.user_parts.raised(error):
                    return eager, self._without_graph(lambda: eager(*tensors), error)
                name, failure = _NEXT[name] if self.steps_down else "eager", error
            else:
                self.graphs += 1
                graph = self._while_unchanged(graph, eager, before)
                break
        else:
            # If the fault is the function's own, this raises it, and no compiler is blamed.
            graph, outputs = eager, eager(*tensors)
        if failure is not None:
            self._step_down(name, failure)
        # A traced step runs only now, so that a simulator's error is not taken for the tracer's.
        return graph, graph(*tensors) if outputs is None else outputs

    def _without_graph(self, call: Callable[[], Outputs], error: Exception) -> Outputs:
        """Make a call that a user's part kept from compiling, and watch it for the reason."""
        outputs, seen = self.user_parts.tried(call, self.device)  # It raises the part's own bugs.
        if (found := self.user_parts.raised(error)) is None:
            self._run_eagerly(*error.args)
        else:
            self._run_eagerly(*seen or (found[0], f"{reason_of(error)}, at {found[1]}"))
        return outputs

    def _while_unchanged(self, compiled: Named, eager: Named, snapshot: Snapshot) -> Named:
        """A graph is right only as long as the user's parts hold what it was made from."""
        if not self.user_parts:
            return compiled

        def call(*tensors: Tensor) -> Outputs:
            nonlocal compiled
            if compiled is not eager and (changed := self.user_parts.changed_since(snapshot)):
                self._run_eagerly(*changed)
                compiled = eager
            return compiled(*tensors)

        return call

    def _run_eagerly(self, part: str, reason: str) -> None:
        if part not in self.eager_parts:
            self.eager_parts.append(part)
            say(f"{part} cannot be compiled ({reason}), so the steps that call it run eagerly.")

    def _step_down(self, name: str, error: Exception) -> None:
        if not self.steps_down:
            raise RunError(
                f"compiler={self.name} failed on torch {torch.__version__} ({reason_of(error)}): "
                "use compiler=auto, which falls back, or compile=false."
            ) from error
        if name == "torch":
            say(f"The tracer failed ({reason_of(error)}), so this run uses torch.compile.")
        else:
            say(f"Compiling failed ({reason_of(error)}), so this run goes on uncompiled.")
        self.name = name

    def _options(self) -> dict[str, Any]:
        return inductor_options(self.device) if self.backend == "inductor" else {}

    def _through_tracer(
        self, function: Named, tensors: Sequence[Tensor], before: Snapshot
    ) -> Named:
        from trl_explore.runs.compile._traced.tracing import compile_named

        # Copies, since two arguments may be one tensor in this call and not in the next.
        examples = [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]
        graph = compile_named(function, examples)
        if fault := self.user_parts.fault_of_call(before):
            raise _UserPartError(*fault)
        return graph

    def _through_torch(
        self, function: Named, finish: Callable[[Outputs], Outputs], tensors: Sequence[Tensor]
    ) -> tuple[Named, Outputs]:
        def noted(*tensors: Tensor) -> Outputs:
            _note_trace()
            return function(*tensors)

        settings = {"backend": self.backend, "options": self._options() or None}
        graph = compile_apart(noted, **settings)
        layouts = [(x.shape, torch.empty(x.shape, device="meta").stride()) for x in tensors]

        def call(*tensors: Tensor) -> Outputs:
            # New views, since it would compile again for other strides or for a repeated tensor.
            pairs = zip(tensors, layouts, strict=True)
            with steps_compiled_with(**settings):
                return finish(graph(*[x.contiguous().as_strided(*layout) for x, layout in pairs]))

        builds = 1

        def counted(*tensors: Tensor) -> Outputs:
            nonlocal builds
            if self.name == "eager":
                return finish(function(*tensors))
            traces = _traces
            try:
                outputs = call(*tensors)
            except Exception as error:
                was_compiling = _traces > traces or builds >= _MOST_BUILDS
                if not was_compiling or self.is_stopping():
                    raise
                outputs = finish(function(*tensors))  # It failed to compile a second time.
                self._step_down("eager", error)
                return outputs
            if _traces > traces:
                self.graphs, self.recompiles = self.graphs + 1, self.recompiles + 1
                self.attempts, builds = self.attempts + 1, builds + 1
            return outputs

        buffers = {buffer: buffer.clone() for buffer in self.networks.buffers()}
        try:
            return counted, call(*tensors)
        except Exception:
            for buffer, saved in buffers.items():  # The forward pass runs before backward compiles.
                buffer.detach().copy_(saved)
            raise


def split_arguments(arguments: tuple) -> tuple[list[Tensor], tuple, Hashable]:
    """Return a call's tensors, the values that follow them, and what a graph of it holds fixed."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    others = arguments[len(tensors) :]
    return tensors, others, (*[(x.shape, x.dtype) for x in tensors], *others)


@torch.compiler.assume_constant_result
def _note_trace() -> None:
    """This runs while ``torch.compile`` traces its caller, and at no other time."""
    global _traces
    _traces += 1


def reason_of(error: BaseException) -> str:
    """Return one line of what may be pages: a C++ compiler's first complaint, or the first."""
    error = getattr(error, "inner_exception", error)  # torch.compile wraps a back end's errors.
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    # A first line that ends in a colon introduces a traceback, such as a build worker's.
    line = next((x for x in lines if "error:" in x), lines[-1 if lines[0].endswith(":") else 0])
    return f"{type(error).__name__}: {line[-300:]}"


def missing_build_tool(*, with_python: bool = True) -> str | None:
    """Name what a build needs and this machine lacks. Only Inductor needs Python's header."""
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", default)
    if shutil.which(compiler) is None:
        return f"A C++ compiler ({compiler})"
    if with_python and not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python.h, which the C++ compiler needs,"
    return None


def inductor_options(device: torch.device) -> dict[str, Any]:
    """Return ``torch.compile``'s ``options``. A GPU keeps the defaults, stride checks included."""
    # Inductor warns of its own code when it compiles `diagonal`.
    warnings.filterwarnings("ignore", "`torch._prims_common.check`", FutureWarning)
    if device.type != "cpu":
        warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")  # Nothing is wrong.
        return {}
    options = {
        # Checking each intermediate tensor would take a sixth of a small step.
        "size_asserts": False,
        "alignment_asserts": False,
        # The patterns are slow to load, and gain nothing on small networks.
        "pattern_matcher": False,
        "cpp.use_decompose_tanh": True,
        "aot_inductor.enable_line_tables": False,  # They are for debuggers, and slow every build.
    }
    if sys.platform == "linux":
        # Or it builds a test program for each vector width that the CPU says it has.
        options["cpp.vec_isa_ok"] = True
    return {name: value for name, value in options.items() if _is_known(name, value)}


@functools.cache
def _is_known(name: str, value: bool) -> bool:
    """Options come and go between torch's versions."""
    try:
        torch.compile(lambda: None, options={name: value})
    except RuntimeError:
        return False
    return True


@contextmanager
def gc_paused() -> Iterator[None]:
    """Compiling makes so many objects that Python would search all of torch again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
