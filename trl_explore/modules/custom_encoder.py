"""A user's own network as an encoder."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Categorical, Composite, TensorSpec

from trl_explore.functional.images import channels_first
from trl_explore.functional.nested import map_entries
from trl_explore.modules.encoders import default_encoder
from trl_explore.modules.flat import FlatEncoder
from trl_explore.modules.specs import ImageSpec, TextSpec, is_image_spec


class _AsFloats(nn.Module):
    """Turn observations with any leading dimensions into the ``[N, ...]`` floats of a network."""

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self.shape, self.sees_images = tuple(spec.shape), is_image_spec(spec)
        self.is_planar = isinstance(spec, ImageSpec)
        if self.sees_images:
            high = getattr(spec.space, "high", torch.ones(())).max()
            is_bytes = spec.dtype == torch.uint8 or bool(high == 255)
            self.flatten = FlatEncoder(spec.shape, scale=1 / 255 if is_bytes else 1.0)
        else:
            flat: Any = default_encoder(spec, None)
            self.sees_images = flat.scale != 1 and len(spec.shape) in (2, 3)
            is_grid = flat.classes and not isinstance(spec, Categorical)
            self.flatten = (
                FlatEncoder(spec.shape) if is_grid or isinstance(spec, TextSpec) else flat
            )
        self.input_shape = tuple(self(spec.zero((1,))).shape[1:])

    def forward(self, observations: Tensor) -> Tensor:
        # A copy, since the network may work in place.
        rows = self.flatten(observations).reshape(-1, self.flatten.out_features).clone()
        if self.flatten.classes or not self.shape:
            return rows
        rows = rows.view(-1, *self.shape)
        return (
            channels_first(rows).contiguous() if self.sees_images and not self.is_planar else rows
        )


class _Entries(nn.Module):
    def __init__(self, spec: Composite) -> None:
        super().__init__()
        self.names = sorted(spec.keys())
        parts: list[Any] = [
            (_Entries if isinstance(spec[x], Composite) else _AsFloats)(spec[x]) for x in self.names
        ]
        self.parts, self.sees_images = nn.ModuleList(parts), any(x.sees_images for x in parts)
        self.input_shape: Any = {x: y.input_shape for x, y in zip(self.names, parts, strict=True)}

    def forward(self, observations: TensorDictBase) -> TensorDictBase:
        entries = {x: part(observations[x]) for x, part in zip(self.names, self.parts, strict=True)}
        return TensorDict(entries, [math.prod(observations.batch_size)])


class CustomEncoder(nn.Module):
    """Give a network float observations with one batch dimension, as our own encoders see them.

    Images come as ``[N, C, H, W]`` in [0, 1], and discrete observations as one-hot vectors.
    Anything else keeps its shape, and bytes that use their whole range are divided by 255.
    A composite observation comes as a TensorDict of these, and ``shape`` is then a dictionary.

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
        self.prepare: Any = _Entries(spec) if isinstance(spec, Composite) else _AsFloats(spec)
        self.shape, self.sees_images = tuple(spec.shape), self.prepare.sees_images
        example = spec.zero((2,))
        shape = self.prepare.input_shape
        self.network = make_network(shape, **kwargs).to(example.device)
        with torch.no_grad():
            output = in_eval_mode(self.network, self.prepare(example))
        if not (isinstance(output, Tensor) and output.ndim == 2 and len(output) == 2):
            got = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            given = f"2 of {shape}" if isinstance(shape, dict) else [2, *shape]
            raise ValueError(f"It must map {given} observations to [2, D], but gave {got}.")
        self.out_features = output.shape[1]
        self.pretrained = [
            layer
            for layer in self.network.modules()
            if any(not x.requires_grad for x in layer.parameters())
        ]
        self._frozen = [x for x in self.network.modules() if not x.training]

    def train(self, mode: bool = True) -> Self:
        """Layers that the network was built with in eval mode stay in it."""
        super().train(mode)
        for layer in self._frozen:
            layer.training = False
        return self

    def forward(self, observations: Tensor) -> Tensor:
        inputs = self.prepare(observations)
        trains = torch.is_grad_enabled()
        features = self.network(inputs) if trains else in_eval_mode(self.network, inputs)
        leading = observations.shape[: observations.ndim - len(self.shape)]
        return features.reshape(*leading, self.out_features)


def learning_norms(encoder: nn.Module) -> list[nn.Module]:
    """Return the batch-norm layers whose statistics should follow the data."""
    norms = [x for x in encoder.modules() if getattr(x, "track_running_stats", False)]
    if isinstance(encoder, CustomEncoder):
        frozen = set(map(id, encoder._frozen))
        is_trained = any(x.requires_grad for x in encoder.parameters())
        return [x for x in norms if is_trained and id(x) not in frozen]
    return [x for x in norms if all(weight.requires_grad for weight in x.parameters())]


def update_batch_norm(
    encoder: nn.Module, observations: Tensor, valid: Tensor | None, observation_dims: int
) -> None:
    """Move batch norm's running statistics, for an owner that trains an encoder in eval mode."""
    if not (norms := learning_norms(encoder)):
        return
    if isinstance(encoder, CustomEncoder):
        inputs = encoder.prepare(observations)
        encoder = encoder.network
    else:
        inputs = observations.reshape(
            -1, *observations.shape[observations.ndim - observation_dims :]
        )
    if valid is not None:  # The first real row stands in for padding.
        real = valid.flatten()
        rows = torch.arange(len(real), device=real.device).where(real, real.byte().argmax())
        inputs = map_entries(lambda x: x.index_select(0, rows), inputs)
    if len(inputs) > 1:
        with torch.no_grad():
            in_eval_mode(encoder, inputs, but=norms)
        for norm in norms:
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
