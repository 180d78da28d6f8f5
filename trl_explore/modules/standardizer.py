"""Bringing vectors to zero mean and unit spread, inside the network that reads them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Standardizer(nn.Module):
    """``(x - mean) / std``, which is the identity until :meth:`standardize_on`.

    Args:
        size: the width of a vector.
        hidden: entries that always come out as zero.

    Example:
        >>> Standardizer(1).standardize_on(torch.tensor([[1.0], [5.0]]))(torch.tensor([7.0]))
        tensor([2.])
    """

    mean: Tensor
    std: Tensor
    shown: Tensor

    def __init__(self, size: int, hidden: Sequence[int] = ()) -> None:
        super().__init__()
        self.out_features, shown = size, torch.ones(size)
        shown[list(hidden)] = 0
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))
        self.register_buffer("shown", shown, persistent=False)

    @torch.no_grad()
    def standardize_on(self, values: Tensor) -> "Standardizer":
        """Take the mean and population spread of ``[N, size]`` values. A constant is unscaled."""
        std, mean = torch.std_mean(values.double(), dim=0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(std.where(std > 1e-8, 1.0))
        return self

    def forward(self, value: Tensor) -> Tensor:
        return (value.to(self.mean.dtype) - self.mean) * (self.shown / self.std)


class StateEncoder(Standardizer):
    """A :class:`Standardizer` of the observation, with any latent appended as it is."""

    def __init__(self, size: int, latent_size: int = 0, odometers: Sequence[int] = ()) -> None:
        super().__init__(size, hidden=odometers)
        self.reads_latent, self.out_features = latent_size > 0, size + latent_size

    def forward(self, value: Tensor, latent: Tensor | None = None) -> Tensor:
        seen = super().forward(value)
        return (
            torch.cat([seen, latent], dim=-1) if self.reads_latent and latent is not None else seen
        )
