"""The keys that choose a network's encoder and its optimiser."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn
from torchrl.envs import EnvBase

from trl_explore.functional.images import is_image
from trl_explore.modules import CustomEncoder, learned_encoder
from trl_explore.modules.encoders import ConvEncoder
from trl_explore.modules.specs import entries_of, is_image_spec
from trl_explore.recipes.common.classes import find_class, in_one_line
from trl_explore.recipes.common.settings import (
    as_setting_error,
    check_are_arguments,
    setting,
)
from trl_explore.recipes.common.units import observed_spec


def layers_setting(subject: str, only: str | None = None) -> Any:
    meaning = f"{subject}: each convolution's channels, kernel and stride; null: by their size"
    return setting(None, meaning, only=only)


@dataclass
class EncoderChoice:
    encoder: str | None = setting(
        None, "your own encoder, as module:Class; null: the default", main=True
    )
    encoder_kwargs: Any = setting(
        None, "that encoder's arguments after the shape, such as {width:64}"
    )

    def encoder_class(self, section: str) -> type[nn.Module] | None:
        """``section`` is where these keys are, for messages."""
        check_are_arguments(f"{section}.encoder_kwargs", self.encoder_kwargs)
        if self.encoder is not None:
            return find_class(f"{section}.encoder", self.encoder, nn.Module)
        return None

    def own_encoder(
        self, env: EnvBase, section: str = "network", keys: Any = None
    ) -> CustomEncoder | None:
        """Return what ``encoder`` names, if anything, for the entries that ``keys`` pick."""
        if (kind := self.encoder_class(section)) is None:
            return None
        spec, kwargs = observed_spec(env, keys), self.encoder_kwargs or {}
        takes = list(inspect.signature(kind.__init__).parameters)[2:]
        with in_one_line(f"{section}.encoder={self.encoder}", takes):
            return CustomEncoder(kind, spec, **kwargs).to(env.device)


@dataclass
class ConvNetworkConfig(EncoderChoice):
    layers: list[list[int]] | None = layers_setting("for images", only="network.encoder=null")
    observation_keys: Any = setting(None, "observation entries that the policy sees; null: all")

    def build_encoder(self, env: EnvBase, size: int | None, **options: Any) -> nn.Module:
        """Return the user's own encoder, or else a ``learned_encoder`` with these arguments."""
        if (own := self.own_encoder(env, keys=self.observation_keys)) is not None:
            return own
        spec = observed_spec(env, self.observation_keys)
        with as_setting_error("network.layers"):
            return learned_encoder(spec, size, layers=self.layers, lookup=True, **options)


def standardize_setting(default: bool) -> Any:
    meaning = "for images: subtract the background of random play"
    return setting(default, meaning, only="network.encoder=null")


def eps_setting(default: float, only: str | None = None) -> Any:
    return setting(default, "the optimiser's epsilon for this network", above=0, only=only)


def clipping_setting(default: float | None, only: str | None = None) -> Any:
    return setting(default, "clip this network's gradient norm to this", above=0, only=only)


def optimizer_keys(section: Any) -> dict[str, Any]:
    """Return those two keys of a section such as ``bonus``, as an ``Optimizer`` takes them."""
    return {"eps": section.optimizer_eps, "max_grad_norm": section.max_grad_norm}


def convolutions_in(network: nn.Module | None) -> list[ConvEncoder]:
    """Return our own image encoders in a network. A user's encoder is left as it is."""
    if network is None or any(isinstance(x, CustomEncoder) for x in network.modules()):
        return []
    return [x for x in network.modules() if isinstance(x, ConvEncoder)]


def has_large_image(env: EnvBase) -> bool:
    """Whether the observation has an image that is large enough to augment."""
    entries = entries_of(env.full_observation_spec_unbatched["observation"])
    return any(is_image_spec(spec) and is_image(spec.shape) for spec in entries.values())
