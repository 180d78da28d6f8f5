"""The keys of ``replay.*``."""

from dataclasses import dataclass
from typing import Any

from omegaconf import MISSING

from trl_explore.recipes.configs.shared.settings import Count, count, free_setting, setting
from trl_explore.runs import SettingError


@dataclass
class StorageConfig:
    """What every ``replay.*`` has."""

    capacity: Count = count(100_000, "number of steps that the replay buffer holds")
    warmup_frames: Count = count(10_000, "steps of random play before learning")
    on_cpu: bool = free_setting(False, "on a GPU: keep replay in main memory, and pin batches")
    memmap_dir: str | None = free_setting(None, "keep replay in memory-mapped files in this folder")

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
    prefetch: int = free_setting(
        0, "batches to sample ahead in threads; runs are then not repeatable", low=0, high=64
    )


@dataclass
class CuriousReplayConfig(PrefetchingConfig):
    """A priority is ``count_weight * count_decay^visits + (loss + loss_eps)^loss_exponent``."""

    name: str = MISSING
    count_weight: float = setting(
        1e4, "curious, count: weight of the visit-count term", low=0, only="replay=curious,count"
    )
    count_decay: float = setting(
        0.7,
        "curious, count: each visit multiplies that term by this",
        low=0,
        high=1,
        only="replay=curious,count",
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
