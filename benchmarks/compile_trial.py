"""One part in one mode of ``torch.compile``, against its eager twin."""

import json
import math
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch._inductor import config

from benchmarks.contenders.turns import now
from benchmarks.micro import in_turns
from benchmarks.parts import Part
from trl_explore.functional import leaves
from trl_explore.runs.compile.compilers import reason_of

_SECONDS_A_BURST = 0.1
_WARM_UP_CALLS = 4  # A CUDA graph is recorded only after a few.


def in_a_new_process(make: Callable[[], Part], mode: str) -> dict[str, dict[str, Any]]:
    """As :func:`trial`, with empty caches. A failure, even a crash, becomes an ``"error"``."""
    with (
        tempfile.TemporaryDirectory() as folder,
        # Inductor keeps its precompiled headers under TMPDIR, wherever its cache is.
        mock.patch.dict(os.environ, dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR"), folder)),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        try:
            return pool.submit(trial, make, {"mode": mode}).result()
        except Exception as error:
            return {mode: {"error": reason_of(error)}}


def trial(make: Callable[[], Part], options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the figures of the eager part, and of one that is compiled with these options."""
    (eager, batch), (twin, _) = (_seeded(make) for _ in range(2))
    batch, compiled = batch.apply(_contiguous), torch.compile(twin, **options)
    expected = _seeded(lambda: outcome(eager, eager, batch))
    has_a_loss = any(map(_is_a_loss, expected))  # A policy is timed without gradients.
    counters.clear()
    # Inductor would otherwise draw other random numbers.
    with config.patch(fallback_random=True), torch.set_grad_enabled(has_a_loss):
        began = now()
        found = _seeded(lambda: outcome(twin, compiled, batch))
        figures: dict[str, Any] = {"compile_seconds": now() - began}
        pairs = [(expected.get(key, 0 * x), x) for key, x in found.items()]
        pairs += [(x, 0 * x) for key, x in expected.items() if key not in found]
        figures["difference"] = max(_difference(*pair) for pair in pairs)
        figures["graph_breaks"] = sum(counters["graph_break"].values())
        graphs = counters["stats"]["unique_graphs"]
        for shift in range(1, _WARM_UP_CALLS + 1):
            outcome(twin, compiled, batch.apply(lambda x, by=shift: _contiguous(x.roll(by, 0))))
        calls: dict[str, Callable] = {
            "eager": lambda: outcome(eager, eager, batch),
            "compiled": lambda: outcome(twin, compiled, batch),
        }
        once = in_turns(calls, repeats=1, bursts=1)["eager"] / 1e3
        ms = in_turns(calls, repeats=math.ceil(_SECONDS_A_BURST / once))
        figures["recompiles"] = counters["stats"]["unique_graphs"] - graphs
        is_on_cuda = any(x.is_cuda for x in leaves(batch).values())
        peaks = {name: _peak_mb(call, is_on_cuda) for name, call in calls.items()}
    figures |= {"speed_up": ms["eager"] / ms["compiled"], "peak_mb": peaks["compiled"]}
    return {
        "eager": {"ms": ms["eager"], "peak_mb": peaks["eager"]},
        options.get("mode", "default"): {"ms": ms["compiled"]} | figures,
    }


def outcome(part: nn.Module, call: Callable, batch: TensorDictBase) -> dict[Any, Tensor]:
    """Return what a call gives or writes, and the gradients of its ``loss*`` entries."""
    torch.compiler.cudagraph_mark_step_begin()
    part.zero_grad()
    result = call(given := batch.copy())
    found = leaves(result) if isinstance(result, TensorDictBase) else {"loss": result}
    if losses := [x.sum() for key, x in found.items() if _is_a_loss(key) and x.requires_grad]:
        torch.stack(losses).sum().backward()
    gradients = {name: x.grad for name, x in part.named_parameters() if x.grad is not None}
    return leaves(given) | found | gradients


def _is_a_loss(key: Any) -> bool:
    return str(key).startswith("loss")


def _seeded(function: Callable) -> Any:
    torch.manual_seed(0)
    return function()


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _difference(expected: Tensor, found: Tensor) -> float:
    """The largest error, over the tensor's largest size or over 1 if that is more."""
    expected, found = expected.detach().double(), found.detach().double()
    are_alike = (expected == found) | (expected.isnan() & found.isnan())
    if are_alike.all():
        return 0.0
    error = (expected - found).abs().nan_to_num(math.inf, math.inf)[~are_alike].max()
    return float(error / expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1))


def _peak_mb(call: Callable, is_on_cuda: bool) -> float:
    """On a CPU, what one call allocates. On CUDA, all that torch holds, with a graph's pool."""
    if is_on_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_reserved() / 1e6
    with tempfile.TemporaryDirectory() as folder:
        with _quietly(), torch.profiler.profile(profile_memory=True) as profiler:
            call()
        profiler.export_chrome_trace(str(trace := Path(folder, "trace.json")))
        events = json.loads(trace.read_bytes())["traceEvents"]
    changes = [x["args"]["Bytes"] for x in sorted(events, key=_time) if x["name"] == "[memory]"]
    return torch.tensor([0, *changes]).cumsum(0).max().item() / 1e6


@contextmanager
def _quietly() -> Iterator[None]:
    """The profiler's C++ writes its own lines to the standard error."""
    with open(os.dup(2), "w") as usual, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(usual.fileno(), 2)


def _time(event: dict[str, Any]) -> float:
    return event.get("ts", 0)
