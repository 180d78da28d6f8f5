"""Scoring plus update on one rollout: our bonuses against those of `rllte-core`, in turns.

The networks, the minibatch and the single pass of Adam over the rollout are its defaults.
"""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from benchmarks.micro import in_turns
from trl_explore import transforms
from trl_explore.envs import Atari, MiniGrid
from trl_explore.modules import ConvEncoder, FlatEncoder
from trl_explore.modules.encoders import VectorEncoder
from trl_explore.objectives import IntrinsicLoss
from trl_explore.runs import Accelerator, Optimizer

_EMBEDDING, _HIDDEN, _MINIBATCH, _RATE = 128, 256, 256, 1e-3
# Its class names, and our arguments that match its defaults.
_BONUSES: dict[str, dict[str, Any]] = {
    "RIDE": {},
    "E3B": {},
    "RND": {"whiten": True},
    "ICM": {},
    "Disagreement": {"members": 4},
}


def _ours(name: str, env: EnvBase, rollout: TensorDictBase, accelerator: Accelerator) -> Callable:
    shape = env.full_observation_spec_unbatched["observation"].shape
    encoder: nn.Module = VectorEncoder(FlatEncoder(shape), shape.numel(), _HIDDEN, _EMBEDDING)
    if isinstance(env, Atari):
        encoder = nn.Sequential(ConvEncoder(shape, _EMBEDDING), nn.ReLU())
    kind = getattr(transforms, f"{name}Reward")
    bonus = kind.from_env(env, encoder=encoder, hidden_size=_HIDDEN, **_BONUSES[name])
    update = accelerator.update(IntrinsicLoss(bonus), Optimizer({bonus: _RATE}, eps=1e-8))
    keys = ["observation", "action", ("next", "observation"), ("next", "done")]

    def turn() -> None:
        steps = bonus.follow(rollout.copy()).select(*keys).reshape(-1)
        for rows in torch.randperm(len(steps), device=steps.device).split(_MINIBATCH):
            update(steps[rows])

    return turn


def _theirs(name: str, env: EnvBase, rollout: TensorDictBase) -> Callable:
    from rllte.common.utils import TorchRunningMeanStd
    from rllte.xplore import reward

    def by_time(*key: str) -> Tensor:
        return rollout[key].transpose(0, 1).contiguous()

    def seen(*key: str) -> Tensor:
        frames = by_time(*key, "observation").float()
        return frames if isinstance(env, Atari) else frames.flatten(2)

    # In its own layout and dtype, prepared outside the timing.
    samples = {"observations": seen(), "actions": by_time("action")}
    for key in ("reward", "terminated", "truncated"):
        samples[f"{key}s"] = by_time("next", key).squeeze(-1)
    samples["next_observations"] = seen("next")
    shape = tuple(samples["observations"].shape[2:])
    spaces = SimpleNamespace(
        observation_space=gym.spaces.Box(0, 255, shape, np.float32),
        action_space=gym.spaces.Discrete(env.action_spec.n),
        unwrapped=SimpleNamespace(num_envs=len(rollout)),
    )
    bonus = getattr(reward, name)(spaces, device=str(env.device), obs_norm_type="none")
    if name == "RND":  # Asking for this above would first play 2,560 steps of a real env.
        bonus.obs_norm_type, bonus.obs_norm = "rms", TorchRunningMeanStd(shape=shape)

    def turn() -> None:
        for step in range(rollout.shape[1]) if name == "RIDE" else ():
            bonus.watch(*(values[step] for values in samples.values()))
        bonus.compute(samples)

    return turn


def _race(env: EnvBase, steps: int, bursts: int) -> dict[str, Any]:
    rollout = env.rollout(steps, break_when_any_done=False)
    # Episodes end where the rollout does, so that it can follow itself.
    rollout["next", "done"][:, -1] = rollout["next", "truncated"][:, -1] = True
    results = {}
    for name in _BONUSES:
        torch.compiler.reset()
        calls = {"rllte": _theirs(name, env, rollout)}
        for mode in ("eager", "compiled"):
            accelerator = Accelerator(env.device, compile=mode == "compiled")
            calls[mode] = _ours(name, env, rollout, accelerator)
        start = time.perf_counter()
        calls["compiled"]()
        seconds = time.perf_counter() - start
        results[name] = {"compile_seconds": seconds, "ms": in_turns(calls, 1, bursts)}
    return results


def measure(device: str) -> dict[str, Any]:
    """Grids are the PPO recipe's default rollout. Pixels are 8 games for 128 steps."""
    grids = MiniGrid("MiniGrid-DoorKey-8x8-v0", 64, device=device)
    return {
        "grids": _race(grids, 64, 9),
        "pixels": _race(Atari("Freeway", 8, device=device), 128, 9),
    }
