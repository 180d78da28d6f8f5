"""The keys of the DQN recipe."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from omegaconf import MISSING

from trl_explore.recipes.configs.shared.bonus import BonusChoices, BonusConfig, BonusLayersConfig
from trl_explore.recipes.configs.shared.envs import TIMED_ENVS, CatchConfig
from trl_explore.recipes.configs.shared.network import clipping_setting
from trl_explore.recipes.configs.shared.q_learning import QLearningConfig
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.recipes.configs.shared.settings import setting


@dataclass
class ReplayedBonusConfig(BonusConfig):
    max_grad_norm: float | None = clipping_setting(40.0)
    batch_size: int = setting(16, "sequences in a batch that trains the bonus", low=1)
    length: int = setting(8, "steps in each of those sequences", low=1)
    update_every: int = setting(4, "learner updates for each update of the bonus", low=1)


_BONUSES = BonusChoices(ReplayedBonusConfig)


@dataclass
class DQNConfig(QLearningConfig):
    GROUPS: ClassVar[dict[str, dict[str, Any]]] = RunConfig.GROUPS | {
        "env": RunConfig.GROUPS["env"]
        | {"catch": CatchConfig()}
        | {name: TIMED_ENVS[name] for name in ("windy", "acrobot")},
        "bonus": _BONUSES,
    }

    bonus: ReplayedBonusConfig = MISSING
    encoder: BonusLayersConfig = field(default_factory=BonusLayersConfig)

    def check_together(self) -> None:
        super().check_together()
        self.bonus.check_with(_BONUSES)
        if self.bonus.scales:
            self.replay.check_holds(self.bonus.length, "bonus.length", self.env.num_envs)
