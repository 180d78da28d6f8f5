"""The keys of the Dreamer recipe."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from omegaconf import MISSING

from trl_explore.data.curious_sampler import MODES
from trl_explore.recipes.configs.shared.envs import CatchConfig, DMControlConfig, EnvConfig
from trl_explore.recipes.configs.shared.replay import CuriousReplayConfig
from trl_explore.recipes.configs.shared.run import RunConfig, TurnConfig
from trl_explore.recipes.configs.shared.settings import Count, count, setting
from trl_explore.runs import SettingError


@dataclass
class ChangingConfig(EnvConfig):
    name: str = "changing"
    change_at: Count = count(20_000, "the frame from which new episodes have a ball", low=0)


@dataclass
class ModelConfig:
    name: str = MISSING
    belief: int = setting(128, "width of the deterministic state", low=1)
    units: int = setting(64, "width of every hidden layer", low=1)
    layers: int = setting(2, "hidden layers in each head", low=1)
    depth: int = setting(4, "channels of the first convolution, for images", low=1)
    variables: int = setting(8, "categorical variables in the stochastic state", low=1)
    classes: int = setting(8, "classes of each categorical variable", low=2)
    blocks: int = setting(1, "blocks of the recurrent weights; it must divide model.belief", low=1)
    bins: int = setting(63, "outputs of the reward and value heads", low=2)
    standardize: bool = setting(False, "standardise vectors with statistics from random play")
    actor_scale: float = setting(0.01, "scale of an actor's initial output weights", low=0)


def _published(name: str, belief: int, units: int, layers: int, depth: int) -> ModelConfig:
    return ModelConfig(name, belief, units, layers, depth, 32, 32, 8, 255)


@dataclass
class ReplayConfig(CuriousReplayConfig):
    batch_size: int = setting(16, "windows in a batch", low=1)
    length: int = setting(64, "steps in a window", low=2)


@dataclass
class LearnerConfig:
    train_ratio: float = setting(32, "steps replayed for each step collected", above=0)
    model_lr: float = setting(1e-4, "the world model's learning rate", low=0)
    actor_lr: float = setting(3e-5, "the actors' learning rate", low=0)
    critic_lr: float = setting(3e-5, "the critics' learning rate", low=0)
    final_lr_factor: float = setting(
        1.0, "learning rates decay linearly to this share of their first values", low=0, high=1
    )
    observation_weight: float = setting(
        1.0, "weight of the observation's reconstruction error", low=0
    )
    dynamics_weight: float = setting(0.5, "weight of the KL that trains the prior", low=0)
    representation_weight: float = setting(0.1, "weight of the KL that trains the posterior", low=0)
    free_nats: float = setting(1.0, "free nats: a KL below this is not penalised", low=0)
    horizon: int = setting(15, "steps imagined from each state", low=1)
    imagine_every: int = setting(1, "imagine from one in this many of a window's states", low=1)
    gamma: float = setting(1 - 1 / 333, "the discount factor", low=0, high=1)
    lmbda: float = setting(0.95, "the lambda of the returns", low=0, high=1)
    entropy_coeff: float = setting(3e-4, "the weight of an actor's entropy", low=0)
    tau: float = setting(0.02, "the slow critic's Polyak rate", above=0, high=1)
    continues: str = setting(
        "mode",
        "how the predicted continue flag ends an imagined episode",
        choices=("mode", "probability"),
    )
    gradient: str = setting(
        "auto",
        "the actor's gradient estimator; auto: dynamics for continuous actions",
        choices=("auto", "reinforce", "dynamics"),
    )


@dataclass
class ExploreConfig:
    until: Count = count(0, "the frame at which the task's actor takes over; 0: never", low=0)
    reward_weight: float = setting(
        1.0, "plan2explore: the task's reward's weight", low=0, only="behaviour=plan2explore"
    )
    disagreement_weight: float = setting(
        0.1, "plan2explore: the disagreement's weight", above=0, only="behaviour=plan2explore"
    )
    members: int = setting(
        8, "plan2explore: number of ensemble members", low=2, only="behaviour=plan2explore"
    )
    lr: float = setting(
        1e-4, "plan2explore: the ensemble's learning rate", low=0, only="behaviour=plan2explore"
    )

    @property
    def weights(self) -> dict[str, float]:
        reward = {"reward": self.reward_weight} if self.reward_weight else {}
        return reward | {"disagreement": self.disagreement_weight}


@dataclass
class DreamerConfig(RunConfig):
    GROUPS: ClassVar[dict[str, dict[str, Any]]] = RunConfig.GROUPS | {
        "env": RunConfig.GROUPS["env"]
        | {"dmc": DMControlConfig(), "crafter": EnvConfig("crafter")}
        | {"changing": ChangingConfig(), "catch": CatchConfig()},
        "replay": {name: ReplayConfig(name=name) for name in MODES},
        "model": {
            "cpu": ModelConfig("cpu"),
            "s": _published("s", 512, 512, 2, 32),
            "m": _published("m", 1024, 640, 3, 48),
            "l": _published("l", 2048, 768, 4, 64),
            "xl": _published("xl", 4096, 1024, 5, 96),
            "paper": _published("paper", 4096, 1024, 5, 96),  # preset=paper sizes it for the env.
        },
    }

    behaviour: str = setting(
        "greedy", "the policy that collects data", choices=("greedy", "random", "plan2explore")
    )
    model: ModelConfig = MISSING
    replay: ReplayConfig = MISSING
    actor: TurnConfig = field(default_factory=lambda: TurnConfig(1))
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    explore: ExploreConfig = field(default_factory=ExploreConfig)

    @property
    def frames_per_update(self) -> float:
        return self.replay.batch_size * self.replay.length / self.learner.train_ratio

    def check_together(self) -> None:
        super().check_together()
        self.replay.check_holds(self.replay.length, "replay.length", self.env.num_envs)
        self.replay.check_warms_up(self.total_frames)
        if self.model.belief % self.model.blocks:
            raise SettingError(
                f"model.blocks={self.model.blocks} must divide model.belief={self.model.belief}."
            )

    def unused_keys(self) -> dict[str, str]:
        reason = "this recipe's model has model.standardize instead"
        return super().unused_keys() | {"env.normalize_observations": reason}
