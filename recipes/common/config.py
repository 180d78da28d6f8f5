"""The keys that every recipe has."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from omegaconf import MISSING

from trl_explore.recipes.common import benchmark_envs, envs, own_envs
from trl_explore.recipes.common.bonus_config import BonusConfig
from trl_explore.recipes.common.envs import EnvConfig
from trl_explore.recipes.common.networks import EncoderChoice
from trl_explore.recipes.common.settings import (
    by_name,
    check_are_arguments,
    choice,
    count,
    dimension,
    fraction,
    holds,
    names_in,
    section,
    setting,
    walk,
)
from trl_explore.runs import SettingError
from trl_explore.runs.compile.compilers import COMPILERS
from trl_explore.runs.files import as_path
from trl_explore.runs.folder import is_run, read_config
from trl_explore.runs.measures.info import statistics_of
from trl_explore.runs.progress import LOGGERS

_ENVS: list[EnvConfig] = [
    *(envs.LabyrinthConfig(), envs.AtariConfig(), envs.CatchConfig(), envs.ChangingConfig()),
    *(envs.DMControlConfig(), envs.HIVConfig(), envs.SocialConfig(), envs.WindyConfig()),
    *(envs.AcrobotConfig(), envs.CrafterConfig(), own_envs.GymConfig(), own_envs.TorchRLConfig()),
    *(own_envs.MiniGridConfig(), own_envs.MuJoCoConfig()),
    *(benchmark_envs.EnvPoolConfig(), benchmark_envs.GymnaxConfig()),
    *(benchmark_envs.CraftaxConfig(), benchmark_envs.MiniHackConfig()),
]
OWN_ENVS = ("gym", "torchrl", "envpool", "gymnax")
USUAL_ENVS = ("labyrinth", "atari", *OWN_ENVS, "minigrid", "minihack", "craftax")

# The keys that say what a network's inputs and outputs mean.
_READING_KEYS = (
    "flatten",
    "learning_wrappers",
    "observation_keys",
    "read_as",
    "exact_integers",
    "tiles",
    "resize",
    "grey",
    "frame_stack",
    "action_mask",
    "rescale_actions",
    "normalize_observations",
    "normalize_rewards",
)
# These matter even if only the encoder is loaded.
_ENCODER_KEYS = ("presence", "layer_norm", "local_contrast", "observation_keys")
_SHAPE_KEYS = {
    "network": ("input_size", "hidden_size", "head_size", "hidden_sizes", "layers"),
    "policy": ("hidden_sizes", "layer_norm"),
    "model": ("latent_size", "field_size", "encoder_size", "head_size"),
    "bonus": ("input_size", "hidden_size", "embedding_size"),
    "encoder": ("size", "layers"),
}
# The sections that shape a network. For any other, they are `network` and `policy`.
_SECTIONS = {"bonus": ("bonus", "encoder"), "encoder": ("encoder",), "model": ("model",)}


def env_choice(default: str, *names: str) -> Any:
    """Declare ``env=``, with the kinds of env that a recipe takes."""
    known = {env.name: env for env in _ENVS}
    return choice(default, {name: known[name] for name in names})


@dataclass
class TurnConfig:
    steps_per_turn: int = dimension(4, "steps that each env takes in one iteration", main=True)


@dataclass
class OverlapConfig(TurnConfig):
    overlap: bool = setting(False, "take the updates on another core, while the simulator steps")


@dataclass
class EvalConfig:
    episodes: int = setting(
        32, "number of episodes in each evaluation", low=1, resumable=True, main=True
    )
    max_steps: int | None = setting(
        None, "time limit in evaluation; null: the env's own, or 27,000", low=1, resumable=True
    )
    every: int = count(
        0, "frames between evaluations; 0: only at the end", low=0, resumable=True, main=True
    )
    stop_at: float | None = setting(
        None, "stop once an evaluation's mean return reaches this", resumable=True
    )
    env_kwargs: Any = setting(
        None, "other arguments of the env in evaluation, such as {start_level:200}", resumable=True
    )
    objective: str | None = setting(
        None, "summary entry that a search maximises; null: the return", resumable=True
    )


@dataclass
class EpsilonEvalConfig(EvalConfig):
    epsilon: float = fraction(0.01, "probability of a random action", resumable=True)


@dataclass
class CoverageConfig:
    keys: Any = setting(None, "values to bin, as [observation.0,info.room]; null: the position")
    bins: int = dimension(16, "number of bins for each value that has bounds")
    width: Any = setting(
        None, "size of a bin, as one value or one for each key", above=0, each=float
    )


@dataclass
class PresetConfig:
    name: str = MISSING


@dataclass
class RunConfig:
    """The keys that every recipe has. A script's ``Config`` adds its own."""

    # The folder in `configs/` that holds the tuned values for each env and preset, if any does.
    TUNED: ClassVar[str | None] = None
    # Why `device=auto` keeps this recipe on the CPU, if it does.
    SLOWER_ON_A_GPU: ClassVar[str | None] = None

    origin: Any = None  # The script and the code, as `config.yaml` records them.
    preset: PresetConfig = choice("default", by_name(PresetConfig, ("default", "paper", "smoke")))
    total_frames: int = count(
        100_000, "number of agent steps to train for, summed over envs", resumable=True, main=True
    )
    seed: int = setting(0, "random seed of the whole run", low=0, high=2**62, main=True)
    device: str = setting("auto", "auto, cpu, cuda or cuda:N", resumable=True, main=True)
    compile: bool = setting(
        True, "compile the update; on CUDA, also use CUDA graphs", resumable=True, main=True
    )
    compiler: str = setting(
        "auto",
        "torch.compile or our tracer; auto takes the fastest that works",
        choices=COMPILERS,
        resumable=True,
    )
    cuda_graphs: bool | None = setting(
        None, "capture CUDA graphs; null: the same as compile", resumable=True
    )
    bf16: bool = setting(False, "run updates under bfloat16 autocast", resumable=True)
    tf32: bool = setting(
        True, "on CUDA, let float32 products and convolutions use TF32", resumable=True
    )
    threads: int | None = setting(
        None, "number of CPU threads; null: torch's default", low=1, high=4096, resumable=True
    )
    out: str | None = setting(None, "the run folder; null: a new one under runs/", main=True)
    resume: str | None = setting(None, "a run folder to continue, with its saved config", main=True)
    init_from: str | None = setting(
        None, "a run folder to load the initial networks from", main=True
    )
    init_networks: Any = setting(None, "networks to load, such as [bonus.encoder]; null: all")
    report_every: int = count(
        10_000, "frames between rows of metrics.csv", resumable=True, main=True
    )
    checkpoint_every: int = count(100_000, "frames between checkpoints", resumable=True, main=True)
    checkpoint_keep: int = setting(2, "number of checkpoints to keep", low=1, resumable=True)
    checkpoint_replay: bool = setting(
        True, "also save the replay buffer, so that resuming is exact", resumable=True
    )
    logger: str = setting(
        "csv",
        "where to log metrics, besides metrics.csv",
        choices=LOGGERS,
        resumable=True,
        main=True,
    )
    env: EnvConfig = env_choice("labyrinth", *USUAL_ENVS)
    eval: EvalConfig = section(EvalConfig)
    coverage: CoverageConfig = section(CoverageConfig)

    def fill_in(self, given: Collection[str], recipe: str) -> None:
        """For a new run, set the keys that follow from others and are not among ``given``."""
        self.env.follow_its_name(given)
        if "env.observation_keys" in given and "bonus.observation_keys" not in given:
            self._keep_the_bonus_to_what_is_read()
        if not (self.loads_from and is_run(as_path(self.loads_from))):
            return
        # Weights fit only their own shapes, and mean what they did only if the env is read alike.
        made_by, saved = read_config(as_path(self.loads_from))
        keys = {"env": _READING_KEYS, "network": _ENCODER_KEYS}
        if self.init_from is not None and made_by in (recipe, self.TUNED):
            for name in self._loaded_sections():
                keys[name] = (*keys.get(name, ()), *_SHAPE_KEYS[name])
        for name, own in keys.items():
            ours, theirs = getattr(self, name, None), saved.get(name, {})
            for key in own if getattr(ours, "name", None) == theirs.get("name") else ():
                if hasattr(ours, key) and key in theirs and f"{name}.{key}" not in given:
                    setattr(ours, key, theirs[key])

    def _keep_the_bonus_to_what_is_read(self) -> None:
        """A tuned ``bonus.observation_keys`` may name entries that the user has left out."""
        read = names_in("env.observation_keys", getattr(self.env, "observation_keys", None))
        bonus: Any = getattr(self, "bonus", None)
        if read and bonus is not None and isinstance(tuned := bonus.observation_keys, list):
            kept = [name for name in tuned if {name, name.partition("[")[0]} & set(read)]
            bonus.observation_keys = kept or None

    def _loaded_sections(self) -> set[str]:
        """Return the sections that shape the networks that are loaded whole."""
        if (names := names_in("init_networks", self.init_networks or None)) is None:
            return set(_SHAPE_KEYS)
        whole = [name for name in names if "." not in name]
        return {x for name in whole for x in _SECTIONS.get(name, ("network", "policy"))}

    @property
    def wanted_info(self) -> list[str]:
        """The keys of the env's ``info`` that are logged or binned."""
        binned = names_in("coverage.keys", self.coverage.keys or None) or ()
        return [*statistics_of(self.env.info_keys), *(x[5:] for x in binned if x[:5] == "info.")]

    @property
    def loads_from(self) -> str | None:
        """The run that some of the networks begin as."""
        return self.init_from

    def check_together(self) -> None:
        """Refuse settings that are each allowed, but cannot work with one another."""
        self.env.check_together()
        check_are_arguments("eval.env_kwargs", self.eval.env_kwargs)
        if isinstance(bonus := getattr(self, "bonus", None), BonusConfig):
            bonus.check_together()
        if self.eval.stop_at is not None and not self.eval.every:
            raise SettingError(
                f"eval.stop_at={self.eval.stop_at:g} needs evaluations to look at: add eval.every, "
                f"as in eval.every={self.report_every}."
            )
        if self.coverage.keys != []:
            names_in("coverage.keys", self.coverage.keys)
        if self.init_networks is not None and (self.init_from is None or not self.init_networks):
            raise SettingError("init_networks needs init_from=RUN, and at least one name.")
        for name, own in self._encoder_choices().items():
            own.encoder_class(name)

    def _encoder_choices(self) -> dict[str, EncoderChoice]:
        return {name: x for name, x in vars(self).items() if isinstance(x, EncoderChoice)}

    def unused_keys(self) -> dict[str, str]:
        """Return the keys that have no effect with the other settings, each with the reason."""
        unused = {
            key: f"it is for {only}"
            for key, _, rules in walk(self)
            if (only := rules["only"]) and not holds(only, self)
        }
        if not self.coverage.keys:
            unused |= dict.fromkeys(["coverage.bins", "coverage.width"], "it is for coverage.keys")
        for name, own in self._encoder_choices().items():
            if own.encoder is None:
                unused[f"{name}.encoder_kwargs"] = f"it is for {name}.encoder=module:Class"
            if isinstance(own, BonusConfig):
                unused |= own.unused_keys()
        return unused
