"""The keys of the two recipes for decisions at irregular times."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from omegaconf import MISSING

from trl_explore.recipes.configs.common import (
    TIMED_ENVS,
    EvalConfig,
    GymConfig,
    MuJoCoConfig,
    RunConfig,
    StorageConfig,
    TurnConfig,
)
from trl_explore.recipes.configs.settings import Count, count, free_setting, setting
from trl_explore.runs import SettingError

MODELS = ("latent_ode", "ode_rnn", "vae_rnn", "decay_rnn", "dt_rnn", "rnn", "none")


@dataclass
class ModelConfig:
    """Every choice has the same keys, so one sweep can hold several models and their control."""

    name: str = MISSING
    latent_size: int = setting(10, "width of the latent", low=1)
    field_size: int = setting(20, "width of the ODE's hidden layers", low=1)
    encoder_size: int | None = setting(None, "of the GRU that infers the first latent", low=1)
    head_size: int = setting(20, "width of the layer after that GRU", low=1)
    timer: str = setting("learned", "the model of the gap", choices=("learned", "uniform"))
    predict: str = setting("state", "what the decoder gives", choices=("state", "change"))
    standardize: bool = setting(False, "standardise observations, by the first data")
    solver: str = setting("adaptive", "torchode, or RK4", choices=("adaptive", "fixed"))
    tolerance: float = setting(1e-3, "adaptive: the relative tolerance", above=0)
    max_steps: int = free_setting(1000, "adaptive: the most steps in a gap", low=1)
    steps: int = setting(8, "fixed: the steps in a gap", low=1)


@dataclass
class DataConfig:
    hold_out_every: int = setting(12, "of this many episodes, one validates and one tests", low=3)
    load: str | None = setting(None, "a trajectories.pt, or its run, to fit to as well")


@dataclass
class FitConfig:
    updates: Count = count(12_000, "the most updates in a fit")
    length: int = setting(50, "decisions in a piece of an episode", low=1)
    batch_size: int = setting(32, "pieces in a batch", low=1)
    lr: float = setting(1e-3, "the model's learning rate", low=0)
    final_lr_factor: float = setting(1.0, "it falls linearly to this share", low=0, high=1)
    weight_decay: float = setting(1e-3, "the L2 penalty", low=0)
    max_grad_norm: float | None = setting(None, "cap on the gradient's norm", above=0)
    sampling_rate: float = setting(0.0, "fall an update in the chance of a true input", low=0)
    least_told: float = setting(0.0, "the floor of that chance", low=0, high=1)
    kl_weight: float = setting(1.0, "the weight of the first latent's KL", low=0)
    timer_weight: float = setting(0.01, "the weight of the timer's loss", low=0)
    validate_every: int = setting(200, "updates between validations", low=1)
    patience: int | None = setting(
        None, "stop after so many without a new best; null: never", low=1
    )


@dataclass
class PolicyConfig:
    """DQN for discrete actions, and DDPG for continuous ones."""

    use_latent: bool = setting(False, "whether it reads the model's latent too")
    hidden_sizes: list[int] = setting([256, 512], "widths of the hidden layers")
    gamma: float = setting(0.99, "the discount of one tick", low=0, high=1)
    reward_scale: float = setting(1.0, "multiplies the rewards that it learns from", above=0)
    frames_per_update: float = setting(1, "steps, real or imagined, for each update", above=0)
    batch_size: int = setting(128, "transitions in a batch", low=1)
    lr: float = setting(5e-4, "the Q-network's or the critic's learning rate", low=0)
    final_lr_factor: float = setting(1.0, "the rates fall linearly to this share", low=0, high=1)
    tau: float = setting(0.002, "the target networks' Polyak rate", above=0, high=1)
    max_grad_norm: float | None = setting(10.0, "cap on each network's gradient norm", above=0)
    double: bool = setting(False, "DQN: whether the online network picks the next action")
    epsilon_end: float = setting(0.05, "DQN: the last chance of a random action", low=0, high=1)
    epsilon_share: float = setting(0.2, "DQN: share of learning in which it falls from 1", above=0)
    actor_lr: float = setting(1e-4, "DDPG: the actor's learning rate", low=0)
    noise: float = setting(0.1, "DDPG: exploring noise, as a share of half the range", low=0)


@dataclass
class ReplayConfig(StorageConfig):
    alpha: float = setting(0.0, "priority exponent; 0: uniform replay", low=0)
    beta: float = setting(0.4, "importance exponent", low=0, high=1)


@dataclass
class TimedConfig(RunConfig):
    SLOWER_ON_A_GPU: ClassVar[str | None] = (
        "this recipe takes many tiny steps in sequence, which a GPU runs more slowly"
    )

    model: ModelConfig = MISSING
    actor: TurnConfig = field(default_factory=lambda: TurnConfig(10))
    data: DataConfig = field(default_factory=DataConfig)
    fit: FitConfig = field(default_factory=FitConfig)
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    replay: ReplayConfig = field(default_factory=ReplayConfig)

    @property
    def has_model(self) -> bool:
        return self.model.name != "none"

    def check_together(self) -> None:
        super().check_together()
        if not self.policy.hidden_sizes:
            raise SettingError("policy.hidden_sizes needs at least one width.")
        if not self.has_model and (self.policy.use_latent or self.data.load):
            raise SettingError("policy.use_latent and data.load need a model.")


@dataclass
class ImagineConfig:
    frames: Count = count(75_000, "imagined steps to learn from; 0: only fit the model", low=0)
    num_envs: int = setting(16, "episodes imagined at once", low=1)
    horizon: int = setting(50, "decisions imagined from a start", low=1)
    starts: str = setting("reset", "an episode's first state, or any", choices=("reset", "stored"))


@dataclass
class GapEvalConfig(EvalConfig):
    epsilon: float = free_setting(0.05, "DQN: chance of a random action", low=0, high=1)
    gaps: str = free_setting("env", "who chooses when to look", choices=("env", "model", "oracle"))


@dataclass
class LatentODEConfig(TimedConfig):
    GROUPS: ClassVar[dict[str, dict[str, Any]]] = RunConfig.GROUPS | {
        "env": {**TIMED_ENVS, "mujoco": MuJoCoConfig(), "gym": GymConfig()},
        "model": {name: ModelConfig(name) for name in MODELS},
    }

    eval: GapEvalConfig = field(default_factory=GapEvalConfig)
    imagine: ImagineConfig = field(default_factory=ImagineConfig)

    def check_together(self) -> None:
        super().check_together()
        envs = self.imagine.num_envs if self.has_model else self.env.num_envs
        self.replay.check_holds(1, "one step", envs)
        if not self.has_model:
            self.replay.check_warms_up(self.total_frames)
        elif 0 < self.imagine.frames < self.replay.warmup_frames:
            raise SettingError(
                f"imagine.frames={self.imagine.frames} would end inside the warm-up: raise it, or "
                f"lower replay.warmup_frames={self.replay.warmup_frames}."
            )


@dataclass
class PlannerConfig:
    horizon: int = setting(10, "decisions in a plan", low=1)
    candidates: int = setting(1000, "plans tried at each step", low=1)
    elites: int = setting(50, "the best plans, whose first actions are averaged", low=1)
    noise: float = setting(0.1, "hybrid: spread of plans around the actor", low=0)
    refit_every: Count = count(5000, "frames between fits of the model")
    compile: bool | None = setting(None, "one graph too, rules and all; null: only on CUDA")


@dataclass
class PlanEvalConfig(EvalConfig):
    plan: bool = free_setting(True, "hybrid: false scores the bare actor")


@dataclass
class MPCConfig(TimedConfig):
    GROUPS: ClassVar[dict[str, dict[str, Any]]] = RunConfig.GROUPS | {
        "env": {"mujoco": MuJoCoConfig(), "gym": GymConfig()},
        "model": {name: ModelConfig(name) for name in MODELS},
    }

    mode: str = setting(
        "hybrid", "how it acts", choices=("random", "model_free", "model_based", "hybrid")
    )
    eval: PlanEvalConfig = field(default_factory=PlanEvalConfig)
    planner: PlannerConfig = field(default_factory=PlannerConfig)

    @property
    def has_model(self) -> bool:
        return self.model.name != "none" and self.mode != "model_free"

    @property
    def has_policy(self) -> bool:
        return self.mode in ("model_free", "hybrid")

    def compiles_behaviour(self, device_type: str) -> bool:
        """On a CPU, most of a plan's time is in its products, so compiling gains little."""
        if self.mode in ("random", "model_free"):
            return self.mode == "model_free"
        wanted = device_type == "cuda" if self.planner.compile is None else self.planner.compile
        return wanted and self.model.solver == "fixed"

    def check_together(self) -> None:
        if self.model.name == "none" and self.mode == "hybrid":
            self.mode = "model_free"  # All that is left of it.
        super().check_together()
        self.replay.check_holds(1, "one step", self.env.num_envs)
        self.replay.check_warms_up(self.total_frames)
        if self.mode == "model_based" and not self.has_model:
            raise SettingError("mode=model_based needs a model.")
        if self.planner.elites > self.planner.candidates:
            raise SettingError("planner.elites cannot be more than planner.candidates.")
