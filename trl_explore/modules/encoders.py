"""Networks that turn observations into float vectors, and the factory that chooses one for a spec.

Each accepts any leading dimensions, and gives its width as ``out_features``.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec

from trl_explore.functional.images import channels_first, is_image, local_contrast, scale_bytes
from trl_explore.functional.nested import entry_at
from trl_explore.functional.ops import at_least_float32, look_up
from trl_explore.modules.flat import FlatEncoder, IdBits, TextBag
from trl_explore.modules.head import Head
from trl_explore.modules.specs import (
    ImageSpec,
    Path,
    TextSpec,
    entries_of,
    grid_classes,
    index_classes,
    is_image_spec,
    is_vector,
)

# Each convolution's channels, kernel size and stride.
Layers = Sequence[Sequence[int]]
NATURE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_LARGEST_GRID = 15
_LARGEST_TABLE = 1024
_MOST_ONE_HOT = 64  # A grid with more ids in a channel is never one-hot.
_LARGEST_BOARD = 1024  # An image with no more values than this needs no convolution.
_MOST_CELLS = 128  # Convolutions go on until their feature map has no more cells than this.


class ConvEncoder(nn.Module):
    """Convolutions with ReLU, then a linear layer. The default is DQN's Nature CNN.

    uint8 images are divided by 255; other dtypes are taken as they are.

    Args:
        shape: ``[C, H, W]``, ``[H, W, C]`` or ``[H, W]``. The shorter end is the channels.
        out_features: the width of the embedding. With None, there is no linear layer.
        layers: the channels, kernel size and stride of each convolution. None suits the size.
        is_planar: whether ``shape`` is ``[C, H, W]`` even if ``C`` is not the shorter end.

    Attributes:
        layer_norm: set it to normalise the embedding. A scene that is far from the mean image of
            :meth:`standardize_on` then gives values of the usual size.
        local_contrast: set it before :meth:`standardize_on`, to pass the standardised pixels
            through :func:`~trl_explore.functional.images.local_contrast`. The background is then
            the median image, since the faint ghosts in a mean would be amplified too.

    Example:
        >>> ConvEncoder((1, 84, 84), 32)(torch.zeros(2, 5, 1, 84, 84, dtype=torch.uint8)).shape
        torch.Size([2, 5, 32])
    """

    pixel_mean: Tensor
    pixel_gain: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        out_features: int | None,
        layers: Layers | None = NATURE_LAYERS,
        *,
        is_planar: bool = False,
    ) -> None:
        super().__init__()
        self.shape, self.is_planar, self.layer_norm = tuple(shape), is_planar, False
        self.local_contrast = False
        channels, height, width = self._planes(torch.empty(shape, device="meta")).shape[1:]
        layers = _layers_for(height, width) if layers is None else layers
        if any(len(layer) != 3 or min(layer) < 1 for layer in layers):
            raise ValueError(f"Each layer needs a positive channels, kernel and stride: {layers}.")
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
        With ``local_contrast``, the median takes the place of the mean.
        """
        pixels = self._planes(images).float()
        pixels = pixels / 255 if images.dtype == torch.uint8 else pixels
        self.pixel_mean.copy_(pixels.median(0).values if self.local_contrast else pixels.mean(0))
        self.pixel_gain.copy_(1 / (pixels - self.pixel_mean).std().clamp(min=0.02))

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype == torch.uint8:
            gain, offset = self.pixel_gain / 255, -self.pixel_gain * self.pixel_mean
            pixels = scale_bytes(images, len(self.shape), gain, offset)
        else:
            pixels = self._planes(images).to(self.pixel_mean.dtype)
            pixels = (pixels - self.pixel_mean) * self.pixel_gain
        if self.local_contrast:
            pixels = local_contrast(pixels)
        features = self.convolutions(pixels).permute(0, 2, 3, 1).flatten(1)
        embedding = self.linear(features)
        if self.layer_norm:
            embedding = nn.functional.layer_norm(embedding, embedding.shape[1:])
        return embedding.view(*images.shape[: -len(self.shape)], self.out_features)


def _layers_for(height: int, width: int) -> Layers:
    """The Nature CNN, with more layers for a large image, and fewer for a small one."""
    if not is_image((height, width)):
        side = min(height, width)
        return [(16, min(3, side), 1)] if side <= 16 else [(16, 4, 2), (32, 3, 2)]
    layers = list(NATURE_LAYERS)
    while _side_after(layers, min(height, width)) >= 3 and (
        _side_after(layers, height) * _side_after(layers, width) > _MOST_CELLS
    ):
        layers.append((64, 3, 2))
    return layers


def _side_after(layers: Layers, side: int) -> int:
    for _, kernel, stride in (x for x in layers if len(x) == 3 and min(x) > 0):
        side = (side - kernel) // stride + 1
    return side


def cell_size(classes: Sequence[int]) -> int:
    """Return the width of one grid cell's embedding."""
    return 16 if max(classes) > _MOST_ONE_HOT else 8


class GridEncoder(nn.Module):
    """Embed each cell of a symbolic grid with shared weights, and then the whole grid with an MLP.

    Args:
        shape: ``[H, W, C]``.
        classes: the number of codes in each channel.
        out_features: the width of the embedding.
        hidden_size: the width of the MLP.
        presence: whether the MLP is also told which kinds of cell are in view, wherever they are.
            What it learns about a rare kind in one place then holds in the others.
        layer_norm: whether both of the MLP's layers are normalised.

    Example:
        >>> GridEncoder((7, 7, 3), (11, 6, 3), 32)(torch.zeros(5, 7, 7, 3).byte()).shape
        torch.Size([5, 32])
    """

    def __init__(
        self,
        shape: Sequence[int],
        classes: Sequence[int],
        out_features: int,
        *,
        hidden_size: int = 128,
        presence: bool = False,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.classes, self.out_features = list(classes), out_features
        cell = cell_size(classes)
        self.codes = nn.Parameter(torch.empty(sum(classes), cell))
        self.mlp = Head(
            math.prod(shape[:2]) * cell, hidden_size, out_features, layer_norm=layer_norm
        )
        kinds = max(min(math.prod(classes), _LARGEST_TABLE), classes[-1])
        self.present = nn.Parameter(torch.empty(kinds, hidden_size)) if presence else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # A cell has one code a channel, so this gives its embedding unit variance.
        nn.init.normal_(self.codes, std=len(self.classes) ** -0.5)
        if self.present is not None:
            nn.init.normal_(self.present, std=0.5)

    def forward(self, grids: Tensor) -> Tensor:
        cells, tables = grids.reshape(-1, len(self.classes)).long(), self.codes.split(self.classes)
        # A cell's embedding is the sum of its codes'. One table of such sums takes one lookup.
        table, rows, parts = tables[0], cells[:, 0], []
        for channel, other in enumerate(tables[1:], 1):
            if len(table) * len(other) > _LARGEST_TABLE:
                parts.append(look_up(table, rows))
                table, rows = other, cells[:, channel]
            else:
                table = (table.unsqueeze(1) + other).flatten(0, 1)
                rows = rows * len(other) + cells[:, channel]
        embedded = sum(parts, look_up(table, rows)).view(*grids.shape[:-3], -1)
        if self.present is None:
            return self.mlp(embedded)
        # With more kinds than fit one table, those of the last channels stand for them.
        kinds = rows.view(math.prod(grids.shape[:-3]), -1)
        in_view = embedded.new_zeros(len(kinds), len(self.present)).scatter(1, kinds, 1.0)
        return self.mlp(embedded, in_view @ self.present)


class VectorEncoder(nn.Sequential):
    """An MLP with one hidden layer, on a :class:`FlatEncoder`."""

    def __init__(
        self,
        flat: nn.Module,
        features: int,
        hidden_size: int,
        out_features: int,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(flat, Head(features, hidden_size, out_features, layer_norm=layer_norm))
        self.out_features = out_features


class DiscreteEncoder(nn.Module):
    """Embed each integer of an observation with a table of its own, and sum the embeddings.

    Args:
        shape: the observation's.
        classes: the number of values of each integer, or of each along the last dimension.
        out_features: the width of the embedding.

    Example:
        >>> DiscreteEncoder((2,), [500, 3], 16)(torch.tensor([[499, 0]])).shape
        torch.Size([1, 16])
    """

    offsets: Tensor

    def __init__(
        self, shape: Sequence[int], classes: int | Sequence[int], out_features: int
    ) -> None:
        super().__init__()
        self.shape, self.out_features = tuple(shape), out_features
        counts = torch.tensor(classes).expand(self.shape).flatten()
        self.register_buffer("offsets", counts.cumsum(0) - counts, persistent=False)
        self.table = nn.Parameter(torch.empty(int(counts.sum()), out_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.table, std=len(self.offsets) ** -0.5)

    def forward(self, codes: Tensor) -> Tensor:
        leading = codes.shape[: codes.ndim - len(self.shape)]
        rows = codes.reshape(-1, len(self.offsets)).long() + self.offsets
        embeddings = look_up(self.table, rows.flatten())
        return embeddings.view(*leading, len(self.offsets), self.out_features).sum(-2)


class JoinedEncoder(nn.Module):
    """Encode each entry of a TensorDict with its own network, and concatenate the results.

    Args:
        encoders: each entry's encoder, with ``out_features``, by the entry's nested key. One
            under ``()`` gets the whole observation.
        out_features: if given, a ReLU and a linear layer of this width follow.

    Example:
        >>> from tensordict import TensorDict
        >>> encoders = {("goal",): FlatEncoder((2,)), ("room",): FlatEncoder((), classes=3)}
        >>> JoinedEncoder(encoders)(TensorDict(goal=torch.zeros(2), room=torch.tensor(1)))
        tensor([0., 0., 0., 1., 0.])
    """

    def __init__(self, encoders: Mapping[Path, nn.Module], out_features: int | None = None) -> None:
        super().__init__()
        # A list, since an entry's name may be one that a module cannot have.
        self.paths, self.entries = list(encoders), nn.ModuleList(encoders.values())
        width = sum(cast(int, encoder.out_features) for encoder in self.entries)
        self.out_features = out_features or width
        self.mix = nn.Sequential(
            *([nn.ReLU(), nn.Linear(width, out_features)] if out_features else [])
        )

    def forward(self, observation: TensorDictBase) -> Tensor:
        pairs = zip(self.paths, self.entries, strict=True)
        return self.mix(
            torch.cat(
                [at_least_float32(encoder(entry_at(observation, x))) for x, encoder in pairs], -1
            )
        )


def learned_encoder(
    spec: TensorSpec,
    out_features: int | None,
    *,
    hidden_size: int = 128,
    layers: Layers | None = NATURE_LAYERS,
    lookup: bool = False,
    flatten: Literal["none", "lone", "all"] = "none",
    presence: bool = False,
    layer_norm: bool = False,
) -> nn.Module:
    """Return a network that suits an image, a symbolic grid, integers, text or a vector.

    In a composite observation each image and grid gets such a network, each discrete entry an
    embedding table, and all the vectors one MLP. One more layer mixes their outputs.

    Args:
        spec: the observation spec of one env, without batch dimensions.
        out_features: the width of the embedding. With None, a lone image's embedding ends at its
            convolutions, and any other has ``hidden_size``.
        hidden_size: the width of the MLP, for a grid or a vector.
        layers: the convolutions, for an image. With None they suit its size.
        lookup: whether a lone discrete observation gets a table too. Otherwise it is one-hot.
        flatten: what gets no MLP, since the caller's own first layer reads it. ``"lone"`` is an
            observation that is one vector or grid, and ``"all"`` is also a composite of vectors.
        presence: whether a grid's MLP is also told which kinds of cell are in view.
        layer_norm: whether an image's embedding, and the MLP of a grid or a vector, are normalised.

    Example:
        >>> from torchrl.data import Unbounded
        >>> [learned_encoder(Unbounded(4), 32, flatten=x).out_features for x in ("none", "lone")]
        [32, 4]
    """
    width = out_features or hidden_size

    def mlp_on(flat: FlatEncoder | JoinedEncoder) -> nn.Module:
        return VectorEncoder(flat, flat.out_features, hidden_size, width, layer_norm=layer_norm)

    def grid(entry: TensorSpec, classes: list[int]) -> nn.Module:
        options = {"presence": presence, "layer_norm": layer_norm}
        return GridEncoder(entry.shape, classes, width, hidden_size=hidden_size, **options)

    if not isinstance(spec, Composite):
        if lookup and (counts := index_classes(spec)):
            return DiscreteEncoder(spec.shape, counts, width)
        if (classes := grid_classes(spec)) and (flatten == "none" or max(classes) > _MOST_ONE_HOT):
            return grid(spec, classes)
        plain = default_encoder(spec, out_features, layers)
        if isinstance(plain, ConvEncoder):
            plain.layer_norm = layer_norm
            return plain
        return plain if flatten != "none" else mlp_on(plain)
    if flatten == "all" and all(map(is_vector, entries_of(spec).values())):
        return default_encoder(spec, None)
    encoders: dict[Path, nn.Module] = {}
    vectors: dict[Path, nn.Module] = {}
    for path, entry in entries_of(spec).items():
        if classes := grid_classes(entry):
            encoders[path] = grid(entry, classes)
        elif is_vector(entry):
            vectors[path] = default_encoder(entry, None)
        else:
            encoders[path] = learned_encoder(
                entry,
                width,
                layers=layers,
                lookup=True,
                layer_norm=layer_norm and is_image_spec(entry),
            )
    if vectors:
        encoders[()] = mlp_on(JoinedEncoder(vectors))
    return JoinedEncoder(encoders, width if len(encoders) > 1 else None)


def default_encoder(
    spec: TensorSpec, image_features: int | None, layers: Layers | None = NATURE_LAYERS
) -> ConvEncoder | FlatEncoder | JoinedEncoder:
    """Return a :class:`ConvEncoder` for images, and a :class:`FlatEncoder` for anything else.

    A composite observation gets one for each entry, in a :class:`JoinedEncoder`.

    Args:
        spec: the observation spec of one env, without batch dimensions.
        image_features: the width of an image's embedding. None ends it at the convolutions.
        layers: the convolutions for an image. One under 36 pixels a side that they do not fit
            gets their channels, with kernels of 3. With None they suit its size, and a board of up
            to 1,024 values is flattened.

    Example:
        >>> from torchrl.data import Categorical
        >>> default_encoder(Categorical(5), 32).out_features
        5
    """
    if isinstance(spec, Composite):
        entries = entries_of(spec).items()
        return JoinedEncoder(
            {x: default_encoder(own, image_features, layers) for x, own in entries}
        )
    if isinstance(spec, TextSpec):
        return TextBag(spec.shape)
    if is_image_spec(spec):
        if layers is None and spec.shape.numel() <= _LARGEST_BOARD:
            return FlatEncoder(spec.shape, scale=1 / 255 if spec.dtype == torch.uint8 else 1.0)
        if layers is not None and not is_image(spec.shape):
            layers = _fitted(layers, min(spec.shape[-2:]))
        return ConvEncoder(
            spec.shape, image_features, layers, is_planar=isinstance(spec, ImageSpec)
        )
    if (ids := grid_classes(spec)) and max(ids) > _MOST_ONE_HOT:
        return IdBits(spec.shape, ids)
    if classes := index_classes(spec) or ids:
        return FlatEncoder(spec.shape, classes=classes)
    # Bytes that use their whole range, as a console's RAM does, are scaled. Small codes are not.
    high = getattr(spec.space, "high", None)
    is_bytes = spec.dtype == torch.uint8 and (high is None or bool(high.max() == 255))
    # MiniGrid's own space claims that range for its 7x7 grid of codes.
    is_bytes &= not (len(spec.shape) == 3 and max(spec.shape) <= _LARGEST_GRID)
    return FlatEncoder(spec.shape, scale=1 / 255 if is_bytes else 1.0)


def _fitted(layers: Layers, side: int) -> Layers:
    if _side_after(layers, side) >= 1:
        return layers
    small = []
    for channels, *_ in layers:
        small.append((channels, min(3, side), 2 if side > 12 else 1))
        side = (side - small[-1][1]) // small[-1][2] + 1
    return small
