"""Trainable encoders for any observation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec

from trl_explore.functional.lookup import look_up
from trl_explore.modules.encoders import (
    NATURE_LAYERS,
    ConvEncoder,
    Layers,
    default_encoder,
    grid_classes,
    index_classes,
)
from trl_explore.modules.head import Head
from trl_explore.modules.joined import JoinedEncoder
from trl_explore.modules.specs import Path, entries_of, is_image_spec

_LARGEST_TABLE = 1024


class GridEncoder(nn.Module):
    """Embed each cell of a symbolic grid with shared weights, and then the whole grid with an MLP.

    Args:
        shape: ``[H, W, C]``.
        classes: the number of codes in each channel.
        out_features: the width of the embedding.
        hidden_size: the width of the MLP.
        cell_size: the width of one cell's embedding.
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
        cell_size: int = 8,
        presence: bool = False,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.classes, self.out_features = list(classes), out_features
        self.codes = nn.Parameter(torch.empty(sum(classes), cell_size))
        self.mlp = Head(
            math.prod(shape[:2]) * cell_size, hidden_size, out_features, layer_norm=layer_norm
        )
        kinds = min(math.prod(classes), _LARGEST_TABLE)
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


def entry_encoder(
    spec: TensorSpec,
    out_features: int,
    *,
    hidden_size: int = 128,
    layers: Layers = NATURE_LAYERS,
    **options: bool,
) -> nn.Module:
    """As :func:`learned_encoder`, but integers are looked up, and never made one-hot."""
    if not grid_classes(spec) and (classes := index_classes(spec)):
        return DiscreteEncoder(spec.shape, classes, out_features)
    return learned_encoder(spec, out_features, hidden_size=hidden_size, layers=layers, **options)


def learned_encoder(
    spec: TensorSpec,
    out_features: int,
    *,
    hidden_size: int = 128,
    layers: Sequence[Sequence[int]] = NATURE_LAYERS,
    presence: bool = False,
    layer_norm: bool = False,
) -> ConvEncoder | GridEncoder | VectorEncoder | JoinedEncoder:
    """Return a network with weights that suits an image, a symbolic grid or a vector.

    In a composite observation each image and grid gets such a network, each discrete entry an
    embedding table, and all the vectors one MLP. One more layer mixes their outputs.

    Args:
        spec: the observation spec of one env, without batch dimensions.
        out_features: the width of the embedding.
        hidden_size: the width of the MLP, for a grid or a vector.
        layers: the convolutions, for an image.
        presence: as in :class:`GridEncoder`.
        layer_norm: whether the MLP of a grid or a vector is normalised.
    """
    if isinstance(spec, Composite):
        return _joined(spec, out_features, hidden_size, layers, presence, layer_norm)
    if classes := grid_classes(spec):
        return GridEncoder(
            spec.shape,
            classes,
            out_features,
            hidden_size=hidden_size,
            presence=presence,
            layer_norm=layer_norm,
        )
    plain = default_encoder(spec, out_features, layers)
    if isinstance(plain, ConvEncoder):
        return plain
    return VectorEncoder(
        plain, plain.out_features, hidden_size, out_features, layer_norm=layer_norm
    )


def _joined(
    spec: Composite, width: int, hidden_size: int, layers: Layers, presence: bool, layer_norm: bool
) -> JoinedEncoder:
    encoders: dict[Path, nn.Module] = {}
    vectors: dict[Path, nn.Module] = {}
    for path, entry in entries_of(spec).items():
        if is_image_spec(entry) or grid_classes(entry) or index_classes(entry):
            encoders[path] = entry_encoder(
                entry,
                width,
                hidden_size=hidden_size,
                layers=layers,
                presence=presence,
                layer_norm=layer_norm,
            )
        else:
            vectors[path] = default_encoder(entry, None)
    if vectors:
        flat = JoinedEncoder(vectors)
        encoders[()] = VectorEncoder(
            flat, flat.out_features, hidden_size, width, layer_norm=layer_norm
        )
    return JoinedEncoder(encoders, width if len(encoders) > 1 else None)
