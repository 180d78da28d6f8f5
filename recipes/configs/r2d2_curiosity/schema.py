"""The keys of the R2D2 recipe."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from omegaconf import MISSING

from trl_explore.recipes.configs.shared.bonus import BonusChoices, BonusConfig, bonus_class
from trl_explore.recipes.configs.shared.collector import COLLECTORS, OffPolicyCollectorConfig
from trl_explore.recipes.configs.shared.encoder import ENCODERS, EncoderConfig
from trl_explore.recipes.configs.shared.network import (
    ConvNetworkConfig,
    clipping_setting,
    eps_setting,
    standardize_setting,
)
from trl_explore.recipes.configs.shared.replay import CuriousReplayConfig
from trl_explore.recipes.configs.shared.run import EpsilonEvalConfig, RunConfig, TurnConfig
from trl_explore.recipes.configs.shared.settings import Count, count, setting
from trl_explore.runs.errors import RunError, SettingError
from trl_explore.runs.files import as_path
from trl_explore.runs.folder import read_config


@dataclass
class NetworkConfig(ConvNetworkConfig):
    input_size: int = setting(32, "width of the layer before the GRU", low=1)
    hidden_size: int = setting(128, "width of the GRU", low=1)
    head_size: int = setting(128, "width of each dueling head", low=1)
    standardize: bool = standardize_setting(True)
    signed_pixels: bool = setting(
        False, "scale pixels to [-1, 1], for lwm's encoder too, unless they are standardised"
    )


@dataclass
class ActorConfig(TurnConfig):
    epsilon: float | None = setting(
        None, "one epsilon for all envs; null: a different one for each", low=0, high=1
    )
    ladder_base: float = setting(
        0.4, "the first env's epsilon", low=0, high=1, only="actor.epsilon=null"
    )
    ladder_spread: float = setting(
        7.0, "the last env's epsilon is ladder_base^(1 + this)", low=0, only="actor.epsilon=null"
    )


@dataclass
class ReplayConfig(CuriousReplayConfig):
    burn_in: int = setting(4, "steps of a window that only warm up the recurrent state", low=0)
    unroll: int = setting(16, "steps of a window that are learned from", low=1)
    batch_size: int = setting(32, "windows in a batch", low=1)
    alpha: float = setting(
        0.9,
        "prioritized: the priority exponent; 0: uniform replay",
        low=0,
        only="replay=prioritized",
    )
    beta: float = setting(
        0.6, "prioritized: the importance exponent", low=0, high=1, only="replay=prioritized"
    )


@dataclass
class LearnerConfig:
    frames_per_update: float = setting(64, "steps collected for each update", above=0)
    gamma: float = setting(0.99, "the discount factor", low=0, high=1)
    n_step: int = setting(3, "number of rewards in an n-step target", low=1)
    start_state: str = setting(
        "stored", "the recurrent state that a window starts from", choices=("stored", "initial")
    )
    rescale: bool = setting(True, "learn values through R2D2's rescaling")
    tau: float = setting(0.05, "the target network's Polyak rate", above=0, high=1)
    lr: float = setting(1e-3, "the Q-network's learning rate", low=0)
    final_lr_factor: float = setting(
        1.0, "learning rates decay linearly to this share of their first values", low=0, high=1
    )
    optimizer_eps: float = eps_setting(1e-5)
    max_grad_norm: float | None = clipping_setting(40.0)


@dataclass
class PretrainedBonusConfig(BonusConfig):
    optimizer_eps: float = eps_setting(1e-5)
    max_grad_norm: float | None = clipping_setting(40.0)
    whole_windows: bool = setting(
        False, "start each window from the initial state, and train on its burn-in too"
    )
    sum_over_time: bool = setting(False, "sum the bonus's loss over a window, in place of the mean")
    pretrain_updates: Count = count(100, "updates of the bonus after the warm-up", low=0)
    pretrain_batch_size: int = setting(32, "sequences in a pretraining batch", low=1)
    pretrain_length: int = setting(32, "steps in a pretraining sequence", low=1)


@dataclass
class BonusEncoderConfig(EncoderConfig):
    """What a bonus with ``needs_encoder_loss``, such as lwm, runs on.

    Other bonuses take only its layers. ``auto`` is ``wmse`` for images, and for anything else
    the observation itself.
    """

    name: str = MISSING
    optimizer_eps: float = eps_setting(1e-5)
    max_grad_norm: float | None = clipping_setting(40.0)
    update_every: int = setting(1, "learner updates for each encoder update", low=1)
    pretrain_updates: Count = count(100, "encoder updates after the warm-up", low=0)
    load: str | None = setting(None, "a run folder to load the encoder and its sizes from")
    frozen: bool = setting(False, "do not train the encoder")

    def take_sizes_of_loaded(self, bonus: BonusConfig) -> None:
        """They go into this run's config, so that it opens without the other run."""
        try:
            recipe, saved = read_config(as_path(str(self.load)))
        except RunError as error:
            raise SettingError(f"encoder.load: {error}") from error
        name = saved["bonus"]["name"] if recipe == "r2d2_curiosity" else "none"
        has_encoder = name != "none" and bonus_class(name).needs_encoder_loss
        if recipe != "representations" and not has_encoder:
            raise SettingError(
                f"encoder.load={self.load} has no encoder to give: name a run of representations, "
                "or of r2d2_curiosity with bonus=lwm."
            )
        theirs = saved["encoder"]
        if self.name == "auto":
            self.name = theirs["name"]
        if (self.name == "iic") != (theirs["name"] == "iic"):
            raise SettingError(
                f"encoder={self.name} cannot begin as a run of encoder={theirs['name']}, since "
                "only iic has clusters: leave encoder= out."
            )
        for key in ("size", "layers", "clusters", "heads", "overclustering", "context_size"):
            setattr(self, key, theirs.get(key, getattr(self, key)))
        own = saved.get("bonus" if has_encoder else "network", {})
        if bonus.encoder is None and own.get("encoder") is not None:
            bonus.encoder, bonus.encoder_kwargs = own["encoder"], own["encoder_kwargs"]


_BONUSES = BonusChoices(PretrainedBonusConfig)


@dataclass
class R2D2Config(RunConfig):
    GROUPS: ClassVar[dict[str, dict[str, Any]]] = RunConfig.GROUPS | {
        "bonus": _BONUSES,
        "collector": {name: OffPolicyCollectorConfig(name) for name in COLLECTORS},
        "encoder": {name: BonusEncoderConfig(name) for name in ("auto", *ENCODERS)},
        "replay": {
            name: ReplayConfig(name=name, count_weight=10, unseen=100)
            for name in ("prioritized", "curious", "count", "adversarial", "uniform")
        },
    }

    eval: EpsilonEvalConfig = field(default_factory=EpsilonEvalConfig)
    collector: OffPolicyCollectorConfig = field(default_factory=OffPolicyCollectorConfig)
    network: NetworkConfig = field(default_factory=NetworkConfig)
    actor: ActorConfig = field(default_factory=ActorConfig)
    replay: ReplayConfig = MISSING
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    bonus: PretrainedBonusConfig = MISSING
    encoder: BonusEncoderConfig = MISSING

    @property
    def loads_from(self) -> str | None:
        return self.init_from or self.encoder.load

    @property
    def window(self) -> int:
        return self.replay.burn_in + self.replay.unroll + self.learner.n_step - 1

    def check_together(self) -> None:
        super().check_together()
        self.collector.check_with(self.env.num_envs)
        self.bonus.check_with(_BONUSES)
        envs, replay, encoder = self.env.num_envs, self.replay, self.encoder
        kinds = list(self.bonus.kinds.values())
        if replay.name in ("curious", "adversarial") and not (kinds and kinds[0].is_model_error):
            raise SettingError(
                f"replay={replay.name} follows the error of bonus=lwm's predictor: use that bonus, "
                "with bonus.scale=0 if it should give no reward."
            )
        is_chosen = encoder.name != "auto" or encoder.load is not None
        if is_chosen and kinds and not any(kind.needs_encoder_loss for kind in kinds):
            raise SettingError(
                f"encoder= and encoder.load are for bonus=lwm, and bonus={self.bonus.name} trains "
                "its own: leave them out."
            )
        if encoder.load is not None and self.resume is None:
            encoder.take_sizes_of_loaded(self.bonus)
        if self.bonus.reinit_at and encoder.frozen:
            raise SettingError(
                "bonus.reinit_at would re-initialise a frozen encoder: leave one out."
            )
        encoder.check_together()
        lengths = {"replay.burn_in + replay.unroll + learner.n_step - 1": self.window}
        if self.bonus.name != "none" and self.bonus.pretrain_updates:
            lengths["bonus.pretrain_length"] = self.bonus.pretrain_length
        if encoder.name == "cpc":
            lengths["encoder.length"] = encoder.length
        for source, length in lengths.items():
            replay.check_holds(length, source, envs, stride=replay.unroll)
        replay.check_warms_up(self.total_frames)
