"""The keys that the three DQN recipes share."""

from dataclasses import dataclass, field

from trl_explore.recipes.configs.shared.envs import CatchConfig
from trl_explore.recipes.configs.shared.network import (
    ConvNetworkConfig,
    clipping_setting,
    eps_setting,
    standardize_setting,
)
from trl_explore.recipes.configs.shared.replay import PrefetchingConfig
from trl_explore.recipes.configs.shared.run import EpsilonEvalConfig, RunConfig, TurnConfig
from trl_explore.recipes.configs.shared.settings import Count, count, setting
from trl_explore.runs import SettingError
from trl_explore.runs.optimizer import OPTIMIZERS


@dataclass
class NetworkConfig(ConvNetworkConfig):
    hidden_sizes: list[int] = setting([128, 128], "widths of the hidden layers")
    standardize: bool = standardize_setting(False)
    max_pool: bool = setting(
        False, "for images: keep only each channel's maximum", only="network.encoder=null"
    )


@dataclass
class ActorConfig(TurnConfig):
    exploration: str = setting(
        "epsilon", "how actions are sampled in training", choices=("epsilon", "boltzmann")
    )
    epsilon_start: float = setting(
        1.0,
        "initial probability of a random action",
        low=0,
        high=1,
        only="actor.exploration=epsilon",
    )
    epsilon_end: float = setting(
        0.05,
        "final probability of a random action",
        low=0,
        high=1,
        only="actor.exploration=epsilon",
    )
    temperature_start: float = setting(
        1.0, "boltzmann: initial temperature", low=0, only="actor.exploration=boltzmann"
    )
    temperature_end: float = setting(
        0.1, "boltzmann: final temperature", low=0, only="actor.exploration=boltzmann"
    )
    decay_frames: Count = count(20_000, "frames over which exploration decays, after the warm-up")


@dataclass
class ReplayConfig(PrefetchingConfig):
    draw_together: int = setting(
        1, "prioritized: most batches sampled between priority updates", low=1
    )
    batch_size: int = setting(64, "transitions in a batch", low=1)
    alpha: float = setting(0.6, "priority exponent; 0: uniform replay", low=0)
    beta: float = setting(0.4, "initial importance exponent", low=0, high=1)
    final_beta: float = setting(1.0, "final importance exponent", low=0, high=1)
    eps: float = setting(0.01, "added to each priority", above=0)
    new_priority: str = setting(
        "max",
        "a new transition's priority: the largest so far, or its TD error",
        choices=("max", "td_error"),
    )


@dataclass
class LearnerConfig:
    frames_per_update: float = setting(4, "steps collected for each update", above=0)
    gamma: float = setting(0.99, "the discount factor", low=0, high=1)
    n_step: int = setting(1, "number of rewards in an n-step target", low=1)
    double: bool = setting(True, "whether the online network picks the next action")
    distance: str = setting("huber", "the loss on a TD error", choices=("huber", "squared"))
    target_every: int = setting(100, "learner updates between updates of the target network", low=1)
    tau: float = setting(1.0, "the target network's Polyak rate; 1: a hard copy", above=0, high=1)
    optimizer: str = setting("adam", "the optimiser", choices=OPTIMIZERS)
    lr: float = setting(1e-3, "the Q-network's learning rate", low=0)
    final_lr_factor: float = setting(
        1.0, "the learning rate decays linearly to this share", low=0, high=1
    )
    lr_decay_frames: Count | None = count(
        None, "frames over which the learning rates decay; null: total_frames"
    )
    optimizer_eps: float = eps_setting(1e-8)
    max_grad_norm: float | None = clipping_setting(None)


@dataclass
class QLearningConfig(RunConfig):
    eval: EpsilonEvalConfig = field(default_factory=EpsilonEvalConfig)
    network: NetworkConfig = field(default_factory=NetworkConfig)
    actor: ActorConfig = field(default_factory=ActorConfig)
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    learner: LearnerConfig = field(default_factory=LearnerConfig)

    @property
    def num_tasks(self) -> int:
        return 1

    def check_together(self) -> None:
        super().check_together()
        self.replay.check_holds(self.learner.n_step, "learner.n_step", self.env.num_envs)
        self.replay.check_warms_up(self.total_frames, self.num_tasks)
        if isinstance(self.env, CatchConfig) and (self.env.max_steps or 9) < 9:
            raise SettingError("env.max_steps cannot cut Catch short: its episodes have 9 steps.")
