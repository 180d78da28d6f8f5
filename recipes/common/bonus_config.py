"""The keys of ``bonus=``: those that all bonuses share, and those that each one declares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from omegaconf import MISSING

from trl_explore.recipes.common.classes import find_class, is_class_name
from trl_explore.recipes.common.networks import (
    EncoderChoice,
    clipping_setting,
    eps_setting,
    layers_setting,
)
from trl_explore.recipes.common.settings import (
    check_are_arguments,
    check_value,
    count,
    dimension,
    fraction,
    names_in,
    setting,
)
from trl_explore.runs import SettingError
from trl_explore.transforms import IntrinsicReward, Option
from trl_explore.transforms.bonuses import BONUSES
from trl_explore.transforms.bonuses.inspection import arguments_of

Kind = type[IntrinsicReward]

# The arguments that a recipe fills in wherever `from_env` has them, and the keys behind them.
FILLED_IN = {
    "hidden_size": "bonus.hidden_size",
    "embedding_size": "bonus.embedding_size",
    "encoder": "bonus.encoder",
    "conv_layers": "encoder.layers",
    "image_embedding_size": "encoder.size",
}
_SET_BY_KEYS = ("scale", "clip", "normalizer", "encoder", "decay_frames")
_NEVER_UNUSED = ("name", "plus", "kwargs")
_FOR_ALL: tuple[str, ...] = (
    "scale",
    "normalizer",
    "momentum",
    "clip",
    "reinit_at",
    "observation_keys",
)
_FOR_ALL += ("times", "decay_frames", "final_scale_factor", "standardize_all")
_FOR_ALL += ("fade_steps", "first_cost_weight")


def _with_declared_keys(config: Any) -> Any:
    """Add the options of the bonuses that have short names, so that one sweep can hold them all."""
    for kind in BONUSES.values():
        for key, option in kind.options.items():
            argument = arguments_of(kind)[option.argument or key]
            config.__annotations__[key] = str if option.choices else argument.annotation
            setattr(config, key, setting(argument.default, option.meaning, **_rules(option)))
    return config


def _rules(option: Option) -> dict[str, Any]:
    return {name: getattr(option, name) for name in ("low", "above", "high", "choices")}


def bonus_class(name: str, key: str = "bonus") -> Kind:
    return BONUSES.get(name) or find_class(key, name, IntrinsicReward)


def shortest(name: str) -> str:
    """Return the short name of one of our own classes, so that both get the same tuned values."""
    kind = bonus_class(name) if name.startswith("trl_explore.") and is_class_name(name) else None
    return next((short for short, ours in BONUSES.items() if ours is kind), name)


def keys_of(kind: Kind) -> dict[str, str]:
    """Return the ``bonus.*`` keys that are a bonus's arguments, each with the argument's name."""
    takes, declared = arguments_of(kind), [y for x in BONUSES.values() for y in x.options.values()]
    own = {key: x.argument or key for key, x in kind.options.items() if x in declared}
    shared = {x: x for x, key in FILLED_IN.items() if key.startswith("bonus.")}
    return {key: argument for key, argument in (shared | own).items() if argument in takes}


def own_arguments(kind: Kind) -> dict[str, Any]:
    """Return a bonus's arguments, with their defaults, except the shared ones."""
    others = {*arguments_of(IntrinsicReward), *FILLED_IN}
    return {name: x.default for name, x in arguments_of(kind).items() if name not in others}


@dataclass
class _Named:
    name: str = MISSING


@dataclass
@_with_declared_keys
class BonusConfig(EncoderChoice, _Named):
    HAS_POLICY: ClassVar[bool] = False  # Whether the recipe has logits for a bonus to read.

    scale: float = setting(1.0, "multiplies the normalised bonus", main=True)
    plus: Any = setting(
        None, "more bonuses and their scales, such as {count:0.01,e3b:0.1}", main=True
    )
    times: str | None = setting(None, "a second bonus that multiplies it, such as e3b")
    decay_frames: int = count(
        0, "frames over which the bonus scales decay; 0: no decay", low=0, main=True
    )
    final_scale_factor: float = setting(
        0.0, "the bonus scales decay linearly to this share", low=0, only="bonus.decay_frames>0"
    )
    fade_steps: float = setting(
        0.0, "one gain in this many steps halves the bonus, and PPO's entropy; 0: never", low=0
    )
    first_cost_weight: float = setting(
        1.0, "weight of negative rewards while gains are rare, until mid-run", above=0, high=1
    )
    kwargs: Any = setting(None, "more arguments for the bonus's from_env, such as {width:3}")
    observation_keys: Any = setting(None, "observation entries that the bonus sees; null: all")
    standardize_all: bool | None = setting(
        None, "also standardise entries that lie in [0, 1]; null: only for a count"
    )
    normalizer: str = setting(
        "auto",
        "how the raw bonus is normalised; auto: the bonus's default",
        choices=("auto", "none", "std", "mean_std", "return"),
    )
    momentum: float = fraction(0.99, "momentum of the normaliser's statistics; 1: all history")
    clip: float | None = setting(None, "clip the normalised bonus to this size", above=0)
    lr: float = setting(5e-4, "the bonus's learning rate", low=0, main=True)
    optimizer_eps: float = eps_setting(1e-8)
    max_grad_norm: float | None = clipping_setting(None)
    hidden_size: int = dimension(128, "width of the bonus's hidden layers", main=True)
    embedding_size: int = dimension(64, "width of the bonus's embedding")
    reinit_at: int = count(0, "re-initialise the bonus's networks at this frame; 0: never", low=0)

    @property
    def scales(self) -> dict[str, float]:
        """Each bonus in use, with its scale."""
        if self.name == "none":
            return dict(self.plus or {})
        factor = {} if self.times is None else {self.times: 1.0}
        return {self.name: self.scale} | dict(self.plus or {}) | factor

    @property
    def kinds(self) -> dict[str, Kind]:
        """Each bonus in use, with its class."""
        keys = {self.times: "bonus.times", self.name: "bonus"}
        return {name: bonus_class(name, keys.get(name, "bonus.plus")) for name in self.scales}

    def kwargs_for(self, name: str) -> dict[str, Any]:
        """Each entry goes to the bonuses that name it, or if none does to the first."""
        owns = {
            x: own_arguments(kind) | dict.fromkeys(set(FILLED_IN) & set(arguments_of(kind)))
            for x, kind in self.kinds.items()
        }
        return {
            key: value
            for key, value in (self.kwargs or {}).items()
            if key in owns[name] or (name == self.name and not any(key in x for x in owns.values()))
        }

    @property
    def announcement(self) -> str:
        """The default differs between the recipes and the envs, so say which are in use."""
        if self.name == "none":
            return "There is no exploration bonus. To add one, set bonus=rnd, for example."
        times = f" times {self.times}" if self.times else ""
        plus = "".join(f", plus {name} at {scale:g}" for name, scale in (self.plus or {}).items())
        seen = names_in("bonus.observation_keys", self.observation_keys)
        on = f" It sees {', '.join(seen)}." if seen else ""
        scale = f"with bonus.scale={self.scale:g}"
        return f"The exploration bonus is {self.name}{times}, {scale}{plus}.{on}"

    def fit_to_sweep(self, swept: Sequence[str]) -> dict[str, str]:
        """Drop what is meant for a sweep's other bonuses. Return those keys, with the reasons."""
        if self.name == "none" and len(set(swept) - set(self.plus or ())) > 1:
            self.plus = None  # A sweep's control has no bonus at all.
        dropped = {}
        for key in list(self.kwargs or ()) if self.kinds else ():
            takers = [x for x in swept if x != "none" and key in arguments_of(bonus_class(x))]
            if takers and not any(key in arguments_of(kind) for kind in self.kinds.values()):
                del self.kwargs[key]
                dropped[f"bonus.kwargs.{key}"] = f"it is for bonus={takers[0]}"
        return dropped

    def check_together(self) -> None:
        choices = BonusChoices(type(self))
        others = [name for name in choices if name not in (self.name, "none")]
        if self.plus is not None and not (
            isinstance(self.plus, dict)
            and self.name != "none"
            and all(name in choices and name not in (self.name, "none") for name in self.plus)
            and all(isinstance(x, int | float) and math.isfinite(x) for x in self.plus.values())
        ):
            raise SettingError(
                f"bonus.plus={self.plus} is not allowed beside bonus={self.name}: it adds to a "
                f"bonus any other of {', '.join(others)} or module:Class, with scales, as in "
                f"bonus.plus={{{others[0]}:0.01}}."
            )
        taken = (self.name, "none", *(self.plus or ()))
        if self.times is not None and (self.times not in choices or self.times in taken):
            raise SettingError(
                f"bonus.times={self.times} is not allowed beside bonus={self.name}: it must be "
                f"one of {', '.join(x for x in others if x not in taken)}, or module:Class."
            )
        check_are_arguments("bonus.kwargs", self.kwargs)
        names_in("bonus.observation_keys", self.observation_keys)
        for key in set(_SET_BY_KEYS) & set(self.kwargs or ()):
            raise SettingError(f"bonus.kwargs cannot hold {key}: set bonus.{key}.")
        if sum(kind.needs_encoder_loss for kind in self.kinds.values()) > 1:
            raise SettingError("Only one bonus in a run can need an encoder loss, as lwm does.")
        for name, kind in self.kinds.items():
            if kind.reads_policy and not self.HAS_POLICY:
                raise SettingError(f"bonus={name} reads a policy's logits: use ppo_bonus.")
            options = {x.argument or key: x for key, x in kind.options.items()}
            for key, value in self.kwargs_for(name).items():
                if key in options and value is not None:
                    rules = _rules(options[key])
                    is_ranged = any(rules[x] is not None for x in ("low", "above", "high"))
                    rules["each"] = float if is_ranged else None
                    check_value(f"bonus.kwargs.{key}", value, rules)

    def unused_keys(self) -> dict[str, str]:
        kinds, names = self.kinds.values(), " or ".join(self.scales) or "none"
        used = {*_NEVER_UNUSED, *(key for kind in kinds for key in keys_of(kind))}
        used |= {*_FOR_ALL} if kinds else set()
        used |= {"encoder_kwargs"} if "encoder" in used else set()
        of_some = {
            *FILLED_IN,
            "encoder_kwargs",
            *(x for kind in BONUSES.values() for x in kind.options),
        }
        if any(kind.loss_keys != () for kind in kinds):  # The rest say how a bonus is trained.
            used |= {x.name for x in fields(self)} - of_some
        arguments = {x for kind in kinds for x in own_arguments(kind)}
        takes = {x for kind in kinds for x in arguments_of(kind)}
        has_encoder_loss = any(kind.needs_encoder_loss for kind in kinds)
        return {
            key: f"bonus={names} does not use it"
            for argument, key in FILLED_IN.items()
            if key.startswith("encoder.") and argument not in takes and not has_encoder_loss
        } | {
            f"bonus.{key}": f"bonus={names} takes it as bonus.kwargs.{key}"
            if key in arguments
            else f"bonus={names} does not use it"
            for key in (x.name for x in fields(self))
            if key not in used or (key == "kwargs" and not kinds)
        }


class BonusChoices(dict[str, BonusConfig]):
    """What ``bonus=`` takes in one recipe: the short names, ``none``, and any ``module:Class``."""

    def __init__(self, config: type[BonusConfig]) -> None:
        names = [
            name for name, kind in BONUSES.items() if config.HAS_POLICY or not kind.reads_policy
        ]
        super().__init__({name: config(name) for name in (*names, "none")})
        self.config = config

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in BONUSES or is_class_name(name)

    def __missing__(self, name: str) -> BonusConfig:
        return self.config(name)


@dataclass
class BonusLayersConfig:
    size: int = setting(32, "lwm on images: width of the embedding", low=1)
    layers: list[list[int]] | None = layers_setting("a bonus on images")
