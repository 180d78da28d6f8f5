"""Building the bonuses that ``bonus=`` names, and what any recipe does with them."""

import re
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import EnvBase

from trl_explore.modules import default_encoder
from trl_explore.objectives import EncoderLoss, IntrinsicLoss, WMSELoss
from trl_explore.recipes.common.bonus_config import (
    FILLED_IN,
    BonusConfig,
    Kind,
    keys_of,
    own_arguments,
)
from trl_explore.recipes.common.classes import in_one_line
from trl_explore.recipes.common.settings import (
    as_setting_error,
)
from trl_explore.recipes.common.units import as_the_bonus_sees
from trl_explore.runs import Optimizer, say
from trl_explore.runs.metrics import COUNTERS
from trl_explore.transforms import (
    IntrinsicReward,
    MeanStdNormalizer,
    ReturnNormalizer,
    RunningMoments,
)
from trl_explore.transforms.bonuses.inspection import arguments_of, dry_run
from trl_explore.transforms.networks import redraw

_AGENTS_COLUMNS = (
    *COUNTERS,
    *("episode_return", "episode_length", "bonus_raw", "bonus_scaled", "priority", "loss_wmse"),
    *("loss_q", "q_value", "td_error", "td_error_mean", "loss_objective", "loss_entropy"),
    *("loss_critic", "loss_barrier", "entropy", "kl_approx", "clip_fraction"),
)


def make_bonuses(
    cfg: BonusConfig,
    env: EnvBase,
    images: Any,
    trained_encoder: nn.Module | None = None,
    **options: Any,
) -> dict[str, IntrinsicReward]:
    """Return the bonuses by their names as networks: ``bonus``, and ``bonus_<name>`` for more.

    Args:
        cfg: the keys.
        env: the env, without transforms that the agent adds.
        images: the keys under ``encoder``, whose ``layers`` and ``size`` are for images.
        trained_encoder: what a bonus with ``needs_encoder_loss`` runs on, in place of its default.
        **options: given to each bonus.
    """
    bonuses, taken, whole_env = {}, set(_AGENTS_COLUMNS), env
    for name, kind in cfg.kinds.items():
        counts = cfg.standardize_all
        counts = "resolution" in kind.options if counts is None else counts
        env, view = as_the_bonus_sees(whole_env, cfg.observation_keys, counts=counts)
        spec = env.full_observation_spec_unbatched["observation"]
        takes, kwargs = arguments_of(kind), cfg.kwargs_for(name)
        sizes = {"conv_layers": images.layers, "image_embedding_size": images.size}
        own: dict[str, Any] = {key: x for key, x in sizes.items() if key in takes}
        own |= {argument: getattr(cfg, key) for key, argument in keys_of(kind).items()}
        if kind.needs_encoder_loss and trained_encoder is not None:
            own["encoder"] = trained_encoder
        elif "encoder" in own:
            own["encoder"] = cfg.own_encoder(env, "bonus")
        if "conv_layers" in own and own.get("encoder") is None:
            with as_setting_error("encoder.layers"), torch.device("meta"):
                default_encoder(spec, 1, images.layers)
        own |= {"scale": cfg.scales[name], "clip": cfg.clip}
        own = {
            key: value for key, value in own.items() if value is not None or key == "conv_layers"
        }
        if cfg.normalizer != "auto":
            own["normalizer"] = _normalizer(cfg.normalizer)
        if cfg.decay_frames and name != cfg.times:
            final = cfg.final_scale_factor * cfg.scales[name]
            own |= {"final_scale": final, "decay_frames": cfg.decay_frames}
        label = _label(name)
        if name != cfg.name:
            own["out_key"] = f"{label}_bonus"
        bonus = _build(name, kind, env, own | options | kwargs)
        if bonus.observation_key == "observation":
            bonus.view = view
        if taken & set(bonus.loss_keys or ()):  # Or one term would replace the other.
            bonus.term_suffix = f"_{label}"
        taken |= set(bonus.loss_keys or ())
        is_a_factor = cfg.times is not None and name in (cfg.name, cfg.times)
        if is_a_factor and isinstance(bonus.normalizer, MeanStdNormalizer):
            bonus.normalizer.center = False  # Or two familiar things would multiply to a novel one.
        for moments in bonus.normalizer.modules():
            if isinstance(moments, RunningMoments):
                moments.momentum = cfg.momentum
        bonuses["bonus" if name == cfg.name else f"bonus_{label}"] = bonus
    return bonuses


def _label(name: str) -> str:
    return re.sub(r"\W", "_", name)


def _build(name: str, kind: Kind, env: EnvBase, arguments: dict[str, Any]) -> IntrinsicReward:
    with in_one_line(
        f"bonus={name}", [*own_arguments(kind), *(x for x in arguments_of(kind) if x in FILLED_IN)]
    ):
        if "scale" not in arguments_of(kind):
            raise ValueError(
                "Its from_env and __init__ must take **options, and pass them on to "
                "IntrinsicReward: they hold scale and the other shared bonus.* keys."
            )
        bonus = kind.from_env(env, **arguments)
        if not isinstance(bonus, IntrinsicReward):
            raise ValueError(
                f"Its from_env must return the bonus, but gave {type(bonus).__name__}."
            )
        if bonus.scale.item() != torch.tensor(float(arguments["scale"])).item():
            raise ValueError("It must pass its **options on to IntrinsicReward.__init__.")
        bonus.to(env.device).check_settings(env)
        bonus.loss_keys = dry_run(bonus, env)
    return bonus


def _normalizer(name: str) -> nn.Module | None:
    if name == "return":
        return ReturnNormalizer()
    return None if name == "none" else MeanStdNormalizer(center=name == "mean_std")


def streams_and_factors(
    cfg: BonusConfig | None, bonuses: list[IntrinsicReward]
) -> tuple[list, dict]:
    """Return the keys of the bonuses that are summed, and what ``bonus.times`` multiplies."""
    keys = [bonus.out_key for bonus in bonuses]
    if not keys or cfg is None or cfg.times is None:
        return keys, {}
    factor = f"{_label(cfg.times)}_bonus"
    return [key for key in keys if key != factor], {keys[0]: factor}


def trained_parts(bonuses: list[IntrinsicReward]) -> list[nn.Module]:
    """What the bonuses' own losses train."""
    learning = [x for x in bonuses if any(key.startswith("loss_") for key in x.loss_keys or ())]
    return [bonus.trained_part() for bonus in learning]


def self_supervised_encoder(bonuses: list[IntrinsicReward]) -> nn.Module | None:
    """Return the encoder that a bonus leaves to a loss of its own, if it has weights."""
    encoders = [bonus.encoder for bonus in bonuses if bonus.needs_encoder_loss]
    return next((x for x in encoders if any(w.requires_grad for w in x.parameters())), None)


def with_the_bonuses_view(loss: EncoderLoss, bonuses: list[IntrinsicReward]) -> EncoderLoss:
    """Have an encoder train on what its bonus gives it."""
    loss.view = next(bonus.view for bonus in bonuses if bonus.needs_encoder_loss)
    return loss


def bonus_losses_and_rates(
    bonuses: list[IntrinsicReward], lr: float, *, rescore: bool = False
) -> tuple[list[nn.Module], dict[nn.Module, float]]:
    """Return what trains the bonuses on sequences, with W-MSE for a self-supervised encoder."""
    losses: list[nn.Module] = [IntrinsicLoss(bonus, rescore=rescore) for bonus in bonuses]
    rates = dict.fromkeys(trained_parts(bonuses), lr)
    if (encoder := self_supervised_encoder(bonuses)) is not None:
        losses.append(with_the_bonuses_view(WMSELoss(encoder), bonuses).train())
        rates[encoder] = lr
    return losses, rates


def reinitialize(
    bonuses: list[IntrinsicReward],
    optimizer: Optimizer | None,
    encoder_loss: EncoderLoss | None = None,
) -> None:
    """Give the bonuses that follow the envs, so that their lasting memory is cleared too."""
    say("Re-initialising the bonus's networks.")
    for bonus in bonuses:
        bonus.reset_networks()
        if optimizer is not None:
            optimizer.forget(bonus)
    if encoder_loss is not None and optimizer is not None:  # Its heads follow the encoder.
        redraw(encoder_loss.heads)
        encoder_loss.restart()
        optimizer.forget(encoder_loss)


def make_scorers(bonuses: list[IntrinsicReward]) -> list[IntrinsicReward]:
    """Return what follows the rollouts, to write the state and the factors that replay keeps.

    They share the bonuses' weights, and keep the envs' episodic memory out of ``weights.pt``.
    """
    scorers = [bonus.clone() for bonus in bonuses]
    for scorer in scorers:
        scorer.update_stats = False  # Rescoring on replay moves them.
    return scorers


def scored_example(env: EnvBase, bonuses: list[IntrinsicReward]) -> TensorDictBase:
    """Return a step of all envs, with the entries that the scorers add."""
    example = env.fake_tensordict().unsqueeze(1)
    example["is_init"].fill_(True)
    for bonus in bonuses:
        bonus.for_evaluation().follow(example)
    return example[:, 0]
