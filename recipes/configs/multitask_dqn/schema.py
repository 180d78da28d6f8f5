"""The keys of the multi-task recipe. A key "for each task" takes one value, or a list."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from trl_explore.recipes.configs.shared import q_learning
from trl_explore.recipes.configs.shared.envs import AtariConfig, GymConfig, TorchRLConfig
from trl_explore.recipes.configs.shared.network import ConvNetworkConfig
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.recipes.configs.shared.settings import Count, count, setting, walk
from trl_explore.runs import SettingError

_CLASSIC = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"]


def _limits() -> Any:
    return setting(None, "time limit for each task; null: its own", low=1, whole=True, each=int)


@dataclass
class GymTasksConfig(GymConfig):
    id: Any = setting(_CLASSIC, "the tasks: Gymnasium ids, or module:Name-v0", each=str)
    num_envs: int = setting(4, "number of envs for each task", low=1)
    max_steps: Any = _limits()


@dataclass
class TorchRLTasksConfig(TorchRLConfig):
    id: Any = setting("trl_explore.envs:Labyrinth", "the tasks, each as module:Class", each=str)
    num_envs: int = setting(4, "number of envs for each task", low=1)
    max_steps: Any = _limits()


@dataclass
class AtariTasksConfig(AtariConfig):
    id: Any = setting(["Pong", "Freeway", "Breakout"], "the tasks: ALE games", each=str)
    num_envs: int = setting(4, "number of envs for each task", low=1)
    max_steps: Any = _limits()


@dataclass
class NetworkConfig(ConvNetworkConfig):
    share: bool = setting(True, "share layers between tasks; false is the control")
    input_size: int = setting(
        80, "for vectors: width of each task's own input layer", low=1, only="network.encoder=null"
    )
    shared_sizes: Any = setting([80, 80], "the shared layers' widths", low=1, whole=True, each=int)
    activation: str = setting(
        "sigmoid", "activation after the last shared layer", choices=("sigmoid", "relu")
    )


@dataclass
class ActorConfig(q_learning.ActorConfig):
    epsilon_start: Any = setting(1.0, "initial epsilon, for each task", low=0, high=1, each=float)
    epsilon_end: Any = setting(0.01, "final epsilon, for each task", low=0, high=1, each=float)
    decay_frames: Any = setting(
        5000, "for each task, its own frames over which epsilon decays", low=1, whole=True, each=int
    )


@dataclass
class LearnerConfig(q_learning.LearnerConfig):
    frames_per_update: float = setting(1, "steps of each task for each update", above=0)
    gamma: Any = setting(0.99, "the discount, for each task", low=0, high=1, each=float)


@dataclass
class SharedConfig:
    load: str | None = setting(None, "a run folder to load the best shared layers from")
    frozen_until: Count = count(0, "do not train the shared layers until this frame", low=0)


@dataclass
class ScoreConfig:
    every: Count = count(7500, "frames between evaluations of each task", resumable=True)
    episodes: int = setting(8, "episodes of each task in such an evaluation", low=1, resumable=True)
    discounted: bool = setting(True, "whether a score is the discounted return")


@dataclass
class MultiTaskConfig(q_learning.QLearningConfig):
    GROUPS: ClassVar[dict[str, dict[str, Any]]] = RunConfig.GROUPS | {
        "env": {
            "gym": GymTasksConfig(),
            "torchrl": TorchRLTasksConfig(),
            "atari": AtariTasksConfig(),
        }
    }

    network: NetworkConfig = field(default_factory=NetworkConfig)  # type: ignore[assignment]
    actor: ActorConfig = field(default_factory=ActorConfig)
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    shared: SharedConfig = field(default_factory=SharedConfig)
    score: ScoreConfig = field(default_factory=ScoreConfig)

    @property
    def task_ids(self) -> list[str]:
        ids = vars(self.env)["id"]
        return ids if isinstance(ids, list) else [ids]

    @property
    def num_tasks(self) -> int:
        return len(self.task_ids)

    def for_each_task(self, value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value] * self.num_tasks

    def task(self, place: int) -> Self:
        """Return this config as that of one task alone."""
        env = replace(self.env, **self._own(self.env, place, "id", "max_steps"))
        actor = self._own(self.actor, place, "epsilon_start", "epsilon_end", "decay_frames")
        return replace(self, env=env, actor=replace(self.actor, **actor))

    def _own(self, holder: Any, place: int, *names: str) -> dict[str, Any]:
        return {name: self.for_each_task(getattr(holder, name))[place] for name in names}

    def check_together(self) -> None:
        super().check_together()
        if len(set(self.task_ids)) < self.num_tasks:
            raise SettingError(f"{self.env.as_typed} names a task twice.")
        for key, holder, entry in walk(self):
            value = getattr(holder, entry.name)
            is_per_task = entry.metadata["each"] and key != "network.shared_sizes"
            if is_per_task and len(self.for_each_task(value)) != self.num_tasks:
                raise SettingError(
                    f"{key}={value} has {len(value)} values, but env.id has {self.num_tasks} "
                    "tasks: give one value, or one for each."
                )
        if not self.network.share and (self.shared.load or self.shared.frozen_until):
            raise SettingError("shared.* cannot apply with network.share=false.")
