"""The keys of the two recipes for decisions at irregular times."""

from dataclasses import dataclass
from typing import Any, ClassVar

from omegaconf import MISSING

from trl_explore import modules
from trl_explore.recipes.common.config import RunConfig, TurnConfig
from trl_explore.recipes.common.replay import StorageConfig
from trl_explore.recipes.common.settings import (
    by_name,
    choice,
    count,
    dimension,
    fraction,
    section,
    setting,
)
from trl_explore.runs import SettingError

MODELS: dict[str, Any] = {
    "latent_ode": modules.LatentODE,
    "ode_rnn": modules.ODERNN,
    "vae_rnn": modules.VAERNN,
    "decay_rnn": modules.DecayRNN,
    "dt_rnn": modules.GapRNN,
    "rnn": modules.TimeBlindRNN,
}


@dataclass
class ModelConfig:
    """Every choice has the same keys, so one sweep can hold several models and their control."""

    name: str = MISSING
    latent_size: int = dimension(10, "width of the latent state", main=True)
    field_size: int = dimension(20, "width of the ODE's hidden layers")
    encoder_size: int | None = setting(
        None, "width of the GRU that infers the initial latent state", low=1
    )
    head_size: int = dimension(20, "width of the layer after that GRU")
    timer: str = setting(
        "learned", "how the model samples time gaps", choices=("learned", "uniform")
    )
    predict: str = setting("state", "what the decoder predicts", choices=("state", "change"))
    standardize: bool = setting(False, "standardise observations with the first data's statistics")
    time_unit: float | None = setting(
        1.0, "the networks see gaps divided by this; null: the first data's mean gap", above=0
    )
    learn_rules: bool = setting(False, "learn rewards and terminations if the env has no rules")
    solver: str = setting(
        "adaptive",
        "the ODE solver: torchode's adaptive one, or fixed RK4 steps",
        choices=("adaptive", "fixed"),
    )
    tolerance: float = setting(
        1e-3, "adaptive: the relative tolerance", above=0, only="model.solver=adaptive"
    )
    max_steps: int = setting(
        1000, "adaptive: largest number of solver steps in a gap", low=1, resumable=True
    )
    steps: int = setting(
        8, "fixed: number of solver steps in a gap", low=1, only="model.solver=fixed"
    )


@dataclass
class DataConfig:
    hold_out_every: int = setting(
        12, "one in this many episodes is for validation, and one for testing", low=3
    )
    load: str | None = setting(None, "a trajectories.pt, or its run folder, to add to the data")


@dataclass
class FitConfig:
    updates: int = count(12_000, "largest number of updates in a fit", main=True)
    length: int = dimension(50, "decisions in a training sequence")
    batch_size: int = dimension(32, "training sequences in a batch", main=True)
    lr: float = setting(1e-3, "the model's learning rate", low=0, main=True)
    final_lr_factor: float = fraction(1.0, "that learning rate decays linearly to this share")
    weight_decay: float = setting(1e-3, "the L2 penalty", low=0)
    max_grad_norm: float | None = setting(None, "clip the gradient's norm to this", above=0)
    sampling_rate: float = setting(
        0.0, "scheduled sampling: drop per update in the chance of a true input", low=0
    )
    least_told: float = fraction(0.0, "scheduled sampling: lowest chance of a true input")
    kl_weight: float = setting(1.0, "the weight of the first latent's KL", low=0)
    timer_weight: float = setting(0.01, "the weight of the timer's loss", low=0)
    validate_every: int | None = setting(200, "updates between validations; null: an epoch", low=1)
    patience: int | None = setting(
        None, "stop after this many validations without a new best; null: never", low=1
    )
    first_patience: int | None = setting(
        None, "the first fit's patience, which falls by 1 a refit to fit.patience", low=1
    )


@dataclass
class PolicyConfig:
    """DQN for discrete actions, and DDPG for continuous ones."""

    use_latent: bool = setting(False, "whether the policy also reads the model's latent state")
    hidden_sizes: list[int] = setting([256, 512], "widths of the hidden layers", main=True)
    gamma: float = fraction(0.99, "the discount factor for one unit of time", main=True)
    reward_scale: float = setting(
        1.0, "multiplies the rewards that the policy learns from", above=0
    )
    n_step: int = dimension(1, "number of rewards in an n-step target", main=True)
    frames_per_update: float = setting(
        1, "steps, real or imagined, for each update", above=0, main=True
    )
    batch_size: int = dimension(128, "transitions in a batch", main=True)
    lr: float = setting(5e-4, "the Q-network's or the critic's learning rate", low=0, main=True)
    final_lr_factor: float = fraction(1.0, "the learning rates decay linearly to this share")
    tau: float = setting(0.002, "the target networks' Polyak rate", above=0, high=1)
    max_grad_norm: float | None = setting(
        10.0, "clip each network's gradient norm to this", above=0
    )
    double: bool = setting(False, "DQN: whether the online network picks the next action")
    epsilon_end: float = fraction(0.05, "DQN: final probability of a random action")
    epsilon_share: float = setting(
        0.2, "DQN: share of training over which epsilon decays from 1", above=0
    )
    layer_norm: bool = setting(False, "DDPG: normalise the critic's hidden layers")
    saturation_weight: float = setting(
        0.0, "DDPG: weight of the penalty that keeps the actor's tanh from saturating", low=0
    )
    actor_lr: float = setting(1e-4, "DDPG: the actor's learning rate", low=0, main=True)
    noise: float = setting(
        0.1, "DDPG: exploration noise, as a share of half the action range", low=0
    )


@dataclass
class ReplayConfig(StorageConfig):
    alpha: float = setting(0.0, "priority exponent; 0: uniform replay", low=0)
    beta: float = fraction(0.4, "importance exponent")


@dataclass
class TimedConfig(RunConfig):
    SLOWER_ON_A_GPU: ClassVar[str | None] = (
        "this recipe takes many tiny steps in sequence, which a GPU runs more slowly"
    )

    model: ModelConfig = choice("latent_ode", by_name(ModelConfig, (*MODELS, "none")))
    actor: TurnConfig = section(TurnConfig, steps_per_turn=10)
    data: DataConfig = section(DataConfig)
    fit: FitConfig = section(FitConfig)
    policy: PolicyConfig = section(PolicyConfig)
    replay: ReplayConfig = section(ReplayConfig)

    @property
    def has_model(self) -> bool:
        return self.model.name != "none"

    def check_together(self) -> None:
        super().check_together()
        if self.env.frame_stack > 1:
            raise SettingError("env.frame_stack is not needed here, since the model has a memory.")
        if not self.policy.hidden_sizes:
            raise SettingError("policy.hidden_sizes needs at least one width.")
        if not self.has_model and (self.policy.use_latent or self.data.load):
            raise SettingError("policy.use_latent and data.load need a model.")

    def unused_keys(self) -> dict[str, str]:
        reason = "this recipe's model has model.standardize instead"
        return super().unused_keys() | {"env.normalize_observations": reason}
