"""The keys that every recipe has."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, ClassVar

from omegaconf import MISSING

from trl_explore.recipes.configs.shared.bonus import BonusConfig
from trl_explore.recipes.configs.shared.conditions import holds, value_at
from trl_explore.recipes.configs.shared.envs import (
    OWN_ENVS,
    READING_KEYS,
    AtariConfig,
    EnvConfig,
    LabyrinthConfig,
    MiniGridConfig,
    entry_names,
)
from trl_explore.recipes.configs.shared.network import EncoderChoice
from trl_explore.recipes.configs.shared.settings import Count, count, free_setting, setting, walk
from trl_explore.recipes.configs.shared.shapes import take_shapes_of_source
from trl_explore.runs import SettingError
from trl_explore.runs.compile.compilers import COMPILERS
from trl_explore.runs.files import as_path
from trl_explore.runs.folder import is_run, read_config
from trl_explore.runs.measures.info import statistics_of
from trl_explore.runs.progress import LOGGERS


@dataclass
class TurnConfig:
    steps_per_turn: int = setting(4, "steps that each env takes in one iteration", low=1)


@dataclass
class EvalConfig:
    episodes: int = free_setting(32, "number of episodes in each evaluation", low=1)
    max_steps: int | None = free_setting(
        None, "time limit in evaluation; null: the env's own, or 27,000", low=1
    )
    every: Count = count(0, "frames between evaluations; 0: only at the end", low=0, resumable=True)
    stop_at: float | None = free_setting(None, "stop once an evaluation's mean return reaches this")
    objective: str | None = free_setting(
        None, "summary entry that a search maximises; null: the return"
    )


@dataclass
class EpsilonEvalConfig(EvalConfig):
    epsilon: float = free_setting(0.01, "probability of a random action", low=0, high=1)


@dataclass
class CoverageConfig:
    keys: Any = setting(None, "values to bin, as [observation.0,info.room]; null: the position")
    bins: int = setting(16, "number of bins for each value that has bounds", low=1)
    width: Any = setting(
        None, "size of a bin, as one value or one for each key", above=0, each=float
    )


@dataclass
class PresetConfig:
    name: str = MISSING


@dataclass
class RunConfig:
    # What `preset=`, `env=` and the like choose from. A recipe adds its own.
    GROUPS: ClassVar[dict[str, dict[str, Any]]] = {
        "preset": {name: PresetConfig(name) for name in ("default", "paper", "smoke")},
        "env": {
            "labyrinth": LabyrinthConfig(),
            "atari": AtariConfig(),
            **OWN_ENVS,
            "minigrid": MiniGridConfig(),
        },
    }

    # Why `device=auto` keeps this recipe on the CPU, if it does.
    SLOWER_ON_A_GPU: ClassVar[str | None] = None

    preset: PresetConfig = field(default_factory=PresetConfig)
    total_frames: Count = count(
        100_000, "number of agent steps to train for, summed over envs", resumable=True
    )
    seed: int = setting(0, "random seed of the whole run", low=0, high=2**62)
    device: str = free_setting("auto", "auto, cpu, cuda or cuda:N")
    compile: bool = free_setting(True, "compile the update; on CUDA, also use CUDA graphs")
    compiler: str = free_setting(
        "auto", "torch.compile or our tracer; auto takes the fastest that works", choices=COMPILERS
    )
    cuda_graphs: bool | None = free_setting(None, "capture CUDA graphs; null: the same as compile")
    bf16: bool = free_setting(False, "run updates under bfloat16 autocast")
    tf32: bool = free_setting(True, "on CUDA, let float32 products and convolutions use TF32")
    threads: int | None = free_setting(
        None, "number of CPU threads; null: torch's default", low=1, high=4096
    )
    out: str | None = setting(None, "the run folder; null: a new one under runs/")
    resume: str | None = setting(None, "a run folder to continue, with its saved config")
    init_from: str | None = setting(None, "a run folder to load the initial networks from")
    init_networks: Any = setting(None, "networks to load, such as [bonus.encoder]; null: all")
    report_every: Count = count(10_000, "frames between rows of metrics.csv", resumable=True)
    checkpoint_every: Count = count(100_000, "frames between checkpoints", resumable=True)
    checkpoint_keep: int = free_setting(2, "number of checkpoints to keep", low=1)
    checkpoint_replay: bool = free_setting(
        True, "also save the replay buffer, so that resuming is exact"
    )
    logger: str = free_setting("csv", "where to log metrics, besides metrics.csv", choices=LOGGERS)
    env: EnvConfig = MISSING
    eval: EvalConfig = field(default_factory=EvalConfig)
    coverage: CoverageConfig = field(default_factory=CoverageConfig)

    def fill_in(self, given: Collection[str]) -> None:
        """For a new run, set the keys that follow from others and are not among ``given``."""
        self.env.follow_its_name(given)
        # The source's weights mean what they should only if the env is read as it was then.
        saved, unset = self.source_config().get("env", {}), type(self.env)()
        for key in READING_KEYS if saved.get("name") == self.env.name else ():
            if hasattr(unset, key) and f"env.{key}" not in given:
                setattr(self.env, key, saved.get(key, getattr(unset, key)))
        take_shapes_of_source(self, given)

    def source_config(self) -> dict[str, Any]:
        """Return the saved values of the run that it loads from, or none."""
        source = self.loads_from
        return read_config(as_path(source))[1] if source and is_run(as_path(source)) else {}

    @property
    def wanted_info(self) -> list[str]:
        """The keys of the env's ``info`` that are logged or binned."""
        binned = entry_names("coverage.keys", self.coverage.keys or None) or ()
        return [*statistics_of(self.env.info_keys), *(x[5:] for x in binned if x[:5] == "info.")]

    @property
    def loads_from(self) -> str | None:
        """The run that some of the networks begin as."""
        return self.init_from

    def check_together(self) -> None:
        """Refuse settings that are each allowed, but cannot work with one another."""
        self.env.check_together()
        if self.eval.stop_at is not None and not self.eval.every:
            raise SettingError(
                f"eval.stop_at={self.eval.stop_at:g} needs evaluations to look at: add eval.every, "
                f"as in eval.every={self.report_every}."
            )
        if self.coverage.keys != []:
            entry_names("coverage.keys", self.coverage.keys)
        if self.init_networks is not None and (self.init_from is None or not self.init_networks):
            raise SettingError("init_networks needs init_from=RUN, and at least one name.")
        for section, choice in self._encoder_choices().items():
            choice.encoder_class(section)

    def _encoder_choices(self) -> dict[str, EncoderChoice]:
        return {name: x for name, x in vars(self).items() if isinstance(x, EncoderChoice)}

    def unused_keys(self) -> dict[str, str]:
        """Return the keys that have no effect with the other settings, each with the reason."""
        lookup = functools.partial(value_at, self)
        unused = {
            key: f"it is for {only}"
            for key, _, entry in walk(self)
            if (only := entry.metadata["only"]) and not holds(only, lookup)
        }
        if not self.coverage.keys:
            unused |= dict.fromkeys(["coverage.bins", "coverage.width"], "it is for coverage.keys")
        for section, choice in self._encoder_choices().items():
            if choice.encoder is None:
                unused[f"{section}.encoder_kwargs"] = f"it is for {section}.encoder=module:Class"
            if isinstance(choice, BonusConfig):
                unused |= choice.unused_keys()
        return unused
