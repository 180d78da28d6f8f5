"""Bonuses in a space learned from one-step dynamics: ICM, RIDE and E3B."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase

from trl_explore.functional.ellipses import elliptical_distances
from trl_explore.modules.dynamics import ForwardModel, InverseModel
from trl_explore.transforms.episodic import EpisodicReward
from trl_explore.transforms.intrinsic import BonusStep, IntrinsicReward
from trl_explore.transforms.networks import distance, embed, embed_fixed, over_std, size_networks
from trl_explore.transforms.normalizers import State
from trl_explore.transforms.visits import CountsVisits


class LearnsDynamics(IntrinsicReward):
    """A bonus whose encoder learns by guessing the action between two observations.

    Args:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``. It runs in eval mode.
        inverse_model: guesses the action.
        forward_model: predicts the next embedding, for the bonuses that have one.
        **options: those of :class:`IntrinsicReward`. The default normaliser divides by the spread.
    """

    has_forward_model = True

    def __init__(
        self,
        encoder: nn.Module,
        inverse_model: InverseModel,
        forward_model: ForwardModel | None = None,
        **options: Any,
    ) -> None:
        if (forward_model is not None) != self.has_forward_model:
            need = "needs a" if self.has_forward_model else "takes no"
            raise ValueError(f"{type(self).__name__} {need} forward_model.")
        super().__init__(**over_std(options))
        self.encoder, self.inverse_model = encoder, inverse_model
        self.forward_model: Any = forward_model

    @classmethod
    def from_env(
        cls,
        env: EnvBase,
        *,
        encoder: nn.Module | None = None,
        embedding_size: int = 64,
        hidden_size: int = 128,
        **options: Any,
    ) -> Self:
        """Size the networks from an env's specs."""
        _, actions, encoder, width = size_networks(
            env, encoder, embedding_size, hidden_size, options
        )
        inverse, forward = InverseModel(width, actions, hidden_size), None
        if cls.has_forward_model:
            forward = ForwardModel(width, actions.out_features, hidden_size)
        return cls(encoder, inverse, forward, **options)._sized_for(env)

    def encode(self, observation: Tensor, action: Tensor, next_observation: Tensor) -> State:
        action = self.inverse_model.actions(action)
        before, after = (
            embed(self.encoder, o, action.shape[:-1]) for o in (observation, next_observation)
        )
        return {"before": before, "action": action, "after": after}

    def _inverse_error(self, inputs: State) -> Tensor:
        return self.inverse_model(inputs["before"], inputs["after"], inputs["action"])


class ICMReward(LearnsDynamics):
    """The intrinsic curiosity module (Pathak et al. 2017, arXiv:1705.05363).

    The raw bonus is the forward model's mean squared error. ``loss_icm_forward`` is
    ``forward_weight`` times that, and trains only the forward model, so the space is shaped by
    ``loss_icm_inverse`` alone: ``inverse_weight`` times the inverse model's error. The paper calls
    the two ``beta`` and ``1 - beta``. It has no state.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> ICMReward.from_env(env)(env.rollout(5))["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    def __init__(
        self,
        *networks: Any,
        forward_weight: float = 0.2,
        inverse_weight: float = 0.8,
        **options: Any,
    ) -> None:
        super().__init__(*networks, **options)
        self.forward_weight, self.inverse_weight = forward_weight, inverse_weight

    def step(self, inputs: State, state: State) -> BonusStep:
        prediction = self.forward_model(inputs["before"].detach(), inputs["action"])
        error = (prediction - inputs["after"].detach()).square().mean(-1)
        losses = {
            "loss_icm_forward": self.forward_weight * error,
            "loss_icm_inverse": self.inverse_weight * self._inverse_error(inputs),
        }
        return BonusStep(error, losses, state)


class RIDEReward(LearnsDynamics, CountsVisits):
    """Pay for changing the embedding (Raileanu and Rocktäschel 2020, arXiv:2002.12292).

    The raw bonus is ``||z' - z|| / sqrt(N)``. ``N`` counts the episode's visits to the next
    observation, this one and the episode's first observation included. Replay keeps
    ``1 / sqrt(N)`` as the episodic factor, and rescores the rest. ``loss_ride_forward`` is
    ``forward_weight`` times the norm of the forward model's error, and ``loss_ride_inverse`` is
    ``inverse_weight`` times the inverse model's. Both train the encoder. It also takes the options
    of :class:`CountsVisits`.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> env = env.append_transform(RIDEReward.from_env(env))
        >>> env.rollout(5)["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    def __init__(
        self,
        *networks: Any,
        forward_weight: float = 10.0,
        inverse_weight: float = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(*networks, **options)
        self.forward_weight, self.inverse_weight = forward_weight, inverse_weight

    def remember(
        self, values: list[Tensor], starts: Tensor | None, valid: Tensor | None, memory: State
    ) -> Tensor:
        return (self.earlier_visits(values, starts, memory) + 1.0).rsqrt()

    def step(self, inputs: State, state: State) -> BonusStep:
        before, after = inputs["before"], inputs["after"]
        prediction = self.forward_model(before, inputs["action"])
        losses = {
            "loss_ride_forward": self.forward_weight * distance(prediction, after),
            "loss_ride_inverse": self.inverse_weight * self._inverse_error(inputs),
        }
        return BonusStep(self._times_factor(distance(after, before), inputs), losses, state)


class E3BReward(LearnsDynamics, EpisodicReward):
    """Elliptical episodic bonuses (Henaff et al. 2022, arXiv:2210.05805).

    The raw bonus is ``z'^T C^-1 z'``, where ``C = ridge I + sum z' z'^T`` over the episode's
    earlier steps. ``loss_e3b_inverse`` trains the encoder. Each env's ``C^-1`` is kept in float64,
    since in float32 it drifts until it is no longer positive. Replay keeps the whole raw bonus as
    the episodic factor, so it is not rescored.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> env = env.append_transform(E3BReward.from_env(env, embedding_size=16))
        >>> env.rollout(5)["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    has_forward_model, is_factor_alone = False, True

    def __init__(self, *networks: Any, ridge: float = 0.1, **options: Any) -> None:
        if ridge <= 0:
            raise ValueError(f"ridge must be positive, got {ridge}.")
        super().__init__(*networks, **options)
        self.ridge = ridge

    def initial_memory(self) -> State:
        eye = torch.eye(
            self.inverse_model.embedding_size, dtype=torch.float64, device=self.scale.device
        )
        return {"inverse": eye / self.ridge}

    def remember(
        self, values: list[Tensor], starts: Tensor | None, valid: Tensor | None, memory: State
    ) -> Tensor:
        embeddings = embed_fixed(self.encoder, values[-1], values[-1].shape[:2])
        return elliptical_distances(memory["inverse"], embeddings, starts, ridge=self.ridge)

    def step(self, inputs: State, state: State) -> BonusStep:
        error = self._inverse_error(inputs)
        reward = self._times_factor(torch.ones_like(error), inputs)
        return BonusStep(reward, {"loss_e3b_inverse": error}, state)
