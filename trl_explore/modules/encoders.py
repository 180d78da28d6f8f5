"""Networks that turn observations and actions into float vectors.

Each accepts any leading dimensions, and gives its width as ``out_features``.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    OneHot,
    TensorSpec,
)

from trl_explore.functional.nested import Observation, map_entries
from trl_explore.modules.joined import JoinedEncoder
from trl_explore.modules.specs import ImageSpec, entries_of, is_image, is_image_spec

# Each convolution's channels, kernel size and stride.
Layers = Sequence[Sequence[int]]
NATURE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_LARGEST_GRID, _MOST_CODES = 15, 64
_NO_BOUND = 2e9


class FlatEncoder(nn.Module):
    """Flatten an observation to floats, times ``scale``. It has no weights.

    With ``classes``, each integer becomes a one-hot vector first. A sequence gives the classes of
    each entry along the last dimension.

    Example:
        >>> FlatEncoder((), classes=3)(torch.tensor([2]))
        tensor([[0., 0., 1.]])
    """

    dtype = torch.float32

    def __init__(
        self,
        shape: Sequence[int],
        *,
        classes: int | Sequence[int] | None = None,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.shape, self.classes, self.scale = tuple(shape), classes, scale
        if isinstance(classes, Sequence):
            self.out_features = math.prod(shape[:-1]) * sum(classes)
        else:
            self.out_features = math.prod(shape) * (classes or 1)

    def forward(self, value: Tensor) -> Tensor:
        leading = value.shape[: value.ndim - len(self.shape)]
        if isinstance(self.classes, Sequence):
            value = one_hot_columns(value, self.classes)
        elif self.classes is not None:
            value = value.unsqueeze(-1) == torch.arange(self.classes, device=value.device)
        flat = value.reshape(*leading, self.out_features).to(self.dtype)
        return flat if self.scale == 1.0 else flat * self.scale

    def _apply(self, function: Any, recurse: bool = True) -> Self:
        # It has no weights to follow `double()`.
        self.dtype = function(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        return super()._apply(function, recurse)


def one_hot_columns(codes: Tensor, classes: Sequence[int]) -> Tensor:
    """Return ``[..., C]`` integers as ``[..., sum(classes)]`` floats, each column one-hot."""
    # Floats throughout: on a CPU they are faster than bytes and booleans, compiled or not.
    codes = codes.float()
    columns = [
        (codes[..., column : column + 1] - torch.arange(count, device=codes.device)).abs()
        for column, count in enumerate(classes)
    ]
    return (1 - torch.cat(columns, dim=-1)).clamp(min=0)


class ActionEncoder(FlatEncoder):
    """Give index actions as one-hot vectors, and one-hot ones as they are.

    Continuous ones are clipped to their bounds, as the env clips them. Otherwise a bonus would
    reward a size that has no effect.

    Args:
        spec: the action spec of one env, without batch dimensions.
        rescale: whether continuous actions with finite bounds are mapped to [-1, 1].
    """

    rescale = False

    def __init__(self, spec: TensorSpec, *, rescale: bool = False) -> None:
        classes = index_classes(spec)
        super().__init__(spec.shape, classes=classes)
        # The widths of the one-hot groups in the output. Empty for continuous actions.
        self.sizes: list[int] = []
        if isinstance(spec, OneHot):
            self.sizes = one_hot_sizes(spec)
        elif classes is not None:
            self.sizes = [classes] if isinstance(classes, int) else list(classes)
        self.sizes *= self.out_features // max(1, sum(self.sizes))
        self.bounds: Tensor | None
        bounds = None
        if isinstance(spec, Bounded) and spec.dtype.is_floating_point:
            bounds = torch.stack([spec.space.low, spec.space.high]).reshape(2, -1).float()
        self.register_buffer("bounds", bounds, persistent=False)
        self.rescale = rescale

    def forward(self, value: Tensor) -> Tensor:
        flat = super().forward(value)
        if self.bounds is None:
            return flat
        low, high = self.bounds[0], self.bounds[1]
        flat = flat.clamp(low, high)
        if self.rescale:
            middle, reach = middle_and_reach(low, high)
            flat = (flat - middle) / reach
        return flat

    def error(self, prediction: Tensor, encoded: Tensor) -> Tensor:
        """Return the cross-entropy of logits, summed over heads, or else the mean squared error."""
        if not self.sizes:
            return (prediction - encoded).square().mean(-1)
        logs = [head.log_softmax(-1) for head in prediction.split(self.sizes, -1)]
        return -(torch.cat(logs, dim=-1) * encoded).sum(-1)


class CompositeActionEncoder(ActionEncoder):
    """Encode each entry of a TensorDict of actions, and concatenate them. Their errors add up."""

    def __init__(self, spec: Composite) -> None:
        nn.Module.__init__(self)
        entries = entries_of(spec)
        self.paths, self.parts = list(entries), nn.ModuleList(map(ActionEncoder, entries.values()))
        self.widths = [cast(int, part.out_features) for part in self.parts]
        self.shape, self.classes, self.sizes, self.bounds = (), None, [], None
        self.out_features = sum(self.widths)

    def forward(self, value: Any) -> Tensor:
        return torch.cat(
            [x(value[path]) for path, x in zip(self.paths, self.parts, strict=True)], -1
        )

    def error(self, prediction: Tensor, encoded: Tensor) -> Tensor:
        pieces = (x.split(self.widths, -1) for x in (prediction, encoded))
        parts: Any = self.parts
        return torch.stack([x.error(*own) for x, *own in zip(parts, *pieces, strict=True)]).sum(0)


def action_encoder(spec: TensorSpec) -> ActionEncoder:
    """Return the encoder for one env's action, which may be composite."""
    return CompositeActionEncoder(spec) if isinstance(spec, Composite) else ActionEncoder(spec)


def one_hot_sizes(spec: OneHot) -> list[int]:
    """Return the number of values of each choice along a one-hot spec's last dimension."""
    sizes = getattr(spec, "nvec", None)
    return [int(spec.n)] if sizes is None else [int(size) for size in sizes]


def middle_and_reach(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Return the middle of each range and half its width, or 0 and 1 where it is unbounded."""
    is_bounded = has_bounds(low, high)
    return (high / 2 + low / 2).where(is_bounded, 0.0), (high / 2 - low / 2).where(is_bounded, 1.0)


def has_bounds(low: Tensor, high: Tensor) -> Tensor:
    return (low < high) & is_a_bound(low) & is_a_bound(high)


def is_a_bound(limit: Tensor) -> Tensor:
    """Envs write "no bound" as infinity, or as the largest number of their dtype."""
    return limit.abs() < _NO_BOUND


class ConvEncoder(nn.Module):
    """Convolutions with ReLU, then a linear layer. The default is DQN's Nature CNN.

    uint8 images are divided by 255; other dtypes are taken as they are.

    Args:
        shape: ``[C, H, W]``, ``[H, W, C]`` or ``[H, W]``. The shorter end is the channels.
        out_features: the width of the embedding. With None, there is no linear layer.
        layers: the channels, kernel size and stride of each convolution.
        is_planar: whether ``shape`` is ``[C, H, W]`` even if ``C`` is not the shorter end.

    Example:
        >>> ConvEncoder((1, 84, 84), 32)(torch.zeros(2, 5, 1, 84, 84, dtype=torch.uint8)).shape
        torch.Size([2, 5, 32])
    """

    pixel_mean: Tensor
    pixel_gain: Tensor
    is_planar = False

    def __init__(
        self,
        shape: Sequence[int],
        out_features: int | None,
        layers: Sequence[Sequence[int]] = NATURE_LAYERS,
        *,
        is_planar: bool = False,
    ) -> None:
        super().__init__()
        if any(len(layer) != 3 or min(layer) < 1 for layer in layers):
            raise ValueError(f"Each layer needs a positive channels, kernel and stride: {layers}.")
        self.shape, self.is_planar = tuple(shape), is_planar
        channels, height, width = self._planes(torch.empty(shape, device="meta")).shape[1:]
        self.register_buffer("pixel_mean", torch.zeros(channels, height, width))
        self.register_buffer("pixel_gain", torch.ones(()))
        self.convolutions = nn.Sequential()
        for out_channels, kernel, stride in layers:
            if min(height, width) < kernel:
                raise ValueError(f"Images of shape {list(shape)} are too small for {layers=}.")
            self.convolutions.extend([nn.Conv2d(channels, out_channels, kernel, stride), nn.ReLU()])
            channels = out_channels
            height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
        # On a CPU the backward pass is two to three times as fast in this layout.
        self.convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.channels, features = channels, channels * height * width
        self.linear = nn.Linear(features, out_features) if out_features else nn.Identity()
        self.out_features = out_features or features

    def _planes(self, images: Tensor) -> Tensor:
        images = images.reshape(-1, *self.shape)
        return images if self.is_planar else channels_first(images)

    def end_in_max_pool(self) -> None:
        """Keep only the maximum of each channel of the last convolution. Do it before training."""
        self.convolutions.append(nn.AdaptiveMaxPool2d(1))
        if isinstance(self.linear, nn.Linear):
            self.linear = nn.Linear(self.channels, self.out_features)
        else:
            self.out_features = self.channels

    def use_signed_pixels(self) -> None:
        """From now on, read a byte as ``byte / 128 - 1``."""
        self.pixel_mean.fill_(128 / 255)
        self.pixel_gain.fill_(255 / 128)

    @torch.no_grad()
    def standardize_on(self, images: Tensor) -> None:
        """From now on, subtract the mean of ``images`` and divide by the spread that remains.

        In a game with a still background this leaves only what moves, so learning starts sooner.
        """
        pixels = self._planes(images).float()
        pixels = pixels / 255 if images.dtype == torch.uint8 else pixels
        self.pixel_mean.copy_(pixels.mean(0))
        self.pixel_gain.copy_(1 / (pixels - self.pixel_mean).std().clamp(min=0.02))

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype == torch.uint8:
            gain, offset = self.pixel_gain / 255, -self.pixel_gain * self.pixel_mean
            pixels = _scale_bytes(images, len(self.shape), gain, offset)
        else:
            pixels = self._planes(images).to(self.pixel_mean.dtype)
            pixels = (pixels - self.pixel_mean) * self.pixel_gain
        features = self.convolutions(pixels).permute(0, 2, 3, 1).flatten(1)
        return self.linear(features).view(*images.shape[: -len(self.shape)], self.out_features)


@torch.library.custom_op("trl_explore::scale_bytes", mutates_args=())
def _scale_bytes(images: Tensor, image_dims: int, gain: Tensor, offset: Tensor) -> Tensor:
    """Return ``gain * images + offset`` as ``[N, C, H, W]``, laid out with channels last.

    It is an operator to keep it from Inductor, whose CPU code for bytes is several times slower.
    """
    pixels = _empty_pixels(images, image_dims, gain, offset)
    images = images.reshape(-1, *images.shape[-image_dims:])
    pixels.copy_(images if images.shape == pixels.shape else channels_first(images))
    return torch.addcmul(offset, pixels, gain, out=pixels)


def scaled_bytes(images: Tensor, image_dims: int, gain: Tensor, offset: Tensor) -> Tensor:
    """The same in torch's own operators, for an exported agent."""
    images = images.reshape(-1, *images.shape[-image_dims:])
    planes = images if images.shape[1:] == offset.shape else channels_first(images)
    return (planes.to(offset.dtype) * gain + offset).contiguous(memory_format=torch.channels_last)


@_scale_bytes.register_fake
def _empty_pixels(images: Tensor, image_dims: int, gain: Tensor, offset: Tensor) -> Tensor:
    channels, height, width = offset.shape
    count = math.prod(images.shape[:-image_dims])
    return offset.new_empty(count, height, width, channels).permute(0, 3, 1, 2)


def has_channels_last(images: Tensor, batch_dims: int = 1) -> bool:
    """Whether each image of a batch is ``[H, W, C]``."""
    return images.ndim == batch_dims + 3 and images.shape[-1] < images.shape[-3]


def channels_first(images: Tensor) -> Tensor:
    """View a batch of images in any layout as ``[N, C, H, W]``."""
    if images.ndim == 3:
        return images.unsqueeze(1)
    return images.permute(0, 3, 1, 2) if has_channels_last(images) else images


def map_images(function: Callable[[Tensor], Tensor], images: Tensor, batch_dims: int = 1) -> Tensor:
    """Apply a function of ``[N, C, H, W]`` to images in any layout, and keep that layout.

    Batch dimensions after the first join the channels.
    """
    is_last = has_channels_last(images, batch_dims)
    planes = images.movedim(-1, -3) if is_last else images
    mapped = function(planes.reshape(len(planes), -1, *planes.shape[-2:]))
    mapped = mapped.reshape(*planes.shape[:-2], *mapped.shape[-2:])
    return mapped.movedim(-3, -1) if is_last else mapped


def map_large_images(function: Callable[[Tensor], Tensor], rows: Observation) -> Observation:
    """As :func:`map_images`, on each entry of ``[N]`` observations that is 36 pixels a side."""
    return map_entries(lambda x: map_images(function, x) if is_image(x.shape[1:]) else x, rows)


def default_encoder(
    spec: TensorSpec, image_features: int | None, layers: Sequence[Sequence[int]] = NATURE_LAYERS
) -> ConvEncoder | FlatEncoder | JoinedEncoder:
    """Return a :class:`ConvEncoder` for images, and a :class:`FlatEncoder` for anything else.

    A composite observation gets one for each entry, in a :class:`JoinedEncoder`.

    Args:
        spec: the observation spec of one env, without batch dimensions.
        image_features: the width of an image's embedding. None ends it at the convolutions.
        layers: the convolutions for an image. One under 36 pixels a side that they do not fit
            gets their channels, with kernels of 3.

    Example:
        >>> default_encoder(Categorical(5), 32).out_features
        5
    """
    if isinstance(spec, Composite):
        entries = entries_of(spec).items()
        return JoinedEncoder(
            {x: default_encoder(own, image_features, layers) for x, own in entries}
        )
    if is_image_spec(spec):
        layers = layers if is_image(spec.shape) else _fitted(layers, min(spec.shape[-2:]))
        return ConvEncoder(
            spec.shape, image_features, layers, is_planar=isinstance(spec, ImageSpec)
        )
    if classes := index_classes(spec) or grid_classes(spec):
        return FlatEncoder(spec.shape, classes=classes)
    # Bytes that use their whole range, as a console's RAM does, are scaled. Small codes are not.
    high = getattr(spec.space, "high", None)
    is_bytes = spec.dtype == torch.uint8 and (high is None or bool(high.max() == 255))
    # MiniGrid's own space claims that range for its 7x7 grid of codes.
    is_bytes &= not (len(spec.shape) == 3 and max(spec.shape) <= _LARGEST_GRID)
    return FlatEncoder(spec.shape, scale=1 / 255 if is_bytes else 1.0)


def _fitted(layers: Layers, side: int) -> Layers:
    left = side
    for _, kernel, stride in (x for x in layers if len(x) == 3 and min(x) > 0):
        left = (left - kernel) // stride + 1
    if left >= 1:
        return layers
    small = []
    for channels, *_ in layers:
        small.append((channels, min(3, side), 2 if side > 12 else 1))
        side = (side - small[-1][1]) // small[-1][2] + 1
    return small


def grid_classes(spec: TensorSpec) -> list[int] | None:
    """The number of codes in each channel of a symbolic ``[H, W, C]`` grid, or else None."""
    if len(spec.shape) != 3 or not isinstance(spec, Bounded):
        return None
    if spec.dtype == torch.bool or spec.dtype.is_floating_point:
        return None
    high = spec.space.high.flatten(0, 1).amax(0)
    is_codes = spec.space.low.min() >= 0 and 1 < high.max() < _MOST_CODES
    return [int(code) + 1 for code in high] if is_codes and not is_image_spec(spec) else None


def index_classes(spec: TensorSpec) -> int | list[int] | None:
    """The number of values that an index spec's entries take, or None for any other spec."""
    if isinstance(spec, OneHot | Binary) or not isinstance(spec, Categorical):
        return None
    if isinstance(spec, MultiCategorical) and spec.shape:
        return spec.nvec.expand(spec.shape).reshape(-1, spec.shape[-1]).amax(0).tolist()
    return int(spec.nvec.max() if isinstance(spec, MultiCategorical) else spec.n)
