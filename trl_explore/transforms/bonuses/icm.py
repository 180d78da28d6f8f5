"""The intrinsic curiosity module."""

from typing import Any, Self

from torch import Tensor, nn

from trl_explore.modules.dynamics import ForwardModel, InverseModel
from trl_explore.transforms.bonuses.base import IntrinsicReward
from trl_explore.transforms.bonuses.core import BonusStep
from trl_explore.transforms.networks import Sized, Sizes, embed_transition, over_std
from trl_explore.transforms.normalizers import State


class ICMReward(IntrinsicReward):
    """The intrinsic curiosity module (Pathak et al. 2017, arXiv:1705.05363).

    The raw bonus is the forward model's mean squared error. ``loss_icm_forward`` is
    ``forward_weight`` times that, and trains only the forward model, so the space is shaped by
    ``loss_icm_inverse`` alone: ``inverse_weight`` times the inverse model's error. The paper calls
    the two ``beta`` and ``1 - beta``. It has no state.

    Args:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``. It runs in eval mode.
        inverse_model: guesses the action between two embeddings.
        forward_model: predicts the next embedding.
        forward_weight: multiplies its loss.
        inverse_weight: multiplies the inverse model's.
        **options: those of :class:`IntrinsicReward`. The default normaliser divides by the spread.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> ICMReward.from_env(env)(env.rollout(5))["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    loss_keys = ("loss_icm_forward", "loss_icm_inverse")
    default_sizes = Sizes()

    def __init__(
        self,
        encoder: nn.Module,
        inverse_model: InverseModel,
        forward_model: ForwardModel,
        *,
        forward_weight: float = 0.2,
        inverse_weight: float = 0.8,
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

    def step(self, inputs: State, state: State) -> BonusStep:
        prediction = self.forward_model(inputs["before"].detach(), inputs["action"])
        error = (prediction - inputs["after"].detach()).square().mean(-1)
        inverse_error = self.inverse_model(inputs["before"], inputs["after"], inputs["action"])
        losses = {
            "loss_icm_forward": self.forward_weight * error,
            "loss_icm_inverse": self.inverse_weight * inverse_error,
        }
        return BonusStep(error, losses, state)
