"""The keys of ``sac_bonus``."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from omegaconf import MISSING

from trl_explore.recipes.configs.shared.bonus import BonusChoices, BonusConfig, BonusLayersConfig
from trl_explore.recipes.configs.shared.envs import OWN_ENVS, DMControlConfig
from trl_explore.recipes.configs.shared.network import ConvNetworkConfig
from trl_explore.recipes.configs.shared.replay import StorageConfig
from trl_explore.recipes.configs.shared.run import EvalConfig, RunConfig, TurnConfig
from trl_explore.recipes.configs.shared.settings import free_setting, setting
from trl_explore.runs import SettingError
from trl_explore.transforms import MaxInfoReward


@dataclass
class NetworkConfig(ConvNetworkConfig):
    hidden_sizes: list[int] = setting([256, 256], "hidden widths, in the policy and each critic")
    critics: int = setting(2, "number of critics; the lowest value is used", low=1, high=64)


@dataclass
class ReplayConfig(StorageConfig):
    batch_size: int = setting(256, "transitions in a batch", low=1)


@dataclass
class LearnerConfig:
    frames_per_update: float = setting(1, "steps collected for each update", above=0)
    gamma: float = setting(0.99, "the discount factor", low=0, high=1)
    lr: float = setting(3e-4, "learning rate of the policy and the critics", low=0)
    final_lr_factor: float = setting(
        1.0, "learning rates decay linearly to this share of their first values", low=0, high=1
    )
    tau: float = setting(0.005, "the target networks' Polyak rate", above=0, high=1)
    temperature: float = setting(1.0, "initial weight of the entropy", above=0)
    temperature_lr: float = setting(
        3e-4, "learning rate of that weight and of maxinfo's; 0: fixed weights", low=0
    )
    target_entropy: float = setting(
        -1.0, "target entropy for each dimension of an action in [-1, 1]"
    )


@dataclass
class SACEvalConfig(EvalConfig):
    greedy: bool = free_setting(True, "take the policy's mean in place of a sample")


_BONUSES = BonusChoices(BonusConfig)


@dataclass
class SACConfig(RunConfig):
    GROUPS: ClassVar[dict[str, dict[str, Any]]] = RunConfig.GROUPS | {
        "env": OWN_ENVS | {"dmc": DMControlConfig()},
        "bonus": _BONUSES,
    }

    eval: SACEvalConfig = field(default_factory=SACEvalConfig)
    network: NetworkConfig = field(default_factory=NetworkConfig)
    actor: TurnConfig = field(default_factory=TurnConfig)
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    bonus: BonusConfig = MISSING
    encoder: BonusLayersConfig = field(default_factory=BonusLayersConfig)

    @property
    def is_maxinfo(self) -> bool:
        """Whether the first bonus enters the loss, in place of the reward."""
        return self.bonus.name != "none" and issubclass(
            self.bonus.kinds[self.bonus.name], MaxInfoReward
        )

    def check_together(self) -> None:
        super().check_together()
        self.bonus.check_with(_BONUSES)
        self.replay.check_warms_up(self.total_frames)
        if self.replay.capacity < (steps := self.env.num_envs * self.actor.steps_per_turn):
            raise SettingError(
                f"replay.capacity={self.replay.capacity} cannot hold one rollout: raise it to "
                f"{steps}, or lower env.num_envs or actor.steps_per_turn."
            )
        if self.is_maxinfo and (self.bonus.times or self.bonus.normalizer == "return"):
            raise SettingError(
                "bonus=maxinfo also scores actions that were never taken, so it takes neither "
                "bonus.times nor bonus.normalizer=return."
            )
