"""MiniGrid's steps per second under each backend, with random actions and resets included."""

import time
from typing import Any

import torch
from torchrl.envs import InitTracker

from trl_explore.envs import MiniGrid

TASKS = ("DoorKey-8x8-v0", "MultiRoom-N6-v0", "KeyCorridorS6R3-v0", "ObstructedMaze-Full-v1")
_ENVS, _STEPS, _BURSTS = 128, 240, 15  # In all, one episode of the longest task.


def measure(device: str) -> dict[str, Any]:
    """128 envs take random actions through one wrapper. New layouts are part of the time."""
    figures = {}
    for task in TASKS:
        envs = {
            backend: MiniGrid(f"MiniGrid-{task}", _ENVS, backend=backend, device=device)
            for backend in ("torch", "envpool")
        }
        seconds = dict.fromkeys(envs, 0.0)
        wrapped = {backend: env.append_transform(InitTracker()) for backend, env in envs.items()}
        steps = {backend: env.reset() for backend, env in wrapped.items()}
        for _ in range(_BURSTS):
            for backend, env in wrapped.items():
                actions, start = (
                    torch.randint(7, (_STEPS, _ENVS), device=device),
                    time.perf_counter(),
                )
                for action in actions:
                    steps[backend] = env.step_and_maybe_reset(steps[backend].set("action", action))[
                        1
                    ]
                seconds[backend] += time.perf_counter() - start
        figures[task] = {backend: _ENVS * _STEPS * _BURSTS / x for backend, x in seconds.items()}
    return {"steps_per_second": figures}
