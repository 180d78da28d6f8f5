"""Compiling updates and policies, and capturing them as CUDA graphs."""

import os
import shutil
import sys
import sysconfig
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CudaGraphModule, TensorDictModuleBase, set_interaction_type
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor

from trl_explore.runs.inductor import tuned_for
from trl_explore.runs.optimizer import Gradients, Optimizer
from trl_explore.runs.tracing import Named, compile_named

Step = Callable[[TensorDictBase], TensorDictBase]

_CALLS_BEFORE_CAPTURE = 3


class Accelerator:
    """Make the steps of a training loop fast, and keep count of the time that costs.

    Each step is compiled as one graph of fixed shapes, and reading a tensor's value is an error. It
    then sees tensors that change in place, and no change to a Python value. Without a C++ compiler
    it says so, and the steps run uncompiled.

    Args:
        device: where the steps run.
        compile: whether to compile.
        cuda_graphs: whether to capture steps on CUDA. By default, whenever ``compile`` is set.
        bf16: whether updates run under bfloat16 autocast.
        backend: ``torch.compile``'s back end.
        warm_up: whether, on a CPU, policies and functions run uncompiled until the first update.
            They are then compiled with it, and none waits alone for the C++ headers.

    Attributes:
        graphs: how many have been compiled.
        recompiles: how many of those were for a step that already had one.
        is_warming_up: whether they still wait.
    """

    def __init__(
        self,
        device: torch.device,
        *,
        compile: bool = True,
        cuda_graphs: bool | None = None,
        bf16: bool = False,
        backend: str = "inductor",
        warm_up: bool = False,
    ) -> None:
        self.device, self.bf16, self.backend = device, bf16, backend
        self.cuda_graphs = device.type == "cuda" and (
            compile if cuda_graphs is None else cuda_graphs
        )
        missing = missing_build_tool() if compile and backend == "inductor" else None
        if missing:
            print(f"{missing} was not found, so this run is not compiled.", file=sys.stderr)
        self.compiles = compile and not missing
        self.compile_seconds, self.graphs, self.recompiles = 0.0, 0, 0
        self._slow_calls = _CALLS_BEFORE_CAPTURE if self.cuda_graphs else int(self.compiles)
        self.is_warming_up = warm_up and device.type == "cpu"
        self._waiting: list[tuple[dict, Hashable, Named, list[Tensor]]] = []

    def update(
        self, objective: Step, optimizer: Optimizer, after: Callable[[], None] | None = None
    ) -> Step:
        """Return a step that minimises the sum of ``objective``'s ``loss_*`` entries on a batch.

        The step returns all of the objective's entries, detached, and leaves the batch as it was.
        The losses, their gradients and the clipping are one graph. The optimiser is already one
        fused kernel, so it runs as it is, followed by ``after``. A CUDA graph holds all of these.
        """

        def differentiate(batch: TensorDictBase) -> tuple[Gradients, TensorDictBase]:
            # Autocast's cache of cast weights would go stale inside a CUDA graph.
            with torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
                results = objective(batch)
            losses = [value for key, value in results.items() if key.startswith("loss_")]
            return optimizer.gradients(torch.stack(losses).sum()), results.detach()

        def flat(batch: TensorDictBase) -> dict[Any, Tensor]:
            gradients, results = differentiate(batch)
            return _leaves(results) | {i: x for i, x in enumerate(gradients) if x is not None}

        compiled, weights = self._graphs_of_batches(flat), sum(map(len, optimizer.groups))

        def step(batch: TensorDictBase) -> TensorDictBase:
            self.is_warming_up = False
            if self.compiles:
                outputs = compiled(batch, _leaves(batch))
                gradients = [outputs.pop(place, None) for place in range(weights)]
                results = TensorDict(outputs, batch_size=[])
            else:
                gradients, results = differentiate(batch.copy())
            optimizer.apply(gradients)
            if after is not None:
                after()
            return results

        captured = self._captured(step, in_keys=[], out_keys=[])
        return self._timed(lambda batch: captured(self._here(batch)), self._slow_calls)

    def policy(self, policy: TensorDictModuleBase) -> Step:
        """Return a policy for a ``Collector`` with ``trust_policy=True``."""
        if not (self.compiles or self.cuda_graphs):
            # Given a module, the collector would try it once, and use up random numbers.
            return lambda step: policy(step)

        @torch.no_grad()
        def flat(step: TensorDictBase) -> dict[Any, Tensor]:
            step = policy(step)
            return {key: step.get(key) for key in policy.out_keys}

        compiled = self._graphs_of_batches(flat)

        def act(step: TensorDictBase) -> TensorDictBase:
            inputs = {key: step.get(key) for key in policy.in_keys}
            for key, value in (compiled(step, inputs) if self.compiles else flat(step)).items():
                step.set(key, value)
            return step

        captured = self._captured(act, in_keys=policy.in_keys, out_keys=policy.out_keys)

        def replay(step: TensorDictBase) -> TensorDictBase:
            # A CUDA graph takes the same keys at every call, whatever else the env carries.
            return step.update(captured(step.select(*policy.in_keys)).select(*policy.out_keys))

        return self._timed(replay if self.cuda_graphs else act, self._slow_calls)

    def function(self, function: Callable[..., dict[Any, Tensor]]) -> Callable:
        """Return a compiled function from tensors to named tensors, as is a bonus's ``score_step``.

        It takes no gradients.
        """
        if not self.compiles:
            return function
        graphs: dict[Hashable, Named] = {}

        def call(*tensors: Tensor) -> dict[Any, Tensor]:
            if (kind := tuple((x.shape, x.dtype) for x in tensors)) not in graphs:
                self._add_graph(graphs, kind, torch.no_grad()(function), tensors)
            return graphs[kind](*tensors)

        return self._timed(call, slow_calls=1)

    def end_warm_up(self) -> None:
        """Compile what has waited, without an update."""
        self.is_warming_up = False
        if self._waiting:
            self._timed(self._compile_waiting, slow_calls=1)()

    def _graphs_of_batches(self, function: Callable[[TensorDictBase], dict]) -> Callable:
        """Return a function of a batch and its tensors, compiled for each kind that it meets."""
        graphs: dict[Hashable, Named] = {}
        orders: dict[Hashable, list] = {}

        def call(batch: TensorDictBase, tensors: dict[Any, Tensor]) -> dict[Any, Tensor]:
            # A set, since a reset changes the order of a rollout's keys.
            kind = frozenset((key, x.shape, x.dtype) for key, x in tensors.items())
            if kind not in graphs:
                keys = orders[kind] = sorted(tensors, key=str)

                def flat(*values: Tensor) -> dict[Any, Tensor]:
                    entries = dict(zip(keys, values, strict=True))
                    return function(TensorDict(entries, batch.shape, names=batch.names))

                self._add_graph(graphs, kind, flat, [tensors[key] for key in keys])
            return graphs[kind](*[tensors[key] for key in orders[kind]])

        return call

    def _add_graph(
        self, graphs: dict, kind: Hashable, function: Named, examples: Sequence[Tensor]
    ) -> None:
        self.graphs, self.recompiles = self.graphs + 1, self.recompiles + bool(graphs)
        # Copies, since two arguments may be one tensor in this call and not in the next.
        copies = [x.detach().contiguous().clone() for x in examples]
        # A policy may be recorded later, outside the collector that told it to explore.
        as_now = set_interaction_type(interaction_type())(function)
        self._waiting.append((graphs, kind, as_now, copies))
        if self.is_warming_up:
            graphs[kind] = function
        else:
            self._compile_waiting()

    def _compile_waiting(self) -> None:
        """The newest is the update. Its long tracing goes first, while the headers are built."""
        waiting, self._waiting = self._waiting[::-1], []
        with tuned_for(self.device) if self.backend == "inductor" else nullcontext():
            compiled = [compile_named(*job[2:], self.backend) for job in waiting]
        for (graphs, kind, *_), graph in zip(waiting, compiled, strict=True):
            graphs[kind] = graph

    def _here(self, batch: TensorDictBase) -> TensorDictBase:
        return batch if batch.device == self.device else batch.to(self.device, non_blocking=True)

    def _captured(self, step: Step, in_keys: list, out_keys: list) -> Step:
        if not self.cuda_graphs:
            return step
        return CudaGraphModule(step, _CALLS_BEFORE_CAPTURE, in_keys, out_keys, self.device)

    def _timed(self, function: Callable, slow_calls: int) -> Callable:
        """Count the first calls, which compile or capture, as compile time."""

        def timed(*arguments: Any) -> Any:
            nonlocal slow_calls
            if not slow_calls:
                return function(*arguments)
            slow_calls, start = slow_calls - 1, time.perf_counter()
            result = function(*arguments)
            self.compile_seconds += time.perf_counter() - start
            return result

        return timed


def _leaves(batch: TensorDictBase, prefix: tuple[str, ...] = ()) -> dict[Any, Tensor]:
    leaves: dict[Any, Tensor] = {}
    for key, value in batch.items():
        if isinstance(value, Tensor):
            leaves[(*prefix, key) if prefix else key] = value
        else:
            leaves |= _leaves(value, (*prefix, key))
    return leaves


def missing_build_tool() -> str | None:
    """Name what Inductor needs and this machine lacks, if anything."""
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", default)
    if shutil.which(compiler) is None:
        return f"A C++ compiler ({compiler})"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python.h, which the C++ compiler needs,"
    return None
