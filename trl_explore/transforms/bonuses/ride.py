"""RIDE: rewarding impact-driven exploration."""

from typing import Any, ClassVar, Self

from torch import Tensor, nn

from trl_explore.modules.dynamics import ForwardModel, InverseModel
from trl_explore.transforms.bonuses.core import BonusStep, Option
from trl_explore.transforms.bonuses.episodic import COUNT_OPTIONS, EpisodicReward
from trl_explore.transforms.networks import Sized, Sizes, distance, embed_transition, over_std
from trl_explore.transforms.normalizers import State


class RIDEReward(EpisodicReward):
    """Reward changing the embedding (Raileanu and Rocktäschel 2020, arXiv:2002.12292).

    The raw bonus is ``||z' - z|| / sqrt(N)``. ``N`` counts the episode's visits to the next
    observation, this one and the episode's first observation included. Replay keeps
    ``1 / sqrt(N)`` as the episodic factor, and rescores the rest. ``loss_ride_forward`` is
    ``forward_weight`` times the norm of the forward model's error, and ``loss_ride_inverse`` is
    ``inverse_weight`` times the inverse model's. Both train the encoder.

    Args:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``. It runs in eval mode.
        inverse_model: guesses the action between two embeddings.
        forward_model: predicts the next embedding.
        forward_weight: multiplies its loss.
        inverse_weight: multiplies the inverse model's.
        **options: those of :class:`EpisodicReward`. The default normaliser divides by the spread.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> env = env.append_transform(RIDEReward.from_env(env))
        >>> env.rollout(5)["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    options: ClassVar = {
        "forward_weight": Option("the forward loss's weight", low=0),
        "inverse_weight": Option("the inverse loss's weight", low=0),
        **COUNT_OPTIONS,
    }
    loss_keys = ("loss_ride_forward", "loss_ride_inverse")
    default_sizes = Sizes()

    def __init__(
        self,
        encoder: nn.Module,
        inverse_model: InverseModel,
        forward_model: ForwardModel,
        *,
        forward_weight: float = 10.0,
        inverse_weight: float = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(**over_std(options))
        self.encoder, self.inverse_model, self.forward_model = encoder, inverse_model, forward_model
        self.forward_weight, self.inverse_weight = forward_weight, inverse_weight

    @classmethod
    def from_sizes(cls, sized: Sized, **options: Any) -> Self:
        inverse = InverseModel(sized.width, sized.actions, sized.hidden_size)
        forward = ForwardModel(sized.width, sized.actions.out_features, sized.hidden_size)
        return cls(sized.encoder, inverse, forward, **options)

    def encode(self, observation: Tensor, action: Tensor, next_observation: Tensor) -> State:
        return embed_transition(
            self.encoder, self.inverse_model.actions(action), observation, next_observation
        )

    def remember(
        self, values: list[Tensor], starts: Tensor | None, valid: Tensor | None, memory: State
    ) -> Tensor:
        return (self.earlier_visits(values, starts, memory) + 1.0).rsqrt()

    def step(self, inputs: State, state: State) -> BonusStep:
        before, after = inputs["before"], inputs["after"]
        prediction = self.forward_model(before, inputs["action"])
        inverse_error = self.inverse_model(before, after, inputs["action"])
        losses = {
            "loss_ride_forward": self.forward_weight * distance(prediction, after),
            "loss_ride_inverse": self.inverse_weight * inverse_error,
        }
        return BonusStep(self.times_factor(distance(after, before), inputs), losses, state)
