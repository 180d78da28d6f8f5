"""Compiling updates and policies, and capturing them as CUDA graphs."""

import functools
import os
import shutil
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CudaGraphModule, TensorDictModuleBase
from torch import Tensor

from trl_explore.runs.optimizer import Gradients, Optimizer
from trl_explore.runs.tracing import build, compile_flat

Step = Callable[[TensorDictBase], TensorDictBase]

_CALLS_BEFORE_CAPTURE = 3


class Accelerator:
    """Make the steps of a training loop fast, and keep count of the time that costs.

    Each step is compiled as one graph of fixed shapes; a graph break is an error. Without a C++
    compiler it says so, and the steps run uncompiled.

    Args:
        device: where the steps run.
        compile: whether to compile.
        cuda_graphs: whether to capture steps on CUDA. By default, whenever ``compile`` is set.
        bf16: whether updates run under bfloat16 autocast.
        backend: ``torch.compile``'s back end.

    Attributes:
        update_graphs: how many graphs the updates have needed.
    """

    def __init__(
        self,
        device: torch.device,
        *,
        compile: bool = True,
        cuda_graphs: bool | None = None,
        bf16: bool = False,
        backend: str = "inductor",
    ) -> None:
        self.device, self.bf16, self.backend = device, bf16, backend
        self.cuda_graphs = device.type == "cuda" and (
            compile if cuda_graphs is None else cuda_graphs
        )
        missing = missing_build_tool() if compile and backend == "inductor" else None
        if missing:
            print(f"{missing} was not found, so this run is not compiled.", file=sys.stderr)
        self.compiles = compile and not missing
        self.compile_seconds, self.update_graphs = 0.0, 0
        self._slow_calls = _CALLS_BEFORE_CAPTURE if self.cuda_graphs else int(self.compiles)

    def update(
        self, objective: Step, optimizer: Optimizer, after: Callable[[], None] | None = None
    ) -> Step:
        """Return a step that minimises the sum of ``objective``'s ``loss_*`` entries on a batch.

        The step returns all of the objective's entries, detached, and leaves the batch as it was.
        The losses, their gradients and the clipping are one graph. The optimiser is already one
        fused kernel, so it runs as it is, followed by ``after``. A CUDA graph holds all of these.

        Once compiled, the step sees tensors that change in place, and no change to a Python value.
        """

        def differentiate(batch: TensorDictBase) -> tuple[Gradients, TensorDictBase]:
            # Autocast's cache of cast weights would go stale inside a CUDA graph.
            with torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
                results = objective(batch)
            losses = [value for key, value in results.items() if key.startswith("loss_")]
            return optimizer.gradients(torch.stack(losses).sum()), results.detach()

        graphs: dict[frozenset, _UpdateGraph] = {}

        def step(batch: TensorDictBase) -> TensorDictBase:
            if self.compiles:
                tensors = _leaves(batch)
                kind = frozenset((key, x.shape, x.dtype) for key, x in tensors.items())
                if kind not in graphs:
                    graphs[kind] = _UpdateGraph(differentiate, batch, self.backend)
                    self.update_graphs += 1
                gradients, results = graphs[kind](tensors)
            else:
                gradients, results = differentiate(batch.copy())
            optimizer.apply(gradients)
            if after is not None:
                after()
            return results

        captured = self._captured(step, in_keys=[], out_keys=[])
        return self._timed(lambda batch: captured(self._here(batch)), self._slow_calls)

    def policy(self, policy: TensorDictModuleBase) -> Step:
        """Return a policy for a ``Collector`` with ``trust_policy=True``.

        On a CPU it is left as it is: one step of a small network is too short to gain.
        """
        if self.device.type != "cuda":
            return policy
        step = torch.no_grad()(self._compiled(policy.forward))
        captured = self._captured(step, in_keys=policy.in_keys, out_keys=policy.out_keys)

        def act(tensordict: TensorDictBase) -> TensorDictBase:
            # A graph takes the same keys at every call, whatever else the env carries.
            outputs = captured(tensordict.select(*policy.in_keys))
            return tensordict.update(outputs.select(*policy.out_keys))

        return self._timed(act, self._slow_calls)

    def function(self, function: Callable) -> Callable:
        """Return a compiled function of tensors, such as a bonus's ``score_step``."""
        return self._timed(self._compiled(function), slow_calls=int(self.compiles))

    def _here(self, batch: TensorDictBase) -> TensorDictBase:
        return batch if batch.device == self.device else batch.to(self.device)

    def _compiled(self, function: Callable) -> Callable:
        if not self.compiles:
            return function
        backend = functools.partial(build, backend=self.backend)
        return torch.compile(function, fullgraph=True, dynamic=False, backend=backend)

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


class _UpdateGraph:
    """``differentiate``, compiled for batches with the keys and shapes of one."""

    def __init__(self, differentiate: Callable, batch: TensorDictBase, backend: str) -> None:
        self.keys = sorted(_leaves(batch))
        self.names: list[tuple[str, ...]] = []
        self.has_gradient: list[bool] = []

        def flat(*tensors: Tensor) -> list[Tensor]:
            values = dict(zip(self.keys, tensors, strict=True))
            gradients, results = differentiate(TensorDict(values, batch.shape, names=batch.names))
            leaves = _leaves(results)
            self.names = list(leaves)
            self.has_gradient = [gradient is not None for gradient in gradients]
            return [*leaves.values(), *(x for x in gradients if x is not None)]

        # Copies, since two keys may hold one tensor in this batch and not in the next.
        examples = [batch.get(key).detach().contiguous().clone() for key in self.keys]
        self.compiled = compile_flat(flat, examples, backend)

    def __call__(self, tensors: dict[Any, Tensor]) -> tuple[Gradients, TensorDictBase]:
        outputs = iter(self.compiled(*[tensors[key] for key in self.keys]))
        results = TensorDict(
            {name if name[1:] else name[0]: next(outputs) for name in self.names}, batch_size=[]
        )
        return [next(outputs) if has else None for has in self.has_gradient], results


def _leaves(batch: TensorDictBase, prefix: tuple[str, ...] = ()) -> dict[tuple[str, ...], Tensor]:
    leaves = {}
    for key, value in batch.items():
        if isinstance(value, Tensor):
            leaves[*prefix, key] = value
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
