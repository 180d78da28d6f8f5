"""Curiosity from a latent ODE, for steps that differ in length."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torchrl.envs import EnvBase

from trl_explore.functional.masks import blank
from trl_explore.modules import ActionEncoder, Flow, TanhField, default_encoder
from trl_explore.modules.encoders import NATURE_LAYERS, Layers
from trl_explore.modules.scan import scan
from trl_explore.transforms.bonuses.base import IntrinsicReward
from trl_explore.transforms.bonuses.core import BonusStep
from trl_explore.transforms.keys import ELAPSED_KEY, next_key, specs_named_in
from trl_explore.transforms.networks import Sizes, embed_fixed, over_std, size_networks
from trl_explore.transforms.normalizers import State


class LatentODEReward(IntrinsicReward):
    """Reward the squared error of a latent ODE that knows how long each step took.

    A time-blind model is surprised by any unusual gap, even on familiar ground. This one follows
    ``z' = Flow(W [e, a, z] + b, elapsed)`` and predicts the change in the embedding ``e``, so the
    gap is explained and not rewarded. Noise that builds up over a gap is still rewarded.

    ``loss_ode`` trains the model. The encoder gets no gradient. The state, ``<out_key>_latent``, is
    zero at an episode's start. Replay stores it at each window's start, and the gap with each step.

    Args:
        encoder: maps ``[N, *observation]`` to ``[N, embedding_size]``.
        action_encoder: maps actions to float vectors.
        embedding_size: the width of an embedding.
        latent_size: the width of the latent.
        hidden_size: the width of the ODE's hidden layers.
        steps: the RK4 steps in a gap.
        elapsed_key: where the gap is, under ``"next"``. With None, every step takes 1.
        **options: those of :class:`IntrinsicReward`. By default the bonus is divided by its spread.

    Example:
        >>> from trl_explore.envs import WindyGrid
        >>> env = WindyGrid(num_envs=2)
        >>> bonus = LatentODEReward.from_env(env)
        >>> env.append_transform(bonus).rollout(5)["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    loss_keys = ("loss_ode",)
    reads_elapsed = True

    def __init__(
        self,
        encoder: nn.Module,
        action_encoder: ActionEncoder,
        embedding_size: int,
        *,
        latent_size: int = 16,
        hidden_size: int = 32,
        steps: int = 4,
        elapsed_key: NestedKey | None = ELAPSED_KEY,
        **options: Any,
    ) -> None:
        super().__init__(**over_std(options))
        self.encoder, self.action_encoder = encoder, action_encoder
        self.elapsed_key = elapsed_key
        self.jump = nn.Linear(embedding_size + action_encoder.out_features, latent_size)
        self.carry_over = nn.Linear(latent_size, latent_size, bias=False)
        self.flow = Flow(TanhField(latent_size, hidden_size), solver="fixed", steps=steps)
        self.decoder = nn.Linear(latent_size, embedding_size)

    @classmethod
    def from_env(
        cls,
        env: EnvBase,
        *,
        encoder: nn.Module | None = None,
        embedding_size: int = 32,
        conv_layers: Layers | None = NATURE_LAYERS,
        **options: Any,
    ) -> Self:
        """Size the networks from an env's specs, and read its gaps if it has any.

        The default encoder is the flattened observation, or for images fixed random convolutions.
        """
        if encoder is None:
            spec = specs_named_in(env, options)[0]
            encoder = default_encoder(spec, embedding_size, conv_layers).requires_grad_(False)
        sized = size_networks(env, Sizes(encoder), options)
        if ELAPSED_KEY not in env.full_observation_spec.keys():  # noqa: SIM118
            options.setdefault("elapsed_key", None)
        return cls(encoder, sized.actions, sized.width, **options).sized_for(env)

    @property
    def read_keys(self) -> list[NestedKey]:
        # Dynamo cannot follow `super()` to a property.
        keys = [self.observation_key, self.action_key, next_key(self.observation_key)]
        return keys if self.elapsed_key is None else [*keys, next_key(self.elapsed_key)]

    def initial_state(self) -> State:
        return {"latent": self.scale.new_zeros(self.decoder.in_features)}

    def encode(
        self, observation: Tensor, action: Tensor, after: Tensor, gap: Tensor | None = None
    ) -> State:
        action = self.action_encoder(action)
        leading = action.shape[:-1]
        first, last = (embed_fixed(self.encoder, x, leading) for x in (observation, after))
        gap = first.new_ones(leading) if gap is None else gap.reshape(leading).to(first.dtype)
        return {
            "jump": self.jump(torch.cat([first, action], -1)),
            "change": last - first,
            "gap": gap,
        }

    def step(self, inputs: State, state: State) -> BonusStep:
        latent = self._advance(state["latent"], inputs["jump"], inputs["gap"])
        return self._compare(latent, inputs["change"])

    def scan(self, inputs: State, state: State, starts: Tensor) -> BonusStep:
        if type(self).step is not LatentODEReward.step:  # A subclass's own step must be taken.
            return super().scan(inputs, state, starts)
        steps = [starts, inputs["jump"], inputs["gap"]]
        (latents,) = scan(self._latent_step, [state["latent"]], steps, owner=self, unroll=4)
        return self._compare(latents, inputs["change"])

    def _latent_step(self, state: Sequence[Tensor], now: Sequence[Tensor]) -> list[Tensor]:
        return [self._advance(blank(state[0], ~now[0]), *now[1:])]

    def _advance(self, latent: Tensor, jump: Tensor, gap: Tensor) -> Tensor:
        # Through a tanh, so that no episode is long enough for the latent to run away.
        return self.flow(jump + self.carry_over(latent.tanh()), gap)

    def _compare(self, latent: Tensor, change: Tensor) -> BonusStep:
        error = (self.decoder(latent) - change).square().mean(-1)
        return BonusStep(error, {"loss_ode": error}, {"latent": latent})
