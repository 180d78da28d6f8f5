"""Exploration by disagreement."""

from typing import Any, ClassVar, Self

from torch import Tensor, nn

from trl_explore.modules import ActionEncoder
from trl_explore.modules.dynamics import ForwardEnsemble
from trl_explore.transforms.bonuses.base import IntrinsicReward
from trl_explore.transforms.bonuses.core import BonusStep, Option
from trl_explore.transforms.networks import Sized, Sizes, embed_fixed, over_std
from trl_explore.transforms.normalizers import State


class DisagreementReward(IntrinsicReward):
    """Reward steps on which forward models disagree (Pathak et al. 2019, arXiv:1906.04161).

    The raw bonus is the variance of an ensemble's predictions of the next embedding, averaged over
    its entries. It depends on the observation and the action, and not on what came of them, so
    noise earns nothing once its mean is learned. ``loss_disagreement`` is the members' mean squared
    error: each trains on every step, and they differ by their first weights. It has no state.

    Args:
        encoder: maps ``[N, *observation]`` to ``[N, D]``. It gets no gradient from this bonus.
        ensemble: the forward models.
        action_encoder: maps actions to float vectors.
        **options: those of :class:`IntrinsicReward`. The default normaliser divides by the spread.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> DisagreementReward.from_env(env)(env.rollout(5))["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    options: ClassVar = {"members": Option("number of forward models in the ensemble", low=2)}
    loss_keys = ("loss_disagreement",)
    default_sizes = Sizes()

    def __init__(
        self,
        encoder: nn.Module,
        ensemble: ForwardEnsemble,
        action_encoder: ActionEncoder,
        **options: Any,
    ) -> None:
        super().__init__(**over_std(options))
        self.encoder, self.ensemble, self.action_encoder = encoder, ensemble, action_encoder

    @classmethod
    def from_sizes(cls, sized: Sized, *, members: int = 5, **options: Any) -> Self:
        """The default encoder is random and fixed."""
        ensemble = ForwardEnsemble(
            sized.width, sized.actions.out_features, sized.hidden_size, members
        )
        return cls(sized.fixed_encoder(), ensemble, sized.actions, **options)

    def encode(self, observation: Tensor, action: Tensor, next_observation: Tensor) -> State:
        action = self.action_encoder(action)
        before = embed_fixed(self.encoder, observation, action.shape[:-1])
        return {"before": before, "action": action}

    def training_inputs(self, values: list[Tensor], valid: Tensor) -> State:
        return {"after": embed_fixed(self.encoder, values[-1], valid.shape)}

    def step(self, inputs: State, state: State) -> BonusStep:
        predictions, losses = self.ensemble(inputs["before"], inputs["action"]), {}
        if "after" in inputs:
            losses["loss_disagreement"] = (predictions - inputs["after"]).square().mean(2).mean(0)
        spread = predictions.detach() - predictions.detach().mean(0)
        return BonusStep(spread.square().mean(2).mean(0), losses, state)
