"""The keys of ``replay.*``, and the buffer that they describe."""

from dataclasses import dataclass
from typing import Any

import torch
from omegaconf import MISSING
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from trl_explore.data import SequenceReplayBuffer
from trl_explore.envs import FrameStack
from trl_explore.recipes.common.settings import (
    count,
    fraction,
    setting,
)
from trl_explore.runs import SettingError
from trl_explore.runs.resources import check_replay_fits
from trl_explore.transforms.keys import action_mask_key


@dataclass
class StorageConfig:
    """What every ``replay.*`` has."""

    capacity: int = count(100_000, "number of steps that the replay buffer holds", main=True)
    warmup_frames: int = count(10_000, "steps of random play before learning", main=True)
    on_cpu: bool = setting(
        False, "on a GPU: keep replay in main memory, and pin batches", resumable=True
    )
    memmap_dir: str | None = setting(
        None, "keep replay in memory-mapped files in this folder", resumable=True
    )

    def place_for(self, env: EnvBase) -> torch.device:
        return torch.device("cpu") if self.on_cpu or self.memmap_dir else env.device

    def build(
        self, env: EnvBase, example: TensorDictBase | None = None, tasks: int = 1, **options: Any
    ) -> SequenceReplayBuffer:
        """Return a buffer with these ``options``, if it fits in its place.

        ``example`` is a step of all envs, if it has more keys than the env's.
        With several ``tasks`` it is one task's, and there must be room for them all.
        """
        if (mask := action_mask_key(env)) is not None:
            options["observation_keys"] = [*options.get("observation_keys", ["observation"]), mask]
        stacks = [
            x.frames
            for x in env.modules()
            if isinstance(x, FrameStack) and x.is_along_the_first_dimension
        ]
        buffer = SequenceReplayBuffer(
            self.capacity,
            frame_stack=stacks[0] if stacks and mask is None else 1,
            device=(device := self.place_for(env)),
            memmap_dir=self.memmap_dir,
            pin_memory=device != env.device,
            prefetch=getattr(self, "prefetch", 0) or None,
            **options,
        )
        example = env.fake_tensordict() if example is None else example
        check_replay_fits(tasks * buffer.bytes_needed(example[::tasks]), device, self.memmap_dir)
        return buffer

    def check_holds(self, length: int, source: str, envs: int, stride: int = 1) -> None:
        """Wherever the write head is, one whole sequence must begin at a window's start."""
        for key, steps in (("capacity", length + stride - 1), ("warmup_frames", length)):
            if getattr(self, key) < steps * envs:
                raise SettingError(
                    f"replay.{key}={getattr(self, key)} is too small for windows of {length} steps "
                    f"({source}) from {envs} envs: raise it to {steps * envs}, lower "
                    "env.num_envs, or shorten the window."
                )

    def check_warms_up(self, total_frames: int, buffers: int = 1) -> None:
        if total_frames < self.warmup_frames * buffers:
            each = f" for each of {buffers} tasks" if buffers > 1 else ""
            raise SettingError(
                f"total_frames={total_frames} would end inside the warm-up: raise it, or "
                f"lower replay.warmup_frames={self.warmup_frames}{each}."
            )


@dataclass
class PrefetchingConfig(StorageConfig):
    prefetch: int = setting(
        0,
        "batches to sample ahead in threads; runs are then not repeatable",
        low=0,
        high=64,
        resumable=True,
    )


@dataclass
class CuriousReplayConfig(PrefetchingConfig):
    """A priority is ``count_weight * count_decay^visits + (loss + loss_eps)^loss_exponent``."""

    name: str = MISSING
    count_weight: float = setting(
        1e4, "curious, count: weight of the visit-count term", low=0, only="replay=curious,count"
    )
    count_decay: float = fraction(
        0.7, "curious, count: each visit multiplies that term by this", only="replay=curious,count"
    )
    loss_exponent: float = setting(
        0.7,
        "curious, adversarial, td: the loss's exponent",
        low=0,
        only="replay=curious,adversarial,td",
    )
    loss_eps: float = setting(
        0.01,
        "added to the loss in Curious Replay's priority",
        above=0,
        only="replay=curious,adversarial,td",
    )
    unseen: float = setting(1e5, "priority of a step that has never been sampled", above=0)

    def curiosity(self) -> dict[str, Any]:
        """Return the arguments of a ``CuriousSampler``."""
        keys = ("count_weight", "count_decay", "loss_exponent", "loss_eps", "unseen")
        return {"mode": self.name} | {key: getattr(self, key) for key in keys}
