"""What the learned bonuses share in making and running their networks."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from trl_explore.functional.ops import at_least_float32
from trl_explore.modules import ActionEncoder, CustomEncoder, learned_encoder
from trl_explore.modules.actions import action_encoder
from trl_explore.modules.custom_encoder import in_eval_mode
from trl_explore.modules.encoders import NATURE_LAYERS, Layers
from trl_explore.modules.standardizer import ObservationView
from trl_explore.transforms.keys import specs_named_in
from trl_explore.transforms.normalizers import MeanStdNormalizer


class Sizes(NamedTuple):
    """What ``from_env`` is told about the networks to make.

    Attributes:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``. By default, one is made.
        embedding_size: the width of that default's embedding.
        hidden_size: the width of hidden layers.
        conv_layers: each convolution's channels, kernel size and stride, for images.
    """

    encoder: nn.Module | None = None
    embedding_size: int = 64
    hidden_size: int = 128
    conv_layers: Layers | None = NATURE_LAYERS


class Sized(NamedTuple):
    """An env's observation spec and actions, with an encoder for it and that encoder's width."""

    observation: TensorSpec
    actions: ActionEncoder
    encoder: nn.Module
    width: int
    asked: Sizes

    @property
    def hidden_size(self) -> int:
        return self.asked.hidden_size

    def fixed_encoder(self) -> nn.Module:
        """Return the encoder, with its weights frozen if it is the default one."""
        return self.encoder.requires_grad_(False) if self.asked.encoder is None else self.encoder


def size_networks(env: EnvBase, sizes: Sizes, options: Mapping[str, Any]) -> Sized:
    """Return ``sizes.encoder``, or the default for the observation that ``options`` names."""
    observation, action = specs_named_in(env, options)
    if (encoder := sizes.encoder) is None:
        encoder = learned_encoder(
            observation,
            sizes.embedding_size,
            hidden_size=sizes.hidden_size,
            layers=sizes.conv_layers,
        )
    example = embed_fixed(encoder.to(env.device), observation.zero((2,)))
    if example.ndim != 2:
        raise ValueError(f"The encoder must give [N, D] embeddings, not {list(example.shape)}.")
    return Sized(observation, action_encoder(action), encoder, example.shape[1], sizes)


class FixedTrunk(nn.Module):
    """An encoder that came with nothing to train. It is never re-initialised."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.pretrained = encoder, list(encoder.modules())

    def forward(self, observations: Tensor) -> Tensor:
        return embed_fixed(self.encoder, observations)


@torch.no_grad()
def redraw(network: nn.Module) -> None:
    """Re-initialise the weights in place, except those that a user's encoder came with frozen."""
    kept: set[nn.Module] = set()
    for own in network.modules():
        if isinstance(own, CustomEncoder | FixedTrunk):
            kept.update(own.pretrained)
        elif isinstance(own, ObservationView):  # The env's units have not changed.
            kept.update(own.modules())
    # Parents go last, since their rule may replace their children's.
    for module in reversed(list(network.modules())):
        if module not in kept:
            getattr(module, "reset_parameters", lambda: None)()


def redrawn(network: nn.Module) -> nn.Module:
    """Return a copy with new weights."""
    twin = copy.deepcopy(network)
    redraw(twin)
    if all(map(torch.equal, twin.parameters(), network.parameters())):
        raise ValueError(
            "The encoder needs weights that a reset_parameters() method re-initialises. Otherwise "
            "its copy would equal it, and the bonus would always be zero."
        )
    return twin


def over_std(options: dict[str, Any]) -> dict[str, Any]:
    """Default to dividing by the spread so far. It needs no state, and keeps the bonus positive."""
    return {"normalizer": MeanStdNormalizer(center=False), **options}


def embed(encoder: nn.Module, observations: Tensor, leading: Sequence[int] | None = None) -> Tensor:
    """Embed in eval mode, so that scoring applies no dropout and moves no batch statistics.

    The encoder gets one batch dimension, in place of the ``leading`` ones.
    """
    if leading is None:
        return at_least_float32(in_eval_mode(encoder, observations))
    rows = observations.flatten(0, len(leading) - 1) if len(leading) > 1 else observations
    return at_least_float32(in_eval_mode(encoder, rows)).unflatten(0, leading)


def embed_fixed(
    encoder: nn.Module, observations: Tensor, leading: Sequence[int] | None = None
) -> Tensor:
    """As :func:`embed`, without gradients."""
    with torch.no_grad():
        return embed(encoder, observations, leading)


def distance(first: Tensor, second: Tensor) -> Tensor:
    """The Euclidean distance along the last dimension. At zero its gradient is zero, not NaN."""
    return torch.linalg.vector_norm(first - second, dim=-1)


def embed_transition(
    encoder: nn.Module, action: Tensor, observation: Tensor, next_observation: Tensor
) -> dict[str, Tensor]:
    """Return both embeddings and the encoded action, as ``before``, ``after`` and ``action``."""
    before, after = (embed(encoder, x, action.shape[:-1]) for x in (observation, next_observation))
    return {"before": before, "action": action, "after": after}
