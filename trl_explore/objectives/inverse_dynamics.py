"""Learning an embedding by guessing actions."""

from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDictBase
from torch import nn

from trl_explore.modules.dynamics import InverseModel
from trl_explore.objectives.common import Reduction
from trl_explore.objectives.encoder import EncoderLoss
from trl_explore.transforms.keys import optional_flag
from trl_explore.transforms.networks import Sized


class InverseDynamicsLoss(EncoderLoss):
    """Predict the action from the embeddings before and after it (Pathak et al. 2017).

    ``loss_inverse_dynamics`` is the cross-entropy of an MLP on ``relu([z, z'])``, or for continuous
    actions its squared error. For discrete ones, ``inverse_dynamics_accuracy`` is the share guessed
    right. The embedding keeps only what the agent controls.

    It reads ``"observation"``, ``"action"`` and ``("next", "observation")``. Pairs whose ``"gap"``
    is more than one step are left out.

    Args:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``.
        inverse_model: makes the guess. ``from_env`` takes its ``hidden_size``.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for one loss a pair.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=4)
        >>> InverseDynamicsLoss.from_env(env)(env.rollout(8))["loss_inverse_dynamics"].backward()
    """

    def __init__(
        self, encoder: nn.Module, inverse_model: InverseModel, *, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(encoder, reduction, inverse_model=inverse_model)

    @classmethod
    def _from_sizes(cls, sized: Sized, hidden_size: int = 128, **options: Any) -> Self:
        return cls(sized.encoder, InverseModel(sized.width, sized.actions, hidden_size), **options)

    def _reads(self) -> list[NestedKey]:
        return [*super()._reads(), self.tensor_keys.action]

    def _returns(self) -> list[str]:
        is_discrete = bool(self.heads.inverse_model.actions.sizes)
        return ["loss_inverse_dynamics", *["inverse_dynamics_accuracy"] * is_discrete]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        model, valid = self.heads.inverse_model, self._valid(batch)
        if (gap := optional_flag(batch, "gap")) is not None:
            valid = gap.flatten() == 1 if valid is None else valid & (gap.flatten() == 1)
        action = model.actions(self._rows(batch, self.tensor_keys.action))
        guess = model.guess(*self.encoder(self._pairs(batch)).float().relu().chunk(2))
        terms = {"loss_inverse_dynamics": model.actions.error(guess, action)}
        if sizes := model.actions.sizes:
            heads = zip(guess.split(sizes, -1), action.split(sizes, -1), strict=True)
            hits = torch.stack([ours.argmax(-1) == taken.argmax(-1) for ours, taken in heads])
            terms["inverse_dynamics_accuracy"] = hits.float().mean(0)
        return self._results(batch, valid, **terms)
