"""The keys of ``env=``, for the envs that come with the library."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal, Self

import gymnasium
import torch
from omegaconf import MISSING
from torchrl.envs import EnvBase

from trl_explore import envs
from trl_explore.envs import FrameStack, Resize
from trl_explore.envs.adapters.atari import protocol_of, ram_addresses, rom_name
from trl_explore.recipes.common.settings import (
    as_setting_error,
    count,
    dimension,
    fraction,
    setting,
)
from trl_explore.recipes.common.units import observation_spec
from trl_explore.runs import SettingError
from trl_explore.runs.measures.info import STATISTICS, statistics_of

# Who an env is for. Only the learner's is announced, and gives networks their first statistics.
Role = Literal["learner", "actor", "evaluation", "probe"]


@dataclass
class EnvConfig:
    """The keys of every env. A subclass's own keys are arguments of its ``KIND``."""

    KIND: ClassVar[Callable[..., EnvBase]]
    # Whether its copies step one after another, so that more would not speed an evaluation up.
    IS_SERIAL: ClassVar[bool] = False
    # The env whose tuned values it takes, in a recipe that has no file for it.
    TUNED_LIKE: ClassVar[str | None] = None

    name: str = MISSING
    num_envs: int = dimension(16, "number of parallel envs", main=True)
    max_steps: int | None = setting(
        None, "time limit in training; null: the env's own", low=1, main=True
    )
    clip_reward: float | None = setting(None, "clip the learner's rewards to this size", above=0)
    info_keys: Any = setting(
        None, "keys of info to log for each episode, as [x] or {x:sum,y:max}", resumable=True
    )
    resize: Any = setting(None, "the size of images, as 64 or as [60,80]; null: the env's own")
    grey: bool = setting(False, "turn colour images grey")
    frame_stack: int = setting(1, "number of observations that are stacked into one", low=1)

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
        self.new_size()
        task = getattr(self, "id", None)
        is_gymnasiums = isinstance(task, str) and task in gymnasium.registry
        if is_gymnasiums and self.name not in ("gym", "envpool", "gymnax"):
            package = str(gymnasium.registry[str(task)].entry_point)
            if package.startswith("gymnasium."):
                raise SettingError(
                    f"env.id={task} is Gymnasium's, and no task of env={self.name}: add env=gym."
                )

    def follow_its_name(self, given: Collection[str]) -> None:
        """Take the values that ``id`` stands for, except those of the keys in ``given``."""

    def build(self, run: Any, device: torch.device, role: Role, **options: Any) -> EnvBase:
        """Return the env of a run's config. ``options`` are those that ``UserEnv`` takes."""
        keys = self.for_evaluation(run.eval.env_kwargs) if role == "evaluation" else self
        copies, limit = self.copies_and_limit(run, role)
        shared = {x.name for x in fields(EnvConfig)} | {"id"}
        arguments = {key: x for key, x in vars(keys).items() if key not in shared}
        arguments |= {"num_envs": copies, "device": device}
        arguments |= {} if limit is None else {"max_steps": limit}
        task = [keys.id] if hasattr(keys, "id") else []
        with as_setting_error(keys.as_typed):
            made = type(self).KIND(*task, **keys.adjusted(arguments, run, role))
        made.role = role
        return self.with_frames(made)

    def for_evaluation(self, changes: dict[str, Any] | None) -> Self:
        """Return these keys with ``eval.env_kwargs``, which names an env's own keys."""
        own = {x.name for x in fields(self)} - {x.name for x in fields(EnvConfig)}
        if unknown := (changes or {}).keys() - own:
            raise SettingError(
                f"eval.env_kwargs has {min(unknown)}, but env={self.name} takes "
                f"{', '.join(sorted(own)) or 'none'}."
            )
        return replace(self, **(changes or {}))

    def new_size(self) -> tuple[int, int] | None:
        if self.resize is None:
            return None
        sides = re.fullmatch(r"\[?([1-9]\d*)(?:(?:x|, )([1-9]\d*))?\]?", str(self.resize))
        if sides is None:
            raise SettingError(
                f"env.resize={self.resize} is not allowed: give a side, or a height and a width, "
                "as in [60,80]."
            )
        return int(sides[1]), int(sides[2] or sides[1])

    def with_frames(self, env: EnvBase) -> EnvBase:
        """Append what ``resize``, ``grey`` and ``frame_stack`` ask for."""
        if self.resize is not None or self.grey:
            with as_setting_error("env.grey" if self.resize is None else "env.resize"):
                resize = Resize(observation_spec(env), self.new_size(), grey=self.grey)
            env = env.append_transform(resize)
        if self.frame_stack > 1:
            env = env.append_transform(FrameStack(observation_spec(env), self.frame_stack))
        return env

    def copies_and_limit(self, run: Any, role: Role) -> tuple[int, int | None]:
        if role != "evaluation":
            return self.num_envs, self.max_steps
        return min(run.eval.episodes, self.num_envs if self.IS_SERIAL else 1024), run.eval.max_steps

    def adjusted(self, arguments: dict[str, Any], run: Any, role: Role) -> dict[str, Any]:
        """Return the arguments of ``KIND``, where some depend on the role."""
        return arguments


@dataclass
class LabyrinthConfig(EnvConfig):
    KIND = envs.Labyrinth

    name: str = "labyrinth"
    size: int = setting(4, "number of cells along each side of the maze", low=2)
    pixels: bool = setting(False, "show noisy images, whose colours change in each episode")
    distractor: bool = setting(False, "with pixels: show a moving scene behind the maze")


@dataclass
class AtariConfig(EnvConfig):
    KIND = envs.Atari
    IS_SERIAL = True

    name: str = "atari"
    id: str = setting("Freeway", "any ALE game; ALE/Pong-v5 also sets v5's protocol", main=True)
    full_size: bool = setting(False, "use 210x160 frames in place of 84x84")
    episodic_life: bool = setting(True, "whether a lost life ends the learner's episode")
    sticky_actions: float = fraction(0.0, "probability that the previous action is repeated")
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
        # Our limit of a few minutes would cut whole games short. A lower one is meant to.
        is_cut = isinstance(self.max_steps, int) and self.max_steps >= 10_000
        if "episodic_life" in first and is_cut and "env.max_steps" not in given:
            self.max_steps = None

    def adjusted(self, arguments: dict[str, Any], run: Any, role: Role) -> dict[str, Any]:
        in_ram = ram_addresses(rom_name(self.id)).keys() - {"lives"}
        return arguments | {"ram": role == "probe" or bool(in_ram & set(run.wanted_info))}


@dataclass
class CatchConfig(EnvConfig):
    KIND = envs.Catch

    name: str = "catch"
    backgrounds: int = setting(
        0, "number of backgrounds in training; evaluation uses others", low=0
    )

    def check_together(self) -> None:
        super().check_together()
        if (self.max_steps or 9) < 9:
            raise SettingError("env.max_steps cannot cut Catch short: its episodes have 9 steps.")

    def adjusted(self, arguments: dict[str, Any], run: Any, role: Role) -> dict[str, Any]:
        arguments.pop("max_steps", None)
        return arguments | {"unseen": role == "evaluation"}


@dataclass
class ChangingConfig(EnvConfig):
    KIND = envs.ChangingRoom

    name: str = "changing"
    change_at: int = count(20_000, "the frame from which new episodes have a ball", low=0)

    def adjusted(self, arguments: dict[str, Any], run: Any, role: Role) -> dict[str, Any]:
        """An agent is scored on the task as it is at the end."""
        has_changed = role == "evaluation" and self.change_at < run.total_frames
        return arguments | {"change_at": 0} if has_changed else arguments


@dataclass
class DMControlConfig(EnvConfig):
    KIND = envs.DMControl

    name: str = "dmc"
    id: str = setting("cartpole_swingup", "a task of the DeepMind Control Suite", main=True)
    action_repeat: int = setting(2, "simulator steps for each agent step", low=1)


@dataclass
class HIVConfig(EnvConfig):
    KIND = envs.HIVTreatment

    name: str = "hiv"
    partial: bool = setting(False, "hide the counts of infected cells")
    perturbation: float = setting(0.0, "relative variation between patients", low=0, high=0.9)


@dataclass
class SocialConfig(EnvConfig):
    KIND = envs.SocialRoom

    name: str = "social"


@dataclass
class WindyConfig(EnvConfig):
    KIND = envs.WindyGrid

    name: str = "windy"


@dataclass
class AcrobotConfig(EnvConfig):
    KIND = envs.TimedAcrobot

    name: str = "acrobot"


@dataclass
class CrafterConfig(EnvConfig):
    KIND = envs.Crafter
    IS_SERIAL = True

    name: str = "crafter"
