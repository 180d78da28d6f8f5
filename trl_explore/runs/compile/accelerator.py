"""Compiling updates and policies, and capturing them as CUDA graphs."""

import gc
import time
from collections.abc import Callable, Hashable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_explore.functional.nested import leaves
from trl_explore.runs.compile.compilers import COMPILERS, Compiler, Named, Outputs
from trl_explore.runs.compile.cuda_graphs import CALLS_BEFORE_CAPTURE, Captured
from trl_explore.runs.compile.user_parts import Fault, Snapshot
from trl_explore.runs.errors import RunError
from trl_explore.runs.optimizer import Optimizer
from trl_explore.runs.progress import say
from trl_explore.transforms.keys import key_parts

Step = Callable[[TensorDictBase], TensorDictBase]

_TOTAL = -1  # The summed loss's name among a step's outputs. Gradients are numbered from 0.


class Accelerator:
    """Make the steps of a training loop fast, and keep count of the time that costs.

    Each step is compiled as one graph of fixed shapes, in which a tensor's value cannot be read.
    Keep whatever changes in tensors, and change those in place: the tracer and CUDA graphs see no
    change to a Python value, and ``torch.compile`` compiles again for each.

    Args:
        device: where the steps run.
        compile: whether to compile.
        compiler: ``"torch"`` is ``torch.compile``. ``"traced"`` is our tracer, which is faster on
            small CPU graphs, and uses torch's private names. ``"auto"`` takes the tracer on a CPU
            with a tested torch version, and otherwise ``"torch"``. If compiling fails, ``"auto"``
            says so and steps down to ``"torch"`` and then to eager. The others raise ``RunError``.
        cuda_graphs: whether to capture steps on CUDA. By default, whenever ``compile`` is set. If
            a capture fails, ``"auto"`` says so and goes on without graphs.
        bf16: whether updates run under bfloat16 autocast.
        backend: ``torch.compile``'s back end.
        warm_up: whether, on a CPU, policies and functions run uncompiled until the first update.

    Attributes:
        compiler: its ``name`` is the compiler in use: ``"traced"``, ``"torch"`` or ``"eager"``.
        cuda_graphs: whether steps are still captured.
        is_warming_up: whether policies and functions still wait to be compiled.
    """

    def __init__(
        self,
        device: torch.device,
        *,
        compile: bool = True,
        compiler: str = "auto",
        cuda_graphs: bool | None = None,
        bf16: bool = False,
        backend: str = "inductor",
        warm_up: bool = False,
    ) -> None:
        if compiler not in COMPILERS:
            raise ValueError(f"compiler must be one of {', '.join(COMPILERS)}, got {compiler!r}.")
        self.device, self.bf16, self.backend = device, bf16, backend
        self.cuda_graphs = device.type == "cuda" and (
            compile if cuda_graphs is None else cuda_graphs
        )
        self.compiler = Compiler(compiler if compile else "eager", device, backend)
        self.compile_seconds = 0.0
        self.is_warming_up = warm_up and device.type == "cpu"
        self._is_in_a_capture = self._is_being_timed = self._is_on_trial = False
        self._captures = 0
        self._captured: dict[Hashable, Captured] = {}
        self._parts_when_captured: Snapshot | None = None

    @property
    def compiles(self) -> bool:
        return self.compiler.name != "eager"

    @property
    def graphs(self) -> int:
        """How many graphs have been compiled."""
        return self.compiler.graphs

    @property
    def recompiles(self) -> int:
        """How many of those were for a step that already had one."""
        return self.compiler.recompiles

    def update(
        self, objective: Step, optimizer: Optimizer, after: Callable[[], None] | None = None
    ) -> Step:
        """Return a step that minimises the sum of ``objective``'s ``loss_*`` entries on a batch.

        The step returns all of the objective's entries, detached, and leaves the batch as it was.
        The losses and their gradients are compiled. The optimiser is already one fused kernel, so
        it runs as it is, followed by ``after``. A CUDA graph holds all of these.
        """

        def evaluate(batch: TensorDictBase) -> Outputs:
            # Autocast's cache of cast weights would go stale inside a CUDA graph.
            with torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
                results = objective(batch)
            losses = [value for key, value in results.items() if key.startswith("loss_")]
            detached = {key: value.detach() for key, value in leaves(results).items()}
            return detached | {_TOTAL: torch.stack(losses).sum()}

        def differentiate(outputs: Outputs) -> Outputs:
            gradients = optimizer.gradients(outputs.pop(_TOTAL))
            return outputs | {i: x for i, x in enumerate(gradients) if x is not None}

        compiled = self._graphs_of_batches(evaluate, differentiate)
        weights = sum(map(len, optimizer.groups))

        def step(batch: TensorDictBase) -> Outputs:
            self.is_warming_up = False
            if self.compiles and not self._is_on_trial:
                outputs = compiled(batch, leaves(batch))
            else:
                outputs = differentiate(evaluate(batch.copy()))
            optimizer.apply([outputs.pop(place, None) for place in range(weights)])
            if after is not None:
                after()
            return outputs

        captured = self.captured_on_batches(step)
        return self._timed(lambda batch: TensorDict(captured(self._here(batch)), batch_size=[]))

    def policy(self, policy: TensorDictModuleBase) -> Step:
        """Return a policy for a ``Collector`` with ``trust_policy=True``."""
        if not (self.compiles or self.cuda_graphs):
            # Given a module, the collector would try it once, and use up random numbers.
            return lambda step: policy(step)

        def flat(step: TensorDictBase) -> Outputs:
            step = policy(step)
            return _tensors_at(step, policy.out_keys)

        compiled = self._graphs_of_batches(flat)

        def outputs_of(step: TensorDictBase) -> Outputs:
            if self.is_warming_up or self._is_on_trial or not self.compiles:
                return flat(step)
            return compiled(step, _tensors_at(step, policy.in_keys))

        captured = self.captured_on_batches(outputs_of)

        @torch.no_grad()
        def act(step: TensorDictBase) -> TensorDictBase:
            # A CUDA graph takes the same keys at every call, whatever else the env carries.
            given = step.select(*policy.in_keys) if self.cuda_graphs else step
            for key, value in captured(given).items():
                step.set(key, value)
            return step

        return self._timed(act)

    def function(self, function: Named) -> Callable:
        """Return a compiled function from tensors to named tensors, as is a bonus's ``score_step``.

        It takes no gradients.
        """
        if not self.compiles:
            return function
        graphs: dict[Hashable, Named] = {}
        of_batch = self._graphs_of_batches(
            lambda batch: function(*[batch[str(i)] for i in range(len(list(batch.keys())))])
        )

        def call(*tensors: Tensor) -> Outputs:
            with torch.no_grad():
                is_in_a_larger_one = torch.compiler.is_compiling()
                if is_in_a_larger_one or self.is_warming_up or self._is_on_trial:
                    return function(*tensors)
                if not all(isinstance(x, Tensor) for x in tensors):  # A composite observation.
                    batch = TensorDict(
                        {str(i): x for i, x in enumerate(tensors)}, [len(tensors[0])]
                    )
                    return of_batch(batch, leaves(batch))
                if (kind := tuple((x.shape, x.dtype) for x in tensors)) in graphs:
                    return graphs[kind](*tensors)
                return self._add_graph(graphs, kind, function, dict, list(tensors))

        return self._timed(call)

    def captured(self, function: Named) -> Named:
        """Return ``function`` as one CUDA graph, without compiling it. On a CPU it is unchanged.

        It maps tensors to named tensors, and may call this accelerator's other steps. Arguments
        that are not tensors come last. Each value of those, and each shape, gets its own graph.
        """
        if not self.cuda_graphs:
            return function

        def call(*arguments: Any) -> Outputs:
            if self._is_in_a_capture or not self._still_captures():
                return function(*arguments)
            self._is_in_a_capture = True
            try:
                return self._replay(function, arguments)
            finally:
                self._is_in_a_capture = False

        return self._timed(call)

    def _replay(self, function: Named, arguments: tuple) -> Outputs:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        others = arguments[len(tensors) :]
        kind = (function, *((x.shape, x.dtype) for x in tensors), *others)
        if kind not in self._captured:
            self._captured[kind] = Captured(lambda *given: function(*given, *others), self.device)
            if self.compiler.user_parts:
                return self._try_user_parts(lambda: function(*arguments))
        graph = self._captured[kind]
        self._captures += graph.calls < CALLS_BEFORE_CAPTURE
        outputs = graph(*tensors)
        if graph.failure is not None:
            fault = f"A CUDA graph could not be captured ({graph.failure})"
            if not self.compiler.steps_down:
                advice = "use compiler=auto, which falls back, or cuda_graphs=false"
                raise RunError(f"{fault}: {advice}.")
            self._stop_capturing(fault)
        return outputs

    def _try_user_parts(self, call: Callable[[], Outputs]) -> Outputs:
        """Watch a first call, uncompiled, since a compiler hides what a part does in Python."""
        parts, self._is_on_trial = self.compiler.user_parts, True
        try:
            outputs, fault = parts.tried(call, self.device)
        finally:
            self._is_on_trial = False
        self._parts_when_captured = self._parts_when_captured or parts.snapshot()
        self._refuse(fault)
        return outputs

    def _still_captures(self) -> bool:
        """A replay runs no Python, and so cannot notice that a user's part has changed."""
        parts = self.compiler.user_parts
        if self.cuda_graphs and parts:
            # Tracing sees more of a part's code than watching it does.
            if not self.compiles:
                self._refuse((parts.names, "no compiler has checked it"))
            elif self.compiler.eager_parts:
                self._refuse((self.compiler.eager_parts[0], "it cannot be compiled"))
            elif self._parts_when_captured:
                self._refuse(parts.changed_since(self._parts_when_captured))
        return self.cuda_graphs

    def _refuse(self, fault: Fault | None) -> None:
        if fault is not None:
            self._stop_capturing("{} cannot be captured ({})".format(*fault))

    def _stop_capturing(self, cause: str) -> None:
        say(f"{cause}, so this run goes on without CUDA graphs.")
        self.cuda_graphs = False
        self._captured.clear()
        gc.collect()  # The graphs, and so their memory, are in reference cycles.

    def captured_on_batches(self, function: Callable[..., Outputs]) -> Callable[..., Outputs]:
        """As :meth:`captured`, for a function of a batch and then of values that are no tensors."""
        if not self.cuda_graphs:
            return function

        def flat(*arguments: Any) -> Outputs:
            *tensors, (keys, shape, names, others) = arguments
            entries = dict(zip(keys, tensors, strict=True))
            batch = TensorDict(entries, shape, self.device, names=names if any(names) else None)
            return function(batch, *others)

        captured = self.captured(flat)

        def call(batch: TensorDictBase, *others: Hashable) -> Outputs:
            keys = tuple(sorted(tensors := leaves(batch), key=str))
            return captured(*map(tensors.get, keys), (keys, batch.shape, (*batch.names,), others))

        return call

    def watch(self, networks: nn.Module) -> None:
        """Look out for the user's own classes among ``networks``, before any step is called.

        If one cannot be compiled, the steps that call it run eagerly, and the run says why.
        """
        self.compiler.user_parts.add(networks)
        self.compiler.networks.append(networks)

    def end_warm_up(self) -> None:
        """Have policies and functions compiled at their next call, without an update."""
        self.is_warming_up = False

    def _graphs_of_batches(
        self, function: Callable[[TensorDictBase], Outputs], finish: Callable = dict
    ) -> Callable:
        """Return a function of a batch and its tensors, compiled for each kind that it meets."""
        graphs: dict[Hashable, Named] = {}
        orders: dict[Hashable, list] = {}

        def call(batch: TensorDictBase, tensors: Outputs) -> Outputs:
            # A set, since a reset changes the order of a rollout's keys.
            shapes = frozenset((key, x.shape, x.dtype) for key, x in tensors.items())
            shape, names = batch.shape, tuple(batch.names)
            if (kind := (shapes, shape, names)) in graphs:
                return graphs[kind](*[tensors[key] for key in orders[kind]])
            keys = orders[kind] = sorted(tensors, key=str)

            def flat(*values: Tensor) -> Outputs:
                entries = dict(zip(keys, values, strict=True))
                return function(TensorDict(entries, shape, names=names if any(names) else None))

            return self._add_graph(graphs, kind, flat, finish, [tensors[key] for key in keys])

        return call

    def _add_graph(
        self, graphs: dict, kind: Hashable, function: Named, finish: Callable, tensors: list[Tensor]
    ) -> Outputs:
        self.compiler.recompiles += bool(graphs)
        graphs[kind], outputs = self.compiler.first_call(function, finish, tensors)
        return outputs

    def _here(self, batch: TensorDictBase) -> TensorDictBase:
        return batch if batch.device == self.device else batch.to(self.device, non_blocking=True)

    def _timed(self, function: Callable) -> Callable:
        """Count the calls that compile or capture as compile time, once where they are nested."""

        def timed(*arguments: Any) -> Any:
            if self._is_being_timed:
                return function(*arguments)
            before, start = self.compiler.attempts + self._captures, time.perf_counter()
            self._is_being_timed = True
            try:
                return function(*arguments)
            finally:
                self._is_being_timed = False
                if self.compiler.attempts + self._captures > before:
                    self.compile_seconds += time.perf_counter() - start

        return timed


def _tensors_at(step: TensorDictBase, keys: list) -> dict[Any, Tensor]:
    tensors: dict[Any, Tensor] = {}
    for key in keys:
        value = step.get(key)
        tensors |= {key: value} if isinstance(value, Tensor) else leaves(value, key_parts(key))
    return tensors
