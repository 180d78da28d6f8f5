"""The keys of ``encoder=``: a self-supervised encoder, its loss and its batches."""

import functools
from dataclasses import dataclass
from typing import Any, cast

from omegaconf import MISSING
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import EnvBase

from trl_explore import objectives
from trl_explore.data import SequenceReplayBuffer
from trl_explore.functional.images import augmented
from trl_explore.modules import ClusterEncoder, CustomEncoder, learned_encoder
from trl_explore.modules.head import init_orthogonal
from trl_explore.modules.specs import entries_of, is_image_spec
from trl_explore.objectives import EncoderLoss
from trl_explore.recipes.common.networks import layers_setting
from trl_explore.recipes.common.settings import (
    as_setting_error,
    dimension,
    setting,
)
from trl_explore.recipes.common.units import normalized, observed_spec
from trl_explore.runs import SettingError

_LOSSES: dict[str, Any] = {
    "wmse": objectives.WMSELoss,
    "cpc": objectives.CPCLoss,
    "idf": objectives.InverseDynamicsLoss,
    "stdim": objectives.STDIMLoss,
    "iic": objectives.IICLoss,
    "curl": objectives.CURLLoss,
}
ENCODERS = (*_LOSSES, "random")
# The methods that have an augmentation in their papers.
_OWN_AUGMENTATION: dict[str, dict[str, Any]] = {
    "wmse": {"max_shift": 4},
    "curl": {"max_shift": 4, "intensity": 0.05},
}


@dataclass
class EncoderConfig:
    """Every choice has the same keys, so one sweep can hold several methods and their control."""

    name: str = MISSING
    size: int = setting(32, "width of the embedding; for iic, of its trunk", low=1)
    layers: list[list[int]] | None = layers_setting("for images")
    standardize: bool = setting(False, "for images: subtract the mean frame of random play")
    lr: float = setting(5e-4, "the encoder's learning rate", low=0, main=True)
    batch_size: int = dimension(256, "pairs in a batch; for cpc, steps", low=2, main=True)
    max_gap: int = setting(
        2,
        "wmse, stdim, iic: largest gap between the frames of a pair",
        low=1,
        only="encoder=auto,wmse,stdim,iic,curl",
    )
    colour_jitter: float = setting(
        0.0, "size of random changes to each channel of an image", low=0, high=0.99
    )
    max_shift: int | None = setting(
        None, "largest random shift of an image; null: 4 for wmse and curl, else 0", low=0
    )
    intensity: float | None = setting(
        None, "size of random changes in brightness; null: 0.05 for curl, else 0", low=0, high=0.5
    )
    ridge: float = setting(
        0.1, "wmse: a larger ridge evens out the variances", above=0, only="encoder=auto,wmse"
    )
    may_collapse: bool = setting(
        False, "wmse: let the ridge hide the least steady directions", only="encoder=auto,wmse"
    )
    temperature: float | None = setting(
        None,
        "cpc, curl: temperature of cosine scores; null: dot product or bilinear",
        above=0,
        only="encoder=cpc,curl",
    )
    key_update_rate: float = setting(
        0.05, "curl: the key encoder's Polyak rate", above=0, high=1, only="encoder=curl"
    )
    length: int = dimension(16, "cpc: steps in a sequence", only="encoder=cpc")
    context_size: int = dimension(256, "cpc: width of the GRU", only="encoder=cpc")
    clusters: int = setting(
        16, "iic: number of clusters, which is the embedding's width", low=2, only="encoder=iic"
    )
    heads: int = setting(
        5, "iic: number of heads to choose the best from", low=1, only="encoder=iic"
    )
    overclustering: int = setting(
        5, "iic: an extra head has this many times the clusters", low=0, only="encoder=iic"
    )

    def check_together(self) -> None:
        if self.name == "cpc" and self.batch_size % self.length:
            raise SettingError(
                f"encoder.length={self.length} must divide encoder.batch_size={self.batch_size}."
            )

    def build(self, env: EnvBase, own: CustomEncoder | None = None) -> nn.Module:
        """Return what ``encoder=`` trains: the user's ``own`` network, or else ours."""
        spec, encoder = observed_spec(env), cast(Any, own)
        if own is None:
            with as_setting_error("encoder.layers"):
                encoder = learned_encoder(spec, self.size, layers=self.layers)
            init_orthogonal(encoder)
        encoder = normalized(encoder, env)
        if self.name == "iic":
            sizes = {key: getattr(self, key) for key in ("clusters", "heads", "overclustering")}
            encoder = ClusterEncoder(encoder, cast(int, encoder.out_features), **sizes)
        return encoder.to(env.device)

    def build_loss(
        self, env: EnvBase, encoder: nn.Module, *, select_after: int = 1
    ) -> EncoderLoss | None:
        """``encoder=random`` has none. IIC chooses its head after ``select_after`` updates."""
        options: dict[str, dict[str, Any]] = {
            "cpc": {"hidden_size": self.context_size, "temperature": self.temperature},
            "wmse": {"ridge": self.ridge, "may_collapse": self.may_collapse},
            "iic": {"select_after": max(1, select_after)},
            "curl": {"temperature": self.temperature, "key_update_rate": self.key_update_rate},
        }
        name = "wmse" if self.name == "auto" else self.name
        if name not in _LOSSES:
            return None
        with as_setting_error(f"encoder={self.name}"):
            loss = _LOSSES[name].from_env(env, encoder, **options.get(name, {}))
        sizes = {key: getattr(self, key) for key in ("max_shift", "intensity", "colour_jitter")}
        given = {key: size for key, size in sizes.items() if size is not None}
        boards = [x.shape for x in entries_of(observed_spec(env)).values() if not is_image_spec(x)]
        own = _OWN_AUGMENTATION.get(name, {})
        loss.augment = functools.partial(augmented, boards=boards, **own | given)
        return loss

    def heads_by_name(self, loss: EncoderLoss | None) -> dict[str, nn.Module]:
        """The loss's networks, named for the method so that only the same one starts from them."""
        return {self.name: loss.heads} if loss is not None and loss.heads.state_dict() else {}

    def sample(self, buffer: SequenceReplayBuffer) -> TensorDictBase:
        if self.name == "cpc":
            return buffer.sample_sequences(self.batch_size // self.length, self.length)
        return buffer.sample_pairs(self.batch_size, 1 if self.name == "idf" else self.max_gap)
