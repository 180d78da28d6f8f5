"""The keys that choose a network's encoder."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from trl_explore.modules.encoders import NATURE_LAYERS
from trl_explore.recipes.configs.shared.classes import find_class
from trl_explore.recipes.configs.shared.settings import setting
from trl_explore.runs import SettingError

NATURE_CNN = [list(layer) for layer in NATURE_LAYERS]


@dataclass
class EncoderChoice:
    encoder: str | None = setting(None, "your own encoder, as module:Class; null: the default")
    encoder_kwargs: Any = setting(
        None, "that encoder's arguments after the shape, such as {width:64}"
    )

    def encoder_class(self, section: str) -> type[nn.Module] | None:
        """``section`` is where these keys are, for messages."""
        check_are_arguments(f"{section}.encoder_kwargs", self.encoder_kwargs)
        if self.encoder is not None:
            return find_class(f"{section}.encoder", self.encoder, nn.Module)
        return None


@dataclass
class ConvNetworkConfig(EncoderChoice):
    layers: list[list[int]] = setting(
        NATURE_CNN,
        "for images: each convolution's channels, kernel and stride",
        only="network.encoder=null",
    )


def standardize_setting(default: bool) -> Any:
    meaning = "for images: subtract the mean frame of random play"
    return setting(default, meaning, only="network.encoder=null")


def eps_setting(default: float, only: str | None = None) -> Any:
    return setting(default, "the optimiser's epsilon for this network", above=0, only=only)


def clipping_setting(default: float | None, only: str | None = None) -> Any:
    return setting(default, "clip this network's gradient norm to this", above=0, only=only)


def optimizer_keys(section: Any) -> dict[str, Any]:
    """Return those two keys of a section such as ``bonus``, as an ``Optimizer`` takes them."""
    return {"eps": section.optimizer_eps, "max_grad_norm": section.max_grad_norm}


def check_are_arguments(key: str, value: Any) -> None:
    if value is not None and not (
        isinstance(value, dict) and all(isinstance(x, str) for x in value)
    ):
        raise SettingError(
            f"{key}={value} is not allowed: give names and values, as in {{width:3}}."
        )
