"""The keys of ``env=``."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import gymnasium
from omegaconf import MISSING

from trl_explore.envs.adapters.atari import protocol_of
from trl_explore.envs.minigrid.env import BACKENDS
from trl_explore.recipes.configs.shared.network import check_are_arguments
from trl_explore.recipes.configs.shared.settings import free_setting, setting
from trl_explore.runs import SettingError
from trl_explore.runs.measures.info import STATISTICS, statistics_of


@dataclass
class EnvConfig:
    name: str = MISSING
    num_envs: int = setting(16, "number of parallel envs", low=1)
    max_steps: int | None = setting(None, "time limit in training; null: the env's own", low=1)
    clip_reward: float | None = setting(None, "clip the learner's rewards to this size", above=0)
    info_keys: Any = free_setting(
        None, "keys of info to log for each episode, as [x] or {x:sum,y:max}"
    )

    @property
    def clip_streams(self) -> Any:
        """``clip_reward``, as ``MixRewards`` takes it."""
        return None if self.clip_reward is None else {"reward": self.clip_reward}

    @property
    def as_typed(self) -> str:
        """The override that chose this task, for messages."""
        return f"env.id={self.id}" if hasattr(self, "id") else f"env={self.name}"

    def check_together(self) -> None:
        if unknown := set(statistics_of(self.info_keys).values()) - set(STATISTICS):
            raise SettingError(
                f"env.info_keys has {unknown.pop()}, but it takes {', '.join(STATISTICS)}."
            )
        task = getattr(self, "id", None)
        is_gymnasiums = isinstance(task, str) and task in gymnasium.registry
        if is_gymnasiums and self.name != "gym":
            package = str(gymnasium.registry[str(task)].entry_point)
            if package.startswith("gymnasium."):
                raise SettingError(
                    f"env.id={task} is Gymnasium's, and no task of env={self.name}: add env=gym."
                )

    def follow_its_name(self, given: Collection[str]) -> None:
        """Take the values that ``id`` stands for, except those of the keys in ``given``."""


@dataclass
class LabyrinthConfig(EnvConfig):
    name: str = "labyrinth"
    size: int = setting(4, "number of cells along each side of the maze", low=2)
    pixels: bool = setting(False, "show noisy images, whose colours change in each episode")


@dataclass
class AtariConfig(EnvConfig):
    name: str = "atari"
    id: str = setting("Freeway", "any ALE game; ALE/Pong-v5 also sets v5's protocol")
    frame_stack: int = setting(1, "number of frames stacked in an observation", low=1)
    full_size: bool = setting(False, "use 210x160 frames in place of 84x84")
    episodic_life: bool = setting(True, "whether a lost life ends the learner's episode")
    sticky_actions: float = setting(
        0.0, "probability that the previous action is repeated", low=0, high=1
    )
    noops: int = setting(30, "largest number of no-ops at the start of a game", low=0)

    def follow_its_name(self, given: Collection[str]) -> None:
        games = self.id if isinstance(self.id, list) else [self.id]
        first, *others = [protocol_of(str(game)) for game in games]
        if any(x != first for x in others):
            raise SettingError(
                f"env.id={self.id} mixes protocols: give each game the same version."
            )
        for key, value in first.items():
            if f"env.{key}" not in given:
                setattr(self, key, value)
        # Our limit of a few minutes would cut whole games short. A smoke run's is far lower.
        is_cut = isinstance(self.max_steps, int) and self.max_steps >= 10_000
        if "episodic_life" in first and is_cut and "env.max_steps" not in given:
            self.max_steps = None


@dataclass
class OwnEnvConfig(EnvConfig):
    """What a user's env has. These defaults are the first release's: see ``own_env.yaml``."""

    id: str = MISSING
    kwargs: Any = setting(None, "the env's constructor arguments, such as {is_slippery:false}")
    wrappers: Any = setting(
        None, "wrappers, innermost first, as [module:Class,{module:Other:{size:4}}]"
    )
    learning_wrappers: bool = setting(
        True, "let wrappers learn statistics that the agent's weights do not keep"
    )
    observation_keys: Any = setting(None, "entries to read, such as [sensors.camera]; null: all")
    read_as: Any = setting(None, "override how entries are read, as in {board:image,scan:vector}")
    action_mask: str | None = setting(None, "entry or info key of the legal actions; null: ignore")
    normalize_observations: bool = setting(False, "standardise vectors with running statistics")
    normalize_rewards: bool = setting(False, "scale the rewards that the learner sees")
    rescale_actions: bool = setting(False, "act in [-1, 1], mapped to the env's bounds")

    def check_together(self) -> None:
        super().check_together()
        check_are_arguments("env.kwargs", self.kwargs)
        entry_names("env.observation_keys", self.observation_keys)
        self.wrapper_arguments()
        if not isinstance(self.read_as, dict | None):
            raise SettingError(f"env.read_as={self.read_as} is not allowed: write {{board:image}}.")

    def wrapper_arguments(self) -> list[tuple[str, dict[str, Any]]]:
        """Return each wrapper's ``module:Class``, with its arguments."""
        given, found = self.wrappers, []
        for entry in given if isinstance(given, list) else [] if given is None else [given]:
            for name, arguments in entry.items() if isinstance(entry, dict) else [(entry, None)]:
                check_are_arguments(f"env.wrappers: {name}", arguments)
                found.append((str(name), arguments or {}))
        return found


@dataclass
class GymConfig(OwnEnvConfig):
    name: str = "gym"
    id: str = setting("CartPole-v1", "a Gymnasium id, or module:Name-v0 for your own")
    asynchronous: bool = free_setting(False, "step each copy in its own process: for slow envs")
    flatten: bool = setting(True, "read any observation as one array, in its own dtype")

    def check_together(self) -> None:
        super().check_together()
        if self.flatten and (self.observation_keys or self.read_as):
            raise SettingError("env.observation_keys and env.read_as need env.flatten=false.")


@dataclass
class TorchRLConfig(OwnEnvConfig):
    name: str = "torchrl"
    id: str = setting("torchrl.envs:PendulumEnv", "any EnvBase, as module:Class")
    in_graph: bool = setting(False, "step a batched env inside the policy's compiled graph")


# The keys that say what a network's inputs and outputs mean.
READING_KEYS = (
    "flatten",
    "learning_wrappers",
    "observation_keys",
    "read_as",
    "action_mask",
    "rescale_actions",
    "normalize_observations",
    "normalize_rewards",
)


def entry_names(key: str, value: Any) -> list[str] | None:
    """Return the value of a key that names entries of the observation, as a list."""
    names = value if isinstance(value, list) else [value]
    if value is not None and not (names and all(isinstance(x, str | int) for x in names)):
        raise SettingError(f"{key}={value} is not allowed: name entries, as in [camera,goal].")
    return None if value is None else [str(name) for name in names]


@dataclass
class MiniGridConfig(EnvConfig):
    name: str = "minigrid"
    id: str = setting(
        "MiniGrid-DoorKey-8x8-v0", "a registered task, or module:Name-v0 for your own"
    )
    backend: str = setting(
        "envpool",
        "what steps the envs; auto: torch, or else the minigrid package",
        choices=BACKENDS,
    )
    noise: float = setting(0.0, "standard deviation of noise on the view's codes", low=0)
    stagger: bool = setting(
        False, "cut the first episodes short, so that envs reset at different times"
    )

    def check_together(self) -> None:
        super().check_together()
        if ":" in self.id and self.noise:
            raise SettingError(
                f"env.noise takes a registered task. Add noise to {self.id} with env=gym and "
                "env.wrappers."
            )


@dataclass
class CatchConfig(EnvConfig):
    name: str = "catch"
    backgrounds: int = setting(
        0, "number of backgrounds in training; evaluation uses others", low=0
    )


@dataclass
class DMControlConfig(EnvConfig):
    name: str = "dmc"
    id: str = setting("cartpole_swingup", "a task of the DeepMind Control Suite")
    action_repeat: int = setting(2, "simulator steps for each agent step", low=1)


@dataclass
class HIVConfig(EnvConfig):
    name: str = "hiv"
    partial: bool = setting(False, "hide the counts of infected cells")
    perturbation: float = setting(0.0, "relative variation between patients", low=0, high=0.9)


@dataclass
class MuJoCoConfig(EnvConfig):
    name: str = "mujoco"
    id: str = setting("Hopper", "the task: HalfCheetah, Swimmer or Hopper")

    def check_together(self) -> None:
        super().check_together()
        if self.id not in (tasks := ("HalfCheetah", "Swimmer", "Hopper")):
            raise SettingError(
                f"env.id={self.id} is not allowed: it must be one of {', '.join(tasks)}."
            )


# The tasks with irregular gaps and discrete actions.
TIMED_ENVS = {"hiv": HIVConfig(), "windy": EnvConfig("windy"), "acrobot": EnvConfig("acrobot")}
OWN_ENVS = {"gym": GymConfig(), "torchrl": TorchRLConfig()}
