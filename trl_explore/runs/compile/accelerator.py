"""Compiling updates and policies, and capturing them as CUDA graphs."""

import functools
import time
from collections.abc import Callable, Hashable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_explore.functional.nested import leaves
from trl_explore.runs.compile.compilers import COMPILERS, Compiler, Named, Outputs
from trl_explore.runs.compile.cuda_graphs import Captures
from trl_explore.runs.optimizer import Optimizer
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
        self.device, self.bf16 = device, bf16
        self.compiler = Compiler(compiler if compile else "eager", device, backend)
        wants_graphs = compile if cuda_graphs is None else cuda_graphs
        self.captures = Captures(self.compiler, are_on=wants_graphs and device.type == "cuda")
        self.compile_seconds = 0.0
        self.is_warming_up = warm_up and device.type == "cpu"
        self._is_being_timed = False

    @property
    def compiles(self) -> bool:
        return self.compiler.name != "eager"

    @property
    def cuda_graphs(self) -> bool:
        """Whether steps are still captured."""
        return self.captures.are_on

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
        The losses and their gradients are compiled, and under the tracer Adam's step too. Then
        ``after`` is called. A CUDA graph holds all of these.
        """

        def evaluate(batch: TensorDictBase) -> Outputs:
            # Autocast's cache of cast weights would go stale inside a CUDA graph.
            with torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
                results = objective(batch)
            losses = [value for key, value in results.items() if key.startswith("loss_")]
            detached = {key: value.detach() for key, value in leaves(results).items()}
            return detached | {_TOTAL: torch.stack(losses).sum()}

        weights, is_whole = sum(map(len, optimizer.groups)), optimizer.steps_in_a_graph

        def apply(outputs: Outputs) -> Outputs:
            optimizer.apply([outputs.pop(place, None) for place in range(weights)])
            return outputs

        def finish(outputs: Outputs) -> Outputs:
            gradients = optimizer.gradients(outputs.pop(_TOTAL))
            outputs |= {i: x for i, x in enumerate(gradients) if x is not None}
            return apply(outputs) if is_whole else outputs

        compiled = _on_batches(
            evaluate, lambda flat: self.compiler.compiled(flat, "an update", finish)
        )

        def step(batch: TensorDictBase) -> Outputs:
            self.is_warming_up = False
            outputs = finish(evaluate(batch.copy())) if self._is_eager else compiled(batch)
            if not is_whole:
                apply(outputs)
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

        def eager(step: TensorDictBase) -> Outputs:
            return _tensors_at(policy(step), policy.out_keys)

        inputs_of = functools.partial(_tensors_at, keys=policy.in_keys)
        compiled = _on_batches(
            eager, lambda flat: self.compiler.compiled(flat, "the policy"), inputs_of
        )
        captured = self.captured_on_batches(lambda x: eager(x) if self._is_eager else compiled(x))

        @torch.no_grad()
        def act(step: TensorDictBase) -> TensorDictBase:
            # A CUDA graph takes the same keys at every call, whatever else the env carries.
            given = step.select(*policy.in_keys) if self.cuda_graphs else step
            for key, value in captured(given).items():
                step.set(key, value)
            return step

        return self._timed(act)

    def function(self, function: Named, what: str = "a step") -> Callable:
        """Return a compiled function from tensors to named tensors, as is a bonus's ``score_step``.

        It takes no gradients. The progress bar calls it ``what`` while it is being compiled.
        """
        if not self.compiles:
            return function
        of_tensors = self.compiler.compiled(function, what)
        of_batch = _on_batches(
            lambda batch: function(*[batch[str(i)] for i in range(len(list(batch.keys())))]),
            lambda flat: self.compiler.compiled(flat, what),
        )

        def call(*tensors: Tensor) -> Outputs:
            with torch.no_grad():
                is_in_a_larger_one = torch.compiler.is_compiling()
                if is_in_a_larger_one or self._is_eager:
                    return function(*tensors)
                if all(isinstance(x, Tensor) for x in tensors):
                    return of_tensors(*tensors)
                numbered = {str(i): x for i, x in enumerate(tensors)}  # A composite observation.
                return of_batch(TensorDict(numbered, [len(tensors[0])]))

        return self._timed(call)

    def captured(self, function: Named) -> Named:
        """Return ``function`` as one CUDA graph, without compiling it. On a CPU it is unchanged.

        It maps tensors to named tensors, and may call this accelerator's other steps. Arguments
        that are not tensors come last. Each value of those, and each shape, gets its own graph.
        """
        if not self.cuda_graphs:
            return function
        return self._timed(functools.partial(self.captures.call, function))

    def fused(self, function: Named, what: str) -> Named:
        """As :meth:`captured`, but the tracer compiles it too, since that takes only seconds.

        It takes no gradients, and calls none of this accelerator's other steps.
        """
        compiled, captured = self.function(function, what), self.captured(function)
        return lambda *x: (compiled if self.compiler.name == "traced" else captured)(*x)

    def captured_on_batches(self, function: Callable[..., Outputs]) -> Callable[..., Outputs]:
        """As :meth:`captured`, for a function of a batch and then of values that are no tensors."""
        if not self.cuda_graphs:
            return function
        return _on_batches(function, self.captured, device=self.device)

    def watch(self, networks: nn.Module) -> None:
        """Look out for the user's own classes among ``networks``, before any step is called.

        If one cannot be compiled, the steps that call it run eagerly, and the run says why.
        """
        self.compiler.user_parts.add(networks)
        self.compiler.networks.append(networks)

    def end_warm_up(self) -> None:
        """Have policies and functions compiled at their next call, without an update."""
        self.is_warming_up = False

    @property
    def _is_eager(self) -> bool:
        return self.is_warming_up or self.captures.is_on_trial or not self.compiles

    def _here(self, batch: TensorDictBase) -> TensorDictBase:
        return batch if batch.device == self.device else batch.to(self.device, non_blocking=True)

    def _timed(self, function: Callable) -> Callable:
        """Count the calls that compile or capture as compile time, once where they are nested."""

        def timed(*arguments: Any) -> Any:
            if self._is_being_timed:
                return function(*arguments)
            before, start = self.compiler.attempts + self.captures.slow_calls, time.perf_counter()
            self._is_being_timed = True
            try:
                return function(*arguments)
            finally:
                self._is_being_timed = False
                if self.compiler.attempts + self.captures.slow_calls > before:
                    self.compile_seconds += time.perf_counter() - start

        return timed


def _on_batches(
    function: Callable[..., Outputs],
    speed_up: Callable[[Named], Named],
    tensors_of: Callable[[TensorDictBase], Outputs] = leaves,
    device: torch.device | None = None,
) -> Callable[..., Outputs]:
    """Apply ``speed_up``, which takes a function of tensors, to a function of a batch."""

    def flat(*arguments: Any) -> Outputs:
        *tensors, (keys, shape, names, others) = arguments
        entries = dict(zip(keys, tensors, strict=True))
        return function(
            TensorDict(entries, shape, device, names=names if any(names) else None), *others
        )

    fast = speed_up(flat)

    def call(batch: TensorDictBase, *others: Hashable) -> Outputs:
        tensors = tensors_of(batch)
        keys = _in_order(tuple(tensors))
        return fast(*map(tensors.get, keys), (keys, batch.shape, tuple(batch.names), others))

    return call


@functools.cache
def _in_order(keys: tuple) -> tuple:
    """A reset changes the order of a rollout's keys, which must not make a new graph."""
    return tuple(sorted(keys, key=str))


def _tensors_at(step: TensorDictBase, keys: list) -> dict[Any, Tensor]:
    tensors: dict[Any, Tensor] = {}
    for key in keys:
        value = step.get(key)
        tensors |= {key: value} if isinstance(value, Tensor) else leaves(value, key_parts(key))
    return tensors
