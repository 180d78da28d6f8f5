"""Single parts timed in one process: the recurrent scan, and replay."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks.contenders.turns import now
from trl_explore.data import SequenceReplayBuffer
from trl_explore.envs import Labyrinth
from trl_explore.modules import ResetGRU


def in_turns(
    calls: dict[str, Callable[[], object]], repeats: int, bursts: int = 9
) -> dict[str, float]:
    """Return each call's median milliseconds over alternating bursts, after one to warm up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(bursts + 1):
        for name, call in calls.items():
            start = now()
            for _ in range(repeats):
                call()
            times[name].append(1e3 * (now() - start) / repeats)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def scan(device: str) -> dict[str, Any]:
    """Forward and backward over 32 sequences of 48 steps, from 32 inputs to 128 units."""
    ours, stock = ResetGRU(32, 128).to(device), nn.GRU(32, 128, batch_first=True).to(device)
    inputs = torch.randn(32, 48, 32, device=device, requires_grad=True)
    grad, state = torch.randn(32, 48, 128, device=device), torch.zeros(32, 128, device=device)
    starts = torch.rand(32, 48, device=device) < 0.04
    compiled = torch.compile(ours.scan, fullgraph=True)
    calls: dict[str, Callable[[], object]] = {
        "nn.GRU": lambda: stock(inputs)[0].backward(grad),
        "eager": lambda: ours.scan(inputs, state, starts).backward(grad),
        "compiled": lambda: compiled(inputs, state, starts).backward(grad),
    }
    start = time.perf_counter()
    calls["compiled"]()
    seconds = time.perf_counter() - start
    return {"compile_seconds": seconds, "ms": in_turns(calls, repeats=10, bursts=41)}


def replay(device: str) -> dict[str, Any]:
    """Sample 32 windows of 48 steps from a full buffer, and update their priorities."""
    steps = Labyrinth(num_envs=50, device=device).rollout(200, break_when_any_done=False)
    steps["state"] = torch.zeros(50, 200, 256, device=device)
    steps["next", "done"][:, -1] = True  # So that the same steps can follow again.
    priorities = torch.rand(32, device=device)

    def make_call(capacity: int) -> Callable[[], object]:
        buffer = SequenceReplayBuffer(
            capacity, burn_in=16, unroll=32, batch_size=32, state_keys=["state"], device=device
        )
        for _ in range(capacity // steps.numel() + 1):
            buffer.extend(steps)
        return lambda: buffer.update_priority(buffer.sample()["index"][:, 0], priorities)

    return {"ms": in_turns({"1e5": make_call(10**5), "1e6": make_call(10**6)}, repeats=100)}
