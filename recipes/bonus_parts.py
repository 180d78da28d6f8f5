"""The bonuses that ``bonus=`` names, and what any recipe does with them."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torchrl.envs import EnvBase

from trl_explore import transforms
from trl_explore.modules import FlatEncoder, default_encoder, learned_encoder
from trl_explore.objectives import IntrinsicLoss, WMSELoss
from trl_explore.recipes.configs.bonus import BonusConfig
from trl_explore.recipes.configs.common import RunConfig
from trl_explore.recipes.parts import blame
from trl_explore.runs import Optimizer, SettingError, say
from trl_explore.transforms import IntrinsicReward, MeanStdNormalizer, MixRewards, ReturnNormalizer

_LWM = transforms.LatentWorldModelReward
_COUNTING = ("capacity", "resolution")
# Each bonus's class, its own normaliser, and the keys that are its arguments.
_KINDS: dict[str, tuple[Any, str, tuple[str, ...]]] = {
    "lwm": (_LWM, "mean_std", ("input_size", "prediction")),
    "rnd": (transforms.RNDReward, "std", ("error", "whiten")),
    "ride": (transforms.RIDEReward, "std", ("forward_weight", "inverse_weight", *_COUNTING)),
    "icm": (transforms.ICMReward, "std", ()),
    "noveld": (transforms.NovelDReward, "std", ("whiten", *_COUNTING)),
    "e3b": (transforms.E3BReward, "std", ("ridge",)),
    "disagreement": (transforms.DisagreementReward, "std", ("members",)),
    "cpc": (transforms.CPCReward, "std", ()),
    "ode": (transforms.LatentODEReward, "std", ()),
    "count": (
        transforms.EpisodicCountReward,
        "none",
        ("exponent", "coefficient", "tanh", "lifelong", *_COUNTING),
    ),
    "influence": (transforms.SocialInfluenceReward, "none", ("balance_classes",)),
}


def make_bonuses(
    cfg: BonusConfig,
    env: EnvBase,
    layers: Sequence[Sequence[int]],
    lwm_size: int,
    lwm_encoder: nn.Module | None = None,
    **options: Any,
) -> dict[str, IntrinsicReward]:
    """Return the bonuses by their names as networks: ``bonus``, and ``bonus_<name>`` for more.

    Args:
        cfg: the keys.
        env: the env, without transforms that the agent adds.
        layers: the convolutions, where observations are images.
        lwm_size: the width of the world model's embedding of an image.
        lwm_encoder: what the world model runs on. By default, convolutions or the observation.
        **options: given to each bonus.
    """
    bonuses = {}
    for name, scale in cfg.scales.items():
        kind, normalizer, keys = _KINDS[name]
        own = {key: value for key in keys if (value := getattr(cfg, key)) is not None}
        own |= {"scale": scale, "clip": cfg.clip}
        own["normalizer"] = _normalizer(
            normalizer if cfg.normalizer == "auto" else cfg.normalizer, cfg
        )
        if name == "count":
            own["keys"] = cfg.counted
        else:
            own["hidden_size"] = cfg.hidden_size
            if name == "lwm":
                own["encoder"] = _lwm_encoder(cfg, env, layers, lwm_size, lwm_encoder)
            elif name == "ode":
                with blame("encoder.layers"):
                    spec = env.full_observation_spec_unbatched["observation"]
                    own["encoder"] = default_encoder(spec, cfg.embedding_size, layers)
            else:
                own["encoder"] = _own_encoder(cfg, env, layers).requires_grad_(
                    name != "disagreement"
                )
        if name != cfg.name:
            own["out_key"] = f"{name}_bonus"
        with blame(f"bonus={name}"):
            bonuses["bonus" if name == cfg.name else f"bonus_{name}"] = kind.from_env(
                env, **own, **options
            )
    return bonuses


def _normalizer(name: str, cfg: BonusConfig) -> nn.Module | None:
    if name == "return":
        return ReturnNormalizer(momentum=cfg.momentum)
    return None if name == "none" else MeanStdNormalizer(cfg.momentum, center=name == "mean_std")


def _own_encoder(cfg: BonusConfig, env: EnvBase, layers: Sequence[Sequence[int]]) -> nn.Module:
    spec = env.full_observation_spec_unbatched["observation"]
    with blame("encoder.layers"):
        return learned_encoder(spec, cfg.embedding_size, hidden_size=cfg.hidden_size, layers=layers)


def _lwm_encoder(
    cfg: BonusConfig,
    env: EnvBase,
    layers: Sequence[Sequence[int]],
    size: int,
    given: nn.Module | None,
) -> nn.Module:
    spec = env.full_observation_spec_unbatched["observation"]
    with blame("encoder.layers"):
        encoder = default_encoder(spec, size, layers) if given is None else given
    space = spec.space
    is_unit = not hasattr(space, "low") or bool(space.low.min() >= 0 and space.high.max() <= 1)
    if cfg.prediction != "real" and not (
        isinstance(encoder, FlatEncoder) and (is_unit or encoder.classes)
    ):
        raise SettingError(
            f"bonus.prediction={cfg.prediction} needs a vector of observations between 0 and 1, "
            "and no learned encoder: use bonus.prediction=real."
        )
    return encoder


def make_mix(cfg: RunConfig, bonuses: list[IntrinsicReward]) -> MixRewards:
    """Return what sums the task's reward and the bonuses into ``"total_reward"``."""
    streams = ["reward", *(bonus.out_key for bonus in bonuses)]
    return MixRewards(streams, clip_streams=cfg.env.clip_streams)


def bonuses_in(networks: nn.ModuleDict) -> list[IntrinsicReward]:
    return [network for network in networks.values() if isinstance(network, IntrinsicReward)]


def trained_parts(bonuses: list[IntrinsicReward]) -> list[nn.Module]:
    """What the bonuses' own losses train. The world model's encoder has another loss."""
    parts = [bonus.predictor if isinstance(bonus, _LWM) else bonus for bonus in bonuses]
    return [part for part in parts if list(part.parameters())]


def learned_encoder_of_lwm(bonuses: list[IntrinsicReward]) -> nn.Module | None:
    for bonus in bonuses:
        if isinstance(bonus, _LWM) and list(bonus.encoder.parameters()):
            return bonus.encoder
    return None


def bonus_losses_and_rates(
    bonuses: list[IntrinsicReward], lr: float
) -> tuple[list[nn.Module], dict[nn.Module, float]]:
    """Return what trains the bonuses on sequences, with W-MSE for a world model's encoder."""
    losses: list[nn.Module] = [IntrinsicLoss(bonus) for bonus in bonuses]
    rates = dict.fromkeys(trained_parts(bonuses), lr)
    if (encoder := learned_encoder_of_lwm(bonuses)) is not None:
        losses.append(WMSELoss(encoder))
        rates[encoder] = lr
    return losses, rates


def reinitialize(bonuses: list[IntrinsicReward], optimizer: Optimizer) -> None:
    say("Drawing the bonus's networks anew.")
    for bonus in bonuses:
        bonus.reset_networks()
        optimizer.forget(bonus)
