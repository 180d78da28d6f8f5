"""Encoders without weights, which turn numbers, ids and text into flat vectors of floats."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

ID_BITS = 13  # An id of a large range is split into digits of this many bits.
_TEXT_BUCKETS = 256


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


class IdBits(FlatEncoder):
    """Give each id below 2^13 a fixed code of bits, where one-hot vectors would be too wide.

    Distinct ids have distinct codes, and neighbouring ids have unlike ones.

    Example:
        >>> IdBits((1,), [6000])(torch.tensor([[4096]])).shape
        torch.Size([1, 13])
    """

    def __init__(self, shape: Sequence[int], classes: Sequence[int]) -> None:
        super().__init__(shape, classes=classes)
        self.out_features = math.prod(shape) * ID_BITS

    def forward(self, value: Tensor) -> Tensor:
        places = 2 ** torch.arange(ID_BITS, device=value.device)
        bits = (5063 * value.long()).unsqueeze(-1) // places % 2  # An odd factor merges no ids.
        return bits.flatten(-len(self.shape) - 1).to(self.dtype)


class TextBag(FlatEncoder):
    """Give bytes of text as their share of each of 256 hashed trigrams, wherever those stand.

    A linear layer on this embeds the trigrams, as fastText does (Joulin et al. 2016).

    Example:
        >>> text = torch.tensor([[list(b"a key\\0\\0")], [list(b"\\0a key\\0")]]).byte()
        >>> first, second = TextBag((1, 7))(text)
        >>> first.equal(second)
        True
    """

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__(shape)
        self.out_features = _TEXT_BUCKETS

    def forward(self, value: Tensor) -> Tensor:
        text = value.flatten(-len(self.shape)).int()
        padded = nn.functional.pad(text, (0, 2))
        buckets = (text * 193 + padded[..., 1:-1] * 71 + padded[..., 2:] * 11) % _TEXT_BUCKETS
        is_text = (text > 0).to(self.dtype)
        bag = is_text.new_zeros(*text.shape[:-1], _TEXT_BUCKETS)
        bag = bag.scatter_add(-1, buckets.long(), is_text)
        return 4 * (bag / is_text.sum(-1, keepdim=True).clamp(min=1)).sqrt()
