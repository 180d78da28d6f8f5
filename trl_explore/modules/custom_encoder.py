"""A user's own network as an encoder."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchrl.data import Categorical, TensorSpec

from trl_explore.modules.encoders import FlatEncoder, channels_first, default_encoder, is_image


class CustomEncoder(nn.Module):
    """Give a network float observations with one batch dimension, as our own encoders see them.

    Images come as ``[N, C, H, W]`` in [0, 1], and discrete observations as one-hot vectors.
    Anything else keeps its shape, and bytes that use their whole range are divided by 255.

    Without gradients, as in acting and in computing targets, the network runs in eval mode. So
    batch norm learns, and dropout drops, only in the pass that trains it.

    Args:
        make_network: is called as ``make_network(shape, **kwargs)``, with the shape of one of the
            network's inputs. The network must map ``[N, *shape]`` to ``[N, D]``.
        spec: the observation spec of one env, without batch dimensions.

    Attributes:
        pretrained: the layers that came with frozen weights, which are never re-initialised.

    Example:
        >>> from torchrl.data import Bounded
        >>> def small(shape, width):
        ...     return nn.Sequential(nn.Conv2d(shape[0], width, 40), nn.Flatten())
        >>> encoder = CustomEncoder(small, Bounded(0, 255, (40, 40, 3), dtype=torch.uint8), width=8)
        >>> encoder(torch.zeros(2, 5, 40, 40, 3, dtype=torch.uint8)).shape
        torch.Size([2, 5, 8])
    """

    def __init__(
        self, make_network: Callable[..., nn.Module], spec: TensorSpec, /, **kwargs: Any
    ) -> None:
        super().__init__()
        self.shape, self.sees_images = tuple(spec.shape), is_image(spec.shape)
        if self.sees_images:
            high = getattr(spec.space, "high", torch.ones(())).max()
            is_bytes = spec.dtype == torch.uint8 or bool(high == 255)
            self.to_floats = FlatEncoder(spec.shape, scale=1 / 255 if is_bytes else 1.0)
        else:
            flat: Any = default_encoder(spec, None)
            self.sees_images = flat.scale != 1 and len(spec.shape) in (2, 3)
            is_grid = flat.classes and not isinstance(spec, Categorical)
            self.to_floats = FlatEncoder(spec.shape) if is_grid else flat
        example = spec.zero((2,))
        shape = tuple(self._inputs(example).shape[1:])
        self.network = make_network(shape, **kwargs).to(example.device)
        with torch.no_grad():
            output = in_eval_mode(self.network, self._inputs(example))
        if not (isinstance(output, Tensor) and output.ndim == 2 and len(output) == 2):
            got = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(f"It must map {[2, *shape]} observations to [2, D], but gave {got}.")
        self.out_features = output.shape[1]
        self.pretrained = [
            layer
            for layer in self.network.modules()
            if any(not x.requires_grad for x in layer.parameters())
        ]
        self._frozen = [x for x in self.network.modules() if not x.training]
        layers = [x for x in self.network.modules() if x.training]
        self._norms = [x for x in layers if getattr(x, "track_running_stats", False)]

    def train(self, mode: bool = True) -> Self:
        """Layers that the network was built with in eval mode stay in it."""
        super().train(mode)
        for layer in self._frozen:
            layer.training = False
        return self

    def _inputs(self, observations: Tensor) -> Tensor:
        # A copy, since the network may work in place.
        rows = self.to_floats(observations).reshape(-1, self.to_floats.out_features).clone()
        if self.to_floats.classes or not self.shape:
            return rows
        rows = rows.view(-1, *self.shape)
        return channels_first(rows).contiguous() if self.sees_images else rows

    def forward(self, observations: Tensor) -> Tensor:
        inputs = self._inputs(observations)
        trains = torch.is_grad_enabled()
        features = self.network(inputs) if trains else in_eval_mode(self.network, inputs)
        leading = observations.shape[: observations.ndim - len(self.shape)]
        return features.reshape(*leading, self.out_features)

    def update_statistics(self, observations: Tensor, valid: Tensor | None = None) -> None:
        """Move batch norm's running statistics, for an owner that trains it in eval mode."""
        if not self._norms or not any(x.requires_grad for x in self.parameters()):
            return
        inputs = self._inputs(observations)
        if valid is not None:  # The first real row stands in for padding.
            real = valid.flatten()
            rows = torch.arange(len(real), device=real.device).where(real, real.byte().argmax())
            inputs = inputs.index_select(0, rows)
        if len(inputs) > 1:
            with torch.no_grad():
                in_eval_mode(self.network, inputs, but=self._norms)
            for norm in self._norms:
                _settle(norm.running_mean, norm.running_var)


@torch.library.custom_op("trl_explore::settle", mutates_args=("mean", "variance"))
def _settle(mean: Tensor, variance: Tensor) -> None:
    """Do nothing, opaquely. Or Inductor's backward pass would apply their update a second time."""


def in_eval_mode(network: nn.Module, inputs: Tensor, but: Sequence[nn.Module] = ()) -> Tensor:
    """Run a network in eval mode, with the layers ``but`` in train mode. Its modes then return."""
    kept = [id(layer) for layer in but]
    flipped = [x for x in network.modules() if x.training != (id(x) in kept)]
    for layer in flipped:
        layer.training = not layer.training
    try:
        return network(inputs)
    finally:
        for layer in flipped:
            layer.training = not layer.training
