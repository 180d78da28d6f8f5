"""The keys of the representations recipe."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from omegaconf import MISSING
from trl_explore.recipes.configs.common import RunConfig
from trl_explore.recipes.configs.encoder import ENCODERS, EncoderConfig
from trl_explore.recipes.configs.settings import Count, count, free_setting, setting

from trl_explore.runs import SettingError


@dataclass
class ReplayConfig:
    capacity: Count = count(100_000, "steps kept")
    warmup_frames: Count = count(10_000, "steps of play before learning")
    on_cpu: bool = free_setting(False, "keep replay in main memory when training on a GPU")
    memmap_dir: str | None = free_setting(None, "keep replay in memory-mapped files in this folder")


@dataclass
class LearnerConfig:
    steps_per_turn: int = setting(16, "steps of each env between rounds of updates", low=1)
    frames_per_update: float = setting(32, "steps collected for each update", above=0)
    final_lr_factor: float = setting(0.0, "the rate falls linearly to this share", low=0, high=1)
    select_at: float = setting(0.15, "iic: share of the updates before it picks", low=0, high=1)
    adam_eps: float = setting(1e-8, "Adam's epsilon", above=0)
    max_grad_norm: float = setting(40.0, "cap on the gradient's norm", above=0)


@dataclass
class ProbeConfig:
    frames: Count = count(50_000, "fresh steps to probe on; 0: no probe", low=0, resumable=True)
    labels: Any = free_setting(
        None, "{category:{name:x}}, x being RAM addresses or a key of info; null: the game's own"
    )
    min_entropy: float = free_setting(0.6, "variables with fewer nats are dropped", low=0)
    drop_repeats: bool = free_setting(True, "drop test frames that also occur in other episodes")
    max_epochs: int = free_setting(30, "most passes for one classifier", low=1)


@dataclass
class RepresentationsConfig(RunConfig):
    GROUPS: ClassVar[dict[str, dict[str, Any]]] = RunConfig.GROUPS | {
        "encoder": {name: EncoderConfig(name) for name in ENCODERS}
    }

    encoder: EncoderConfig = MISSING
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    probe: ProbeConfig = field(default_factory=ProbeConfig)

    @property
    def sequence_length(self) -> int:
        return self.encoder.length if self.encoder.name == "cpc" else 1

    def check_together(self) -> None:
        super().check_together()
        self.encoder.check_together()
        needed, replay = self.sequence_length * self.env.num_envs, self.replay
        for key in ("capacity", "warmup_frames"):
            if getattr(replay, key) < needed:
                raise SettingError(
                    f"replay.{key}={getattr(replay, key)} is too small for {self.sequence_length} "
                    f"steps of each of {self.env.num_envs} envs: raise it to {needed}."
                )
        if self.total_frames < replay.warmup_frames:
            raise SettingError(
                f"total_frames={self.total_frames} would end inside the warm-up: raise it, or "
                f"lower replay.warmup_frames={replay.warmup_frames}."
            )
