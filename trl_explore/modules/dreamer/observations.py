"""How DreamerV3's world model reads and reconstructs one observation: an image, or a vector."""

from typing import Any

import torch
from torch import Tensor, nn
from torchrl.data import TensorSpec
from torchrl.modules import DreamerV3ImageDecoder, DreamerV3ImageEncoder, DreamerV3MLP, symlog

from trl_explore.modules.encoders import channels_first, default_encoder
from trl_explore.modules.specs import ImageSpec, is_image
from trl_explore.modules.standardizer import Standardizer

_STAGES = (1, 2, 4, 8)  # Each halves the image, and has this many times `depth` channels.
_SIDE = 64


class ObservationModel(nn.Module):
    """One observation's encoder and decoder. ``target`` is what both work on.

    Attributes:
        out_features: the width of the embedding.
    """

    encoder: Any
    decoder: Any
    out_features: int

    def target(self, observation: Tensor) -> Tensor:
        """Take ``[N, ...]`` raw observations."""
        raise NotImplementedError


class ImageModel(ObservationModel):
    """Convolutions on ``[C, H, W]`` values in [0, 1].

    Sides that 16 does not divide become 64, or in a small image the next multiple of 16.
    """

    def __init__(self, spec: TensorSpec, features: int, depth: int) -> None:
        super().__init__()
        self.is_planar = isinstance(spec, ImageSpec)
        self.is_unbounded = self.is_planar and bool(spec.space.high.isinf().any())
        channels, *sides = self._planes(torch.empty(1, *spec.shape, device="meta")).shape[1:]
        if is_image(spec.shape):
            self.shape = (channels, *(_SIDE if side % 16 else side for side in sides))
        else:
            self.shape = (channels, *(side + -side % 16 for side in sides))
        self.encoder = DreamerV3ImageEncoder(channels, depth, _STAGES)
        self.decoder = DreamerV3ImageDecoder(features, self.shape, depth, _STAGES, num_blocks=1)
        self.out_features = self.encoder.output_features(self.shape)
        # On a CPU the backward pass is far faster in this layout, which the norms want too.
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _planes(self, images: Tensor) -> Tensor:
        return images if self.is_planar else channels_first(images)

    def target(self, observation: Tensor) -> Tensor:
        pixels = self._planes(observation).float()
        pixels = symlog(pixels) if self.is_unbounded else pixels
        pixels = pixels / 255 if observation.dtype == torch.uint8 else pixels
        if pixels.shape[1:] != self.shape:
            pixels = nn.functional.interpolate(pixels, self.shape[1:], mode="bilinear")
        return pixels


class VectorModel(ObservationModel):
    """MLPs on the symlog of the flattened observation. Indices become one-hot first."""

    def __init__(self, spec: TensorSpec, features: int, units: int, layers: int) -> None:
        super().__init__()
        self.flatten, self.out_features = default_encoder(spec, None), units
        self.scale = Standardizer(self.flatten.out_features)
        self.encoder = DreamerV3MLP(self.flatten.out_features, None, layers, units)
        self.decoder = DreamerV3MLP(features, self.flatten.out_features, layers, units)

    def target(self, observation: Tensor) -> Tensor:
        return symlog(self.scale(self.flatten(observation)))

    def standardize_on(self, observation: Tensor) -> None:
        """From now on, give each entry zero mean and unit spread on these, before the symlog."""
        self.scale.standardize_on(self.flatten(observation).flatten(0, -2))
