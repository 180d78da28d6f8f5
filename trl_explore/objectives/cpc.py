"""Contrastive predictive coding."""

from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDictBase
from torch import nn

from trl_explore.functional.statistics import info_nce
from trl_explore.modules import CPCPredictor
from trl_explore.objectives.common import Reduction
from trl_explore.objectives.encoder import EncoderLoss
from trl_explore.transforms.batches import RowReader
from trl_explore.transforms.keys import next_key
from trl_explore.transforms.networks import Sized


class CPCLoss(EncoderLoss):
    """Pick out each step's next embedding, from the episode so far and the action.

    ``loss_cpc`` is InfoNCE of each prediction against all the batch's next embeddings (van den
    Oord et al. 2018, arXiv:1807.03748), and ``cpc_accuracy`` is how often the right one wins.

    It reads ``"observation"``, ``"action"``, ``("next", "observation")`` and ``("next", "done")``
    from sequences, with time last: a rollout, or ``SequenceReplayBuffer.sample_sequences``. The
    context is zero at each row's start and each episode's. So that each frame is encoded once, an
    episode's last step is left out, unless it also ends the row.

    Args:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``.
        predictor: keeps the context. Give both to ``CPCTransform`` to put them on an env.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for one loss a step.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=4)
        >>> CPCLoss.from_env(env, hidden_size=16)(env.rollout(8))["loss_cpc"].backward()
    """

    def __init__(
        self, encoder: nn.Module, predictor: CPCPredictor, *, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(encoder, reduction, predictor=predictor)

    @classmethod
    def _from_sizes(cls, sized: Sized, reduction: Reduction = "mean", **options: Any) -> Self:
        predictor = CPCPredictor(sized.width, sized.actions, **options)
        return cls(sized.encoder, predictor, reduction=reduction)

    @property
    def predictor(self) -> CPCPredictor:
        return self.heads.predictor

    def _reads(self) -> list[NestedKey]:
        return [*super()._reads(), self.tensor_keys.action, next_key(self.tensor_keys.done)]

    def _returns(self) -> list[str]:
        return ["loss_cpc", "cpc_accuracy"]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        keys, predictor = self.tensor_keys, self.predictor
        observations, actions = (self._rows(batch, key) for key in (keys.observation, keys.action))
        reader = RowReader(self, keys.observation, keys.done)
        shape = reader.shape(batch)
        _, valid, starts, done = reader.rows(batch, shape)

        last = self._rows(batch, next_key(keys.observation)).unflatten(0, shape)[:, -1:]
        frames = torch.cat([observations.unflatten(0, shape), last], dim=1)
        embeddings = self.encoder(frames.flatten(0, 1)).float().unflatten(0, frames.shape[:2])
        inputs = predictor.embed(embeddings[:, :-1], actions.unflatten(0, shape))
        zeros = inputs.new_zeros(shape[0], predictor.gru.hidden_size)
        contexts = predictor.gru.scan(inputs, zeros, starts)

        goes_on = ~starts if valid is None else ~starts & valid
        counted = torch.cat([goes_on[:, 1:], torch.ones_like(done[:, :1])], dim=1)
        counted = (counted if valid is None else counted & valid).flatten()
        loss, hit = info_nce(*predictor.queries_and_keys(contexts, embeddings[:, 1:]), counted)
        return self._results(batch, counted, loss_cpc=loss, cpc_accuracy=hit)
