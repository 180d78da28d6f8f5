"""The keys that every recipe has."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from omegaconf import MISSING

from trl_explore.modules.encoders import NATURE_LAYERS
from trl_explore.recipes.configs.settings import Count, count, free_setting, setting
from trl_explore.runs import SettingError
from trl_explore.runs.compile.compilers import COMPILERS
from trl_explore.runs.loggers import LOGGERS

NATURE_CNN = [list(layer) for layer in NATURE_LAYERS]


@dataclass
class EnvConfig:
    name: str = MISSING
    num_envs: int = setting(16, "envs that step together", low=1)
    max_steps: int | None = setting(None, "time limit in training; null: the env's own", low=1)
    clip_reward: float | None = setting(None, "bound on the reward the learner sees", above=0)

    @property
    def clip_streams(self) -> Any:
        """``clip_reward``, as ``MixRewards`` takes it."""
        return None if self.clip_reward is None else {"reward": self.clip_reward}

    @property
    def as_typed(self) -> str:
        """The override that chose this task, for messages."""
        return f"env.id={self.id}" if hasattr(self, "id") else f"env={self.name}"


@dataclass
class LabyrinthConfig(EnvConfig):
    name: str = "labyrinth"
    size: int = setting(4, "cells along each side", low=2)


@dataclass
class AtariConfig(EnvConfig):
    name: str = "atari"
    id: str = setting("Freeway", "any ALE game")
    frame_stack: int = setting(1, "frames in an observation", low=1)
    full_size: bool = setting(False, "frames of 210x160, and not 84x84")
    episodic_life: bool = setting(True, "whether a lost life ends the learner's episode")
    sticky_actions: float = setting(0.0, "chance that an action repeats", low=0, high=1)


@dataclass
class GymConfig(EnvConfig):
    name: str = "gym"
    id: str = setting("CartPole-v1", "a Gymnasium id, or module:Name-v0 for your own")


@dataclass
class MiniGridConfig(EnvConfig):
    name: str = "minigrid"
    id: str = setting(
        "MiniGrid-DoorKey-8x8-v0", "a registered task, or module:Name-v0 for your own"
    )


@dataclass
class CatchConfig(EnvConfig):
    name: str = "catch"


@dataclass
class HIVConfig(EnvConfig):
    name: str = "hiv"
    partial: bool = setting(False, "hide the counts of infected cells")
    perturbation: float = setting(0.0, "how far patients differ, as a share", low=0, high=0.9)


@dataclass
class MuJoCoConfig(EnvConfig):
    name: str = "mujoco"
    id: str = setting("Hopper", "the task", choices=("HalfCheetah", "Swimmer", "Hopper"))


# The tasks with irregular gaps and discrete actions.
TIMED_ENVS = {"hiv": HIVConfig(), "windy": EnvConfig("windy"), "acrobot": EnvConfig("acrobot")}


@dataclass
class StorageConfig:
    """What every ``replay.*`` has."""

    capacity: Count = count(100_000, "steps kept")
    warmup_frames: Count = count(10_000, "steps of random play before learning")
    on_cpu: bool = free_setting(False, "on a GPU: keep replay in main memory, and pin batches")
    memmap_dir: str | None = free_setting(None, "keep replay in memory-mapped files in this folder")

    def check_holds(self, length: int, source: str, envs: int, stride: int = 1) -> None:
        """Wherever the write head is, one whole sequence must begin at a window's start."""
        for key, steps in (("capacity", length + stride - 1), ("warmup_frames", length)):
            if getattr(self, key) < steps * envs:
                raise SettingError(
                    f"replay.{key}={getattr(self, key)} is too small for windows of {length} steps "
                    f"({source}) from {envs} envs: raise it to {steps * envs}, or shorten the "
                    "window."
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
        0, "batches that threads draw ahead; runs then vary", low=0, high=64
    )


@dataclass
class TurnConfig:
    steps_per_turn: int = setting(4, "steps of each env between rounds of updates", low=1)


@dataclass
class EvalConfig:
    episodes: int = free_setting(32, "fresh episodes played with the final weights", low=1)
    max_steps: int | None = free_setting(None, "time limit; null: the env's, or 27,000", low=1)


@dataclass
class EpsilonEvalConfig(EvalConfig):
    epsilon: float = free_setting(0.01, "chance of a random action", low=0, high=1)


@dataclass
class PresetConfig:
    name: str = MISSING


@dataclass
class RunConfig:
    # What `preset=`, `env=` and the like choose from. A recipe adds its own.
    GROUPS: ClassVar[dict[str, dict[str, Any]]] = {
        "preset": {name: PresetConfig(name) for name in ("default", "paper", "smoke")},
        "env": {
            "labyrinth": LabyrinthConfig(),
            "atari": AtariConfig(),
            "gym": GymConfig(),
            "minigrid": MiniGridConfig(),
        },
    }

    # Why `device=auto` keeps this recipe on the CPU, if it does.
    SLOWER_ON_A_GPU: ClassVar[str | None] = None

    preset: PresetConfig = field(default_factory=PresetConfig)
    total_frames: Count = count(100_000, "agent steps, summed over envs", resumable=True)
    seed: int = setting(0, "fixes the whole run", low=0, high=2**62)
    device: str = free_setting("auto", "auto, cpu, cuda or cuda:N")
    compile: bool = free_setting(True, "compile the update; on CUDA, also use CUDA graphs")
    compiler: str = free_setting(
        "auto", "torch.compile, our tracer, or the faster that works", choices=COMPILERS
    )
    cuda_graphs: bool | None = free_setting(None, "null: as compile says")
    bf16: bool = free_setting(False, "run updates under bfloat16 autocast")
    tf32: bool = free_setting(True, "on CUDA, let float32 products and convolutions use TF32")
    threads: int | None = free_setting(None, "CPU threads; null: torch's choice", low=1, high=4096)
    out: str | None = setting(None, "the run folder; null: a new one under runs/")
    resume: str | None = setting(None, "a run folder to continue, with its saved config")
    init_from: str | None = setting(None, "a run folder whose networks a new run begins with")
    init_networks: Any = setting(None, "which of them, such as [bonus.encoder]; null: all")
    report_every: Count = count(10_000, "frames between rows of metrics.csv", resumable=True)
    checkpoint_every: Count = count(100_000, "frames between checkpoints", resumable=True)
    checkpoint_keep: int = free_setting(2, "checkpoints kept", low=1)
    checkpoint_replay: bool = free_setting(True, "save any replay too, for an exact resume")
    logger: str = free_setting("csv", "where figures go, besides metrics.csv", choices=LOGGERS)
    env: EnvConfig = MISSING
    eval: EvalConfig = field(default_factory=EvalConfig)

    def check_together(self) -> None:
        """Refuse settings that are each allowed, but cannot work with one another."""
        if self.init_networks is not None and (self.init_from is None or not self.init_networks):
            raise SettingError("init_networks needs init_from=RUN, and at least one name.")
