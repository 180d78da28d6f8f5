"""MiniGrid's steps per second under each backend, with random actions and resets included."""

import statistics
import time
from typing import Any

import torch
from torchrl.envs import InitTracker

from trl_explore.envs import MiniGrid

TASKS = ("DoorKey-8x8-v0", "MultiRoom-N6-v0", "KeyCorridorS6R3-v0", "ObstructedMaze-Full-v1")
_ENVS, _STEPS = 128, 240  # Two of MultiRoom's whole episodes, whose layouts cost the most.


def measure(device: str) -> dict[str, Any]:
    figures = {}
    for task in TASKS:
        envs = {
            backend: MiniGrid(f"MiniGrid-{task}", _ENVS, backend=backend, device=device)
            for backend in ("torch", "envpool")
        }
        rates: dict[str, list[float]] = {backend: [] for backend in envs}
        wrapped = {backend: env.append_transform(InitTracker()) for backend, env in envs.items()}
        steps = {backend: env.reset() for backend, env in wrapped.items()}
        for _ in range(9):
            for backend, env in wrapped.items():
                actions, start = (
                    torch.randint(7, (_STEPS, _ENVS), device=device),
                    time.perf_counter(),
                )
                for action in actions:
                    steps[backend] = env.step_and_maybe_reset(steps[backend].set("action", action))[
                        1
                    ]
                rates[backend].append(actions.numel() / (time.perf_counter() - start))
        figures[task] = {backend: statistics.median(own) for backend, own in rates.items()}
    return {"steps_per_second": figures}
