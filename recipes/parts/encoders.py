"""A user's own encoders, and the losses and batches of the methods that ``encoder=`` names."""

import functools
import inspect
from typing import Any, cast

from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import EnvBase

from trl_explore import objectives
from trl_explore.data import SequenceReplayBuffer
from trl_explore.functional.images import is_image
from trl_explore.modules import ClusterEncoder, CustomEncoder, learned_encoder
from trl_explore.modules.encoders import ConvEncoder
from trl_explore.modules.head import init_orthogonal
from trl_explore.modules.specs import entries_of
from trl_explore.objectives import EncoderLoss
from trl_explore.objectives.curl import shift_and_brighten
from trl_explore.recipes.configs.shared.classes import in_one_line
from trl_explore.recipes.configs.shared.encoder import EncoderConfig
from trl_explore.recipes.configs.shared.network import EncoderChoice
from trl_explore.recipes.parts.errors import as_setting_error
from trl_explore.recipes.parts.units import normalized, observed_spec

_LOSSES: dict[str, Any] = {
    "wmse": objectives.WMSELoss,
    "cpc": objectives.CPCLoss,
    "idf": objectives.InverseDynamicsLoss,
    "stdim": objectives.STDIMLoss,
    "iic": objectives.IICLoss,
    "curl": objectives.CURLLoss,
}


def own_encoder(cfg: EncoderChoice, section: str, env: EnvBase) -> CustomEncoder | None:
    """Return what ``<section>.encoder`` names, if anything. Its weights are left as they are."""
    if (kind := cfg.encoder_class(section)) is None:
        return None
    spec = observed_spec(env)
    takes = list(inspect.signature(kind.__init__).parameters)[2:]
    with in_one_line(f"{section}.encoder={cfg.encoder}", takes):
        return CustomEncoder(kind, spec, **(cfg.encoder_kwargs or {})).to(env.device)


def convolutions_in(network: nn.Module | None) -> list[ConvEncoder]:
    """Return our own image encoders in a network. A user's encoder is left as it is."""
    if network is None or any(isinstance(x, CustomEncoder) for x in network.modules()):
        return []
    return [x for x in network.modules() if isinstance(x, ConvEncoder)]


def has_large_image(env: EnvBase) -> bool:
    """Whether the observation has an image that is large enough to augment."""
    entries = entries_of(env.full_observation_spec_unbatched["observation"])
    return any(is_image(spec.shape) for spec in entries.values())


def make_encoder(cfg: EncoderConfig, env: EnvBase, own: CustomEncoder | None = None) -> nn.Module:
    """Return what ``encoder=`` trains: the user's ``own`` network, or else ours."""
    spec, encoder = observed_spec(env), cast(Any, own)
    if own is None:
        with as_setting_error("encoder.layers"):
            encoder = learned_encoder(spec, cfg.size, layers=cfg.layers)
        init_orthogonal(encoder)
    encoder = normalized(encoder, env)
    if cfg.name == "iic":
        sizes = {key: getattr(cfg, key) for key in ("clusters", "heads", "overclustering")}
        encoder = ClusterEncoder(encoder, cast(int, encoder.out_features), **sizes)
    return encoder.to(env.device)


def make_encoder_loss(
    cfg: EncoderConfig, env: EnvBase, encoder: nn.Module, *, select_after: int = 1
) -> EncoderLoss | None:
    """Return None for ``encoder=random``. IIC chooses its head after ``select_after`` updates."""
    augment = functools.partial(
        shift_and_brighten, max_shift=cfg.max_shift, intensity=cfg.intensity
    )
    sees_images = has_large_image(env)
    options: dict[str, dict[str, Any]] = {
        "wmse": {"max_shift": cfg.max_shift, "colour_jitter": cfg.colour_jitter},
        "cpc": {"hidden_size": cfg.context_size, "temperature": cfg.temperature},
        "iic": {"select_after": max(1, select_after)},
        "curl": {
            "temperature": cfg.temperature,
            "key_update_rate": cfg.key_update_rate,
            "augment": augment if sees_images else None,
        },
    }
    name = "wmse" if cfg.name == "auto" else cfg.name
    if name not in _LOSSES:
        return None
    with as_setting_error(f"encoder={cfg.name}"):
        return _LOSSES[name].from_env(env, encoder, **options.get(name, {}))


def heads_by_name(cfg: EncoderConfig, loss: EncoderLoss | None) -> dict[str, nn.Module]:
    """The loss's own networks, named for the method so that only the same one starts from them."""
    return {cfg.name: loss.heads} if loss is not None and loss.heads.state_dict() else {}


def sample_encoder_batch(cfg: EncoderConfig, buffer: SequenceReplayBuffer) -> TensorDictBase:
    if cfg.name == "cpc":
        return buffer.sample_sequences(cfg.batch_size // cfg.length, cfg.length)
    return buffer.sample_pairs(cfg.batch_size, 1 if cfg.name == "idf" else cfg.max_gap)
