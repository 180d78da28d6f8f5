"""The keys of the PPO recipe."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, ClassVar

from omegaconf import MISSING

from trl_explore.recipes.configs.shared.bonus import BonusChoices, BonusConfig, BonusLayersConfig
from trl_explore.recipes.configs.shared.collector import COLLECTORS, CollectorConfig
from trl_explore.recipes.configs.shared.envs import EnvConfig
from trl_explore.recipes.configs.shared.network import (
    ConvNetworkConfig,
    clipping_setting,
    eps_setting,
    standardize_setting,
)
from trl_explore.recipes.configs.shared.run import EvalConfig, RunConfig, TurnConfig
from trl_explore.recipes.configs.shared.settings import Count, count, free_setting, setting
from trl_explore.runs import SettingError


@dataclass
class SocialConfig(EnvConfig):
    name: str = "social"


@dataclass
class NetworkConfig(ConvNetworkConfig):
    recurrent: bool = setting(True, "whether the network has a GRU")
    input_size: int = setting(128, "width of the observation's features", low=1)
    hidden_size: int = setting(128, "width of the GRU", low=1)
    head_size: int = setting(64, "width of the policy's and the values' hidden layer", low=1)
    standardize: bool = standardize_setting(True)
    presence: bool = setting(
        False, "for grids: also read which kinds of cell are in view", only="network.encoder=null"
    )
    layer_norm: bool = setting(
        False, "for grids and vectors: normalise the encoder's layers", only="network.encoder=null"
    )


@dataclass
class LearnerConfig:
    chunk_steps: int = setting(16, "number of steps to backpropagate through", low=1)
    minibatches: int = setting(4, "number of minibatches in an epoch", low=1)
    epochs: int = setting(4, "number of passes over each rollout", low=1)
    bonus_share: float = setting(
        0.25, "share of a minibatch that the bonus trains on", above=0, high=1
    )
    gamma: float = setting(0.99, "the discount factor", low=0, high=1)
    lmbda: float = setting(0.95, "GAE's lambda", low=0, high=1)
    extrinsic_weight: float = setting(
        1.0, "weight of the task's reward; 0: learn from the bonus alone"
    )
    clip_total: float | None = setting(
        None, "with one value head: clip the summed reward to this size", above=0
    )
    value_heads: int = setting(
        1, "number of value heads; with 2, the bonus has its own", low=1, high=2
    )
    bonus_gamma: float = setting(
        0.99,
        "with two value heads: the bonus's discount",
        low=0,
        high=1,
        only="learner.value_heads=2",
    )
    bonus_episodic: bool = setting(
        False,
        "with two value heads: the bonus's return ends with the episode",
        only="learner.value_heads=2",
    )
    clip_epsilon: float = setting(0.2, "PPO's clipping range for the probability ratio", above=0)
    clip_value: float | None = setting(
        0.2, "clipping range for the value; null: no clipping", above=0
    )
    entropy_coeff: float = setting(0.01, "the entropy's weight", low=0)
    critic_coeff: float = setting(0.5, "the value loss's weight", low=0)
    normalize_advantage: bool = setting(True, "standardise each minibatch's advantages")
    lr: float = setting(1e-3, "the policy's learning rate", low=0)
    final_lr_factor: float = setting(
        1.0, "learning rates decay linearly to this share of their first values", low=0, high=1
    )
    lr_decay_frames: Count | None = count(
        None, "frames over which the learning rates decay; null: total_frames"
    )
    optimizer_eps: float = eps_setting(1e-5)
    max_grad_norm: float | None = clipping_setting(0.5)


@dataclass
class PPOBonusConfig(BonusConfig):
    optimizer_eps: float = eps_setting(1e-5)
    max_grad_norm: float | None = clipping_setting(0.5)


@dataclass
class PPOEvalConfig(EvalConfig):
    greedy: bool = free_setting(False, "take the likeliest action in place of a sample")


_BONUSES = BonusChoices(PPOBonusConfig, has_policy=True)


@dataclass
class PPOConfig(RunConfig):
    GROUPS: ClassVar[dict[str, dict[str, Any]]] = RunConfig.GROUPS | {
        "env": RunConfig.GROUPS["env"] | {"social": SocialConfig()},
        "collector": {name: CollectorConfig(name) for name in COLLECTORS},
        "bonus": _BONUSES,
    }

    eval: PPOEvalConfig = field(default_factory=PPOEvalConfig)
    collector: CollectorConfig = field(default_factory=CollectorConfig)
    network: NetworkConfig = field(default_factory=NetworkConfig)
    actor: TurnConfig = field(default_factory=lambda: TurnConfig(64))
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    bonus: PPOBonusConfig = MISSING
    encoder: BonusLayersConfig = field(default_factory=BonusLayersConfig)

    def fill_in(self, given: Collection[str]) -> None:
        super().fill_in(given)
        # Unlike the widths, these shape the encoder, so they matter if only that is loaded.
        if saved := self.source_config().get("network"):
            for key in ("presence", "layer_norm"):
                if f"network.{key}" not in given:
                    setattr(self.network, key, saved.get(key, False))

    def check_together(self) -> None:
        super().check_together()
        self.collector.check_with(self.env.num_envs)
        self.bonus.check_with(_BONUSES)
        learner, envs, steps = self.learner, self.env.num_envs, self.actor.steps_per_turn
        if steps % learner.chunk_steps:
            raise SettingError(
                f"learner.chunk_steps={learner.chunk_steps} must divide "
                f"actor.steps_per_turn={steps}."
            )
        if (chunks := envs * steps // learner.chunk_steps) % learner.minibatches:
            raise SettingError(
                f"learner.minibatches={learner.minibatches} must divide a rollout's {chunks} "
                "chunks (env.num_envs * actor.steps_per_turn / learner.chunk_steps)."
            )
        if learner.extrinsic_weight == 0 and not self.bonus.scales:
            raise SettingError(
                "learner.extrinsic_weight=0 with bonus=none leaves no reward at all."
            )
        if learner.value_heads == 2 and learner.clip_total is not None:
            raise SettingError(
                "learner.clip_total needs learner.value_heads=1, which sums rewards."
            )

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        sized_by_encoder = any(kind.needs_encoder_loss for kind in self.bonus.kinds.values())
        if sized_by_encoder and self.encoder.size == self.bonus.embedding_size:
            unused.pop("bonus.embedding_size", None)  # The default preset ties the two.
        return unused
