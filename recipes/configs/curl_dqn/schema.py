"""The keys of the CURL recipe."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from trl_explore.recipes.configs.shared.envs import OWN_ENVS, AtariConfig, CatchConfig
from trl_explore.recipes.configs.shared.network import clipping_setting, eps_setting
from trl_explore.recipes.configs.shared.q_learning import QLearningConfig
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.recipes.configs.shared.settings import setting
from trl_explore.runs import SettingError

# Whether each variant has the contrastive loss, and whether its Q-loss sees augmented frames.
VARIANTS = {
    "curl": (True, True),
    "augment_only": (False, True),
    "plain": (False, False),
    "reference": (True, False),
}


@dataclass
class ContrastConfig:
    lr: float = setting(
        1e-4,
        "the encoder's learning rate on the contrastive loss",
        low=0,
        only="variant=curl,reference",
    )
    optimizer_eps: float = eps_setting(1e-8, only="variant=curl,reference")
    max_grad_norm: float | None = clipping_setting(None, only="variant=curl,reference")
    temperature: float | None = setting(
        0.1,
        "temperature of cosine scores; null: bilinear scores",
        above=0,
        only="variant=curl,reference",
    )
    key_update_rate: float = setting(
        0.05, "the key encoder's Polyak rate", above=0, high=1, only="variant=curl,reference"
    )


@dataclass
class AugmentConfig:
    max_shift: int = setting(4, "largest shift of a frame, in pixels", low=0)
    intensity: float = setting(
        0.05, "standard deviation of the change in intensity", low=0, high=0.5
    )
    overlay: float = setting(
        0.0, "largest share of a random texture that is blended into a frame", low=0, high=0.9
    )


@dataclass
class CURLConfig(QLearningConfig):
    GROUPS: ClassVar[dict[str, dict[str, Any]]] = RunConfig.GROUPS | {
        "env": {"catch": CatchConfig(), "atari": AtariConfig(), **OWN_ENVS}
    }

    variant: str = setting(
        "curl",
        "which parts of CURL to use; reference: no augmentation in the Q-loss",
        choices=tuple(VARIANTS),
    )
    curl: ContrastConfig = field(default_factory=ContrastConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)

    def check_together(self) -> None:
        super().check_together()
        has_weights = self.network.layers or self.network.encoder
        if VARIANTS[self.variant][0] and (self.replay.batch_size < 2 or not has_weights):
            raise SettingError("CURL needs network.layers, and replay.batch_size of 2 or more.")
