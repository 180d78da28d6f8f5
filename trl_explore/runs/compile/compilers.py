"""Choosing a compiler, and stepping down to the next when it fails."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trl_explore.functional import private_ops
from trl_explore.modules.scan_operator import compile_apart, steps_compiled_with
from trl_explore.runs.compile.inductor import gc_paused, inductor_options, missing_build_tool
from trl_explore.runs.compile.user_parts import Fault, Snapshot, UserParts
from trl_explore.runs.errors import RunError, SettingError
from trl_explore.runs.progress import say

Outputs = dict[Any, Tensor]
Named = Callable[..., Outputs]

COMPILERS = ("auto", "torch", "traced")
_NEXT = {"traced": "torch", "torch": "eager"}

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
    """

    def __init__(self, choice: str, device: torch.device, backend: Any) -> None:
        self.name, self.device, self.backend = choice, device, backend
        self.graphs = self.recompiles = self.attempts = 0
        self.is_stopping: Callable[[], bool] = lambda: False
        self.user_parts, self.eager_parts = UserParts(), list[str]()
        self.networks = nn.ModuleList()
        self.steps_down = choice in ("auto", "eager")
        if choice == "auto":
            self.name = (
                "traced" if device.type == "cpu" and private_ops.IS_TESTED_TORCH else "torch"
            )
        if choice != "eager" and backend == "inductor" and (missing := missing_build_tool()):
            if not self.steps_down:
                raise SettingError(
                    f"compiler={choice}: {missing} was not found. Install it, or set compile=false."
                )
            say(f"{missing} was not found, so this run is not compiled.")
            self.name = "eager"

    def first_call(
        self, function: Named, finish: Callable[[Outputs], Outputs], tensors: Sequence[Tensor]
    ) -> tuple[Named, Outputs]:
        """Compile ``finish(function(*tensors))`` for these shapes. Return it, and its result.

        ``finish`` may take gradients, which only the tracer can put in the same graph.
        """

        def whole(*tensors: Tensor) -> Outputs:
            return finish(function(*tensors))

        name, failures, parts = self.name, list[Exception](), self.user_parts
        before, randomness = parts.snapshot(), parts.python_randomness()
        buffers = [(x, x.clone()) for x in self.networks.buffers()] if name != "eager" else []
        while name != "eager":
            self.attempts += 1
            try:
                with gc_paused():
                    if name == "torch":
                        compiled, outputs = self._through_torch(function, finish, tensors)
                    else:
                        compiled = self._traced(whole, tensors)
                        if fault := parts.sampled_since(randomness) or parts.changed_since(before):
                            raise _UserPartError(*fault)
                        outputs = compiled(*tensors)
                self.graphs += 1
                compiled = self._while_unchanged(compiled, whole, before)
                break
            except Exception as error:
                if self.is_stopping():
                    raise
                parts.restore(before)
                for (
                    buffer,
                    saved,
                ) in buffers:  # A forward pass runs before its backward compiles.
                    buffer.detach().copy_(saved)
                if fault := self._users_fault(error):
                    outputs = whole(*tensors)  # A fault of the part's own is raised here.
                    self._run_eagerly(*fault)
                    return whole, outputs
                failures.append(error)
                name = _NEXT[name] if self.steps_down else "eager"
        else:
            # If the fault is the function's own, this raises it, and no compiler is blamed.
            compiled, outputs = whole, whole(*tensors)
        if failures:
            self._step_down(name, failures[-1])
        return compiled, outputs

    def _users_fault(self, error: Exception) -> Fault | None:
        """Return the user's part that made compiling fail, if one did, and the reason."""
        if isinstance(error, _UserPartError):
            return error.args
        if (found := self.user_parts.raised(error)) is None:
            return None
        (part, place), reason = found, reason_of(error)
        if re.search(r"(?i)data.?dependent", reason):
            reason = "it reads a tensor's value"
        return part, f"{reason}, at {place}"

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

    def _traced(self, function: Named, tensors: Sequence[Tensor]) -> Named:
        from trl_explore.runs.compile._traced.tracing import compile_named

        # Copies, since two arguments may be one tensor in this call and not in the next.
        examples = [x.detach().contiguous().clone() for x in tensors]
        return compile_named(function, examples, self.backend, self._options())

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

        def counted(*tensors: Tensor) -> Outputs:
            if self.name == "eager":
                return finish(function(*tensors))
            traces = _traces
            try:
                outputs = call(*tensors)
            except Exception as error:
                was_compiling = _traces > traces or "RecompileLimit" in type(error).__name__
                if not was_compiling or self.is_stopping():
                    raise
                outputs = finish(function(*tensors))  # It failed to compile a second time.
                self._step_down("eager", error)
                return outputs
            if _traces > traces:
                self.graphs, self.recompiles = self.graphs + 1, self.recompiles + 1
                self.attempts += 1
            return outputs

        return counted, call(*tensors)


@torch.compiler.assume_constant_result
def _note_trace() -> None:
    """This runs while ``torch.compile`` traces its caller, and at no other time."""
    global _traces
    _traces += 1


def reason_of(error: BaseException) -> str:
    """Return one line of what may be pages: a C++ compiler's first complaint, or the first."""
    error = getattr(error, "inner_exception", error)  # torch.compile wraps a back end's errors.
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    line = next((line for line in lines if "error:" in line), lines[0])
    return f"{type(error).__name__}: {line[-300:]}"
