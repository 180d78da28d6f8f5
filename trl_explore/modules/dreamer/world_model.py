"""DreamerV3's world model, with its encoders and decoders, on TorchRL's modules."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase
from torchrl.modules import (
    DreamerV3ImageDecoder,
    DreamerV3ImageEncoder,
    DreamerV3MLP,
    RSSMPosteriorV3,
    RSSMPriorV3,
    SymExpTwoHot,
    symlog,
)

from trl_explore.functional.images import channels_first, is_image
from trl_explore.modules.actions import ActionEncoder
from trl_explore.modules.encoders import default_encoder
from trl_explore.modules.ode.planning import check_bounded
from trl_explore.modules.scan import LoopOwner, scan
from trl_explore.modules.specs import ImageSpec, entries_of, is_image_spec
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


@dataclass(frozen=True)
class DreamerSizes:
    """The sizes of DreamerV3's networks. The defaults suit a CPU.

    Attributes:
        belief: the width of the deterministic state.
        units: the width of every hidden layer.
        layers: the hidden layers of each head, and of a vector's encoder and decoder.
        depth: the channels of an image's first convolution.
        variables: the categorical variables of the stochastic state.
        classes: the classes of each.
        blocks: the blocks that the recurrent weights are cut into. It divides ``belief``.
        bins: the outputs of the reward and value heads.
    """

    belief: int = 128
    units: int = 64
    layers: int = 2
    depth: int = 4
    variables: int = 8
    classes: int = 8
    blocks: int = 1
    bins: int = 63

    def __post_init__(self) -> None:
        if (
            min(vars(self).values()) < 1
            or self.belief % self.blocks
            or min(self.bins, self.classes) < 2
        ):
            raise ValueError(
                f"Need positive sizes, 2 bins and classes, and blocks that divide belief: {self}."
            )

    @property
    def stochastic(self) -> int:
        return self.variables * self.classes

    @property
    def state(self) -> int:
        return self.belief + self.stochastic


def with_unimix(logits: Tensor) -> Tensor:
    """Return probabilities along the last dimension, mixed with 1% of uniform."""
    return 0.99 * logits.float().softmax(-1) + 0.01 / logits.shape[-1]


def draw_class(probabilities: Tensor, noise: Tensor) -> Tensor:
    """Sample indices as floats, by uniform ``noise`` with one number for each."""
    passed = (probabilities.detach().cumsum(-1) < noise.unsqueeze(-1)).float()
    # Clamped, since with the last class sliced off Inductor would unroll the sum.
    return passed.sum(-1).clamp(max=probabilities.shape[-1] - 1)


def draw_one_hot(probabilities: Tensor, noise: Tensor) -> Tensor:
    """As :func:`draw_class`, but one-hot. The gradient goes straight through."""
    below = draw_class(probabilities, noise).unsqueeze(-1)
    classes = torch.arange(probabilities.shape[-1], device=noise.device, dtype=torch.float32)
    return (1 - (below - classes).abs()).clamp(min=0) + (probabilities - probabilities.detach())


class WorldModel(LoopOwner):
    """What Dreamer's actor and critics need of a model. A *state* is a vector of floats.

    Attributes:
        reads_reward: whether a real state depends on the last reward.
        state_size: the width of a state.
        observation_keys: where each observation that it reads is, by name.
        reward_head, continue_head: map states to logits. ``two_hot`` decodes the reward's.
    """

    reads_reward = False
    state_size: int
    reward_head: nn.Module
    continue_head: nn.Module

    def __init__(self, action_spec: TensorSpec, sizes: DreamerSizes) -> None:
        super().__init__()
        self.sizes, self.actions = sizes, ActionEncoder(action_spec)
        if len(self.actions.sizes) != 1:
            check_bounded(action_spec)
        self.is_discrete, self.action_dtype = bool(self.actions.sizes), action_spec.dtype
        self.takes_indices = self.actions.classes is not None
        self.observation_keys: dict[str, NestedKey] = {}
        self.two_hot = SymExpTwoHot(sizes.bins)

    @classmethod
    def from_env(
        cls, env: EnvBase, sizes: DreamerSizes | None = None, keys: Sequence[str] = ("observation",)
    ) -> Self:
        """Size the model from an env's specs. ``keys`` are the observations that it reads."""
        specs = {key: env.full_observation_spec_unbatched[key] for key in keys}
        make: Any = cls
        return make(specs, env.action_spec_unbatched, sizes).to(env.device)

    def encode_action(self, action: Tensor) -> Tensor:
        """Return an env's action as one-hot floats, or scaled to [-1, 1]."""
        return self.scale_action(self.actions(action))

    def scale_action(self, encoded: Tensor) -> Tensor:
        if (bounds := self.actions.bounds) is None:
            return encoded
        return 2 * (encoded - bounds[0]) / (bounds[1] - bounds[0]).clamp(min=1e-12) - 1

    def decode_action(self, encoded: Tensor) -> Tensor:
        """Return the action that the env takes."""
        if (bounds := self.actions.bounds) is not None:
            share = (encoded.clamp(-1, 1) + 1) / 2
            return torch.lerp(bounds[0], bounds[1], share).to(self.action_dtype)
        return encoded.argmax(-1) if self.takes_indices else encoded.round().long()

    def head(self, outputs: int, scale: float = 1.0) -> nn.Module:
        """Return a new network on states. ``scale`` multiplies its initial output weights."""
        raise NotImplementedError

    def state_at(self, steps: TensorDictBase) -> Tensor:
        """Return the states of ``[N]`` real steps, which have ``AgentMemory``'s entries."""
        raise NotImplementedError

    def noise(self, *shape: int) -> Tensor:
        """Sample the noise for steps of :meth:`imagine`."""
        raise NotImplementedError

    def imagine(self, state: Tensor, action: Tensor, noise: Tensor) -> Tensor:
        """Sample ``[N, S]`` next states."""
        raise NotImplementedError


class DreamerWorldModel(WorldModel):
    """A recurrent state-space model with its encoders and heads (Hafner et al. 2023).

    A *state* is the deterministic belief and the one-hot stochastic part, end to end. It is zero
    before an episode's first observation. Actions are as :meth:`encode_action` gives them.

    Args:
        observation_specs: one env's images and vectors, by key. A composite gives its entries.
        action_spec: one env's discrete action, or bounded vector of continuous ones.
        sizes: of the networks.

    Attributes:
        senses: each observation's encoder and decoder, by the names of ``observation_keys``.
    """

    senses: Any

    def __init__(
        self,
        observation_specs: Mapping[str, TensorSpec],
        action_spec: TensorSpec,
        sizes: DreamerSizes | None = None,
    ) -> None:
        super().__init__(action_spec, sizes := sizes or DreamerSizes())
        self.senses, self.state_size = nn.ModuleDict(), sizes.state
        for key, whole in observation_specs.items():
            for path, spec in entries_of(whole).items():
                # It names a module, a loss and a file.
                name = re.sub(r"\W", "_", "_".join([key, *path]))
                while name in self.senses:
                    name += "_"
                self.observation_keys[name] = (key, *path) if path else key
                self.senses[name] = (
                    ImageModel(spec, sizes.state, sizes.depth)
                    if is_image_spec(spec)
                    else VectorModel(spec, sizes.state, sizes.units, sizes.layers)
                )
        shared = {"hidden_dim": sizes.units, "rnn_hidden_dim": sizes.belief}
        shared |= {"num_categoricals": sizes.variables, "num_classes": sizes.classes}
        self.prior = RSSMPriorV3(
            action_dim=self.actions.out_features,
            recurrent_model="block_gru",
            num_blocks=sizes.blocks,
            prior_num_layers=1,
            **shared,
        )
        senses: Any = self.senses
        embedding = sum(sense.out_features for sense in senses.values())
        self.posterior = RSSMPosteriorV3(obs_embed_dim=embedding, use_rms_norm=True, **shared)
        self.reward_head, self.continue_head = self.head(sizes.bins, 0.0), self.head(1)

    def head(self, outputs: int, scale: float = 1.0) -> nn.Module:
        return DreamerV3MLP(self.state_size, outputs, self.sizes.layers, self.sizes.units, scale)

    def state_at(self, steps: TensorDictBase) -> Tensor:
        action = self.scale_action(steps["prev_action"]) * ~steps["is_init"]
        evidence = self.evidence(self.targets(steps))
        return self.observe(steps["recurrent_state"], action, evidence, self.noise(len(steps)))[0]

    def targets(self, observations: Mapping[Any, Tensor]) -> dict[str, Tensor]:
        """Return ``[N, ...]`` observations as the decoders are to redraw them."""
        keys = self.observation_keys.items()
        return {name: self.senses[name].target(observations[key]) for name, key in keys}

    def evidence(self, targets: Mapping[str, Tensor]) -> Tensor:
        """Return the observations' share of the posterior's first layer, which needs no state."""
        embedding = torch.cat([self.senses[key].encoder(x) for key, x in targets.items()], dim=-1)
        first = self.posterior.obs_rnn_to_post_projector[0]
        return nn.functional.linear(embedding, first.weight[:, self.sizes.belief :], first.bias)

    def prior_probabilities(self, belief: Tensor) -> Tensor:
        return self._probabilities(self.prior.rnn_to_prior_projector(belief))

    def _probabilities(self, logits: Tensor) -> Tensor:
        return with_unimix(logits.unflatten(-1, (self.sizes.variables, self.sizes.classes)))

    def _advance(self, state: Tensor, action: Tensor) -> Tensor:
        belief, stochastic = state.split([self.sizes.belief, self.sizes.stochastic], dim=-1)
        return self.prior.rnn(stochastic, belief, action).float()

    def noise(self, *shape: int) -> Tensor:
        """Sample the noise for a step of :meth:`observe` or :meth:`imagine`."""
        return torch.rand(*shape, self.sizes.variables, device=self.two_hot.bins.device)

    def imagine(self, state: Tensor, action: Tensor, noise: Tensor) -> Tensor:
        """Return ``[N, S]`` next states, sampled from the prior."""
        belief = self._advance(state, action)
        drawn = draw_one_hot(self.prior_probabilities(belief), noise)
        return torch.cat([belief, drawn.flatten(1)], dim=1)

    def observe(
        self, state: Tensor, action: Tensor, evidence: Tensor, noise: Tensor
    ) -> list[Tensor]:
        """Return ``[N, S]`` next states, sampled from the posterior, and its probabilities."""
        belief = self._advance(state, action)
        first, *later = self.posterior.obs_rnn_to_post_projector
        hidden = evidence + nn.functional.linear(belief, first.weight[:, : self.sizes.belief])
        for layer in later:
            hidden = layer(hidden)
        probabilities = self._probabilities(hidden)
        return [
            torch.cat([belief, draw_one_hot(probabilities, noise).flatten(1)], 1),
            probabilities,
        ]

    def observe_sequence(self, action: Tensor, evidence: Tensor, starts: Tensor) -> list[Tensor]:
        """As :meth:`observe`, over ``[B, T]``. Each action is the one that led to its observation.

        At ``starts``, and at each row's first step, the state and the action before are zero.
        """
        sizes, zeros = self.sizes, action.new_zeros
        first = [
            zeros(len(action), sizes.state),
            zeros(len(action), sizes.variables, sizes.classes),
        ]
        goes_on = (
            (~starts & (torch.arange(starts.shape[1], device=starts.device) > 0))
            .float()
            .unsqueeze(-1)
        )
        inputs = [goes_on, action * goes_on, evidence, self.noise(*starts.shape)]
        return scan(self._observe_step, first, inputs, owner=self)

    def _observe_step(self, before: Sequence[Tensor], now: Sequence[Tensor]) -> list[Tensor]:
        return self.observe(before[0] * now[0], *now[1:])
