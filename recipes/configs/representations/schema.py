"""The keys of the representations recipe."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from omegaconf import MISSING

from trl_explore.recipes.configs.shared.encoder import ENCODERS, EncoderConfig
from trl_explore.recipes.configs.shared.network import EncoderChoice, clipping_setting, eps_setting
from trl_explore.recipes.configs.shared.replay import StorageConfig
from trl_explore.recipes.configs.shared.run import RunConfig, TurnConfig
from trl_explore.recipes.configs.shared.settings import Count, count, free_setting, setting


@dataclass
class LearnerConfig:
    frames_per_update: float = setting(32, "steps collected for each update", above=0)
    final_lr_factor: float = setting(
        0.0, "the learning rate decays linearly to this share", low=0, high=1
    )
    select_at: float = setting(
        0.15,
        "iic: share of the updates after which the best head is chosen",
        low=0,
        high=1,
        only="encoder=iic",
    )
    optimizer_eps: float = eps_setting(1e-8)
    max_grad_norm: float | None = clipping_setting(40.0)


@dataclass
class ProbeConfig:
    frames: Count = count(
        50_000, "number of fresh steps to probe on; 0: no probe", low=0, resumable=True
    )
    labels: Any = free_setting(
        None, "{category:{name:x}}, x being RAM addresses or a key of info; null: the game's own"
    )
    min_entropy: float = free_setting(
        0.6, "drop variables whose entropy is below this many nats", low=0
    )
    drop_repeats: bool = free_setting(
        True, "drop test frames that occur in other episodes, unless nearly all do"
    )
    max_epochs: int = free_setting(30, "largest number of epochs for one classifier", low=1)


@dataclass
class RepresentationsConfig(RunConfig):
    GROUPS: ClassVar[dict[str, dict[str, Any]]] = RunConfig.GROUPS | {
        "encoder": {name: EncoderConfig(name) for name in ENCODERS}
    }

    encoder: EncoderConfig = MISSING
    network: EncoderChoice = field(default_factory=EncoderChoice)
    replay: StorageConfig = field(default_factory=StorageConfig)
    actor: TurnConfig = field(default_factory=lambda: TurnConfig(16))
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    probe: ProbeConfig = field(default_factory=ProbeConfig)

    @property
    def sequence_length(self) -> int:
        return self.encoder.length if self.encoder.name == "cpc" else 1

    def check_together(self) -> None:
        super().check_together()
        self.encoder.check_together()
        self.replay.check_holds(self.sequence_length, "encoder.length", self.env.num_envs)
        self.replay.check_warms_up(self.total_frames)

    def unused_keys(self) -> dict[str, str]:
        replaced = ("size", "layers", "standardize") if self.network.encoder else ()
        return (
            super().unused_keys()
            | {"env.normalize_rewards": "this recipe learns from no reward"}
            | {f"encoder.{x}": "it is for network.encoder=null" for x in replaced}
        )
