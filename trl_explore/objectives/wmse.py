"""The whitening MSE loss for encoders."""

from dataclasses import dataclass

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn

from trl_explore.functional import random_shift, whiten
from trl_explore.modules.encoders import channels_first, has_channels_last, is_image
from trl_explore.objectives.common import ReducingLoss, Reduction
from trl_explore.transforms.keys import next_key, require


class WMSELoss(ReducingLoss):
    """Pull the embeddings of nearby observations together, after whitening the batch.

    ``loss_wmse`` is the mean squared difference within pairs (Ermolov and Sebe 2020,
    arXiv:2010.02302). Whitening prevents collapse, and is used in the loss only. The loss is 0 when
    pairs coincide and near 2 when they are unrelated. Unlike the authors' code, it has a ridge, so
    identical frames are safe, and a shift repeats the edge instead of rolling the image round.

    It reads ``"observation"`` and ``("next", "observation")`` from a batch of any shape without
    padding: a rollout, or :meth:`~trl_explore.data.SequenceReplayBuffer.sample_pairs`. Use several
    times as many pairs as the embedding has dimensions.

    Args:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``.
        max_shift: each image moves by its own offset of up to this many pixels each way.
            Observations that are not images are left as they are.
        ridge: as in :func:`~trl_explore.functional.whiten`.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for one loss a pair.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> WMSELoss(nn.Linear(4, 2))(Labyrinth(num_envs=8).rollout(10))["loss_wmse"].backward()
    """

    @dataclass
    class _AcceptedKeys:
        observation: NestedKey = "observation"

    default_keys = _AcceptedKeys

    def __init__(
        self,
        encoder: nn.Module,
        *,
        max_shift: int = 4,
        ridge: float = 1e-4,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(reduction)
        self.encoder, self.max_shift, self.ridge = encoder, max_shift, ridge

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        key = self.tensor_keys.observation
        pair = [require(batch, side, self) for side in (key, next_key(key))]
        observations = torch.cat([side.flatten(0, batch.ndim - 1) for side in pair])
        if self.max_shift and is_image(observations.shape[1:]):
            observations = self._shift(observations)
        first, second = whiten(self.encoder(observations), ridge=self.ridge).chunk(2)
        loss = (first - second).square().mean(-1).view(batch.batch_size)
        return TensorDict({"loss_wmse": self._reduce(loss)}, batch_size=[])

    def _shift(self, images: Tensor) -> Tensor:
        shifted = random_shift(channels_first(images), self.max_shift)
        return shifted.permute(0, 2, 3, 1) if has_channels_last(images) else shifted.view_as(images)
