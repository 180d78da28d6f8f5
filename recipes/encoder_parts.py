"""The encoders that ``encoder=`` names, with their losses and batches."""

import functools
from typing import Any

from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import EnvBase

from trl_explore import objectives
from trl_explore.data import SequenceReplayBuffer
from trl_explore.modules import ClusterEncoder, learned_encoder
from trl_explore.modules.encoders import is_image
from trl_explore.modules.head import init_orthogonal
from trl_explore.objectives import EncoderLoss
from trl_explore.objectives.curl import shift_and_brighten
from trl_explore.recipes.configs.encoder import EncoderConfig
from trl_explore.recipes.parts import blame

_LOSSES: dict[str, Any] = {
    "wmse": objectives.WMSELoss,
    "cpc": objectives.CPCLoss,
    "idf": objectives.InverseDynamicsLoss,
    "stdim": objectives.STDIMLoss,
    "iic": objectives.IICLoss,
    "curl": objectives.CURLLoss,
}


def make_encoder(cfg: EncoderConfig, env: EnvBase) -> nn.Module:
    spec = env.full_observation_spec_unbatched["observation"]
    with blame("encoder.layers"):
        encoder: nn.Module = learned_encoder(spec, cfg.size, layers=cfg.layers)
    init_orthogonal(encoder)
    if cfg.name == "iic":
        sizes = {key: getattr(cfg, key) for key in ("clusters", "heads", "overclustering")}
        encoder = ClusterEncoder(encoder, cfg.size, **sizes)
    return encoder.to(env.device)


def make_encoder_loss(
    cfg: EncoderConfig, env: EnvBase, encoder: nn.Module, *, select_after: int = 1
) -> EncoderLoss | None:
    """Return None for ``encoder=random``. IIC chooses its head after ``select_after`` updates."""
    augment = functools.partial(
        shift_and_brighten, max_shift=cfg.max_shift, intensity=cfg.intensity
    )
    sees_images = is_image(env.full_observation_spec_unbatched["observation"].shape)
    options: dict[str, dict[str, Any]] = {
        "wmse": {"max_shift": cfg.max_shift},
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
    with blame(f"encoder={cfg.name}"):
        return _LOSSES[name].from_env(env, encoder, **options.get(name, {}))


def heads_by_name(cfg: EncoderConfig, loss: EncoderLoss | None) -> dict[str, nn.Module]:
    """The loss's own networks, named for the method so that only the same one starts from them."""
    return {cfg.name: loss.heads} if loss is not None and loss.heads.state_dict() else {}


def draw_batch(cfg: EncoderConfig, buffer: SequenceReplayBuffer) -> TensorDictBase:
    if cfg.name == "cpc":
        return buffer.sample_sequences(cfg.batch_size // cfg.length, cfg.length)
    return buffer.sample_pairs(cfg.batch_size, 1 if cfg.name == "idf" else cfg.max_gap)
