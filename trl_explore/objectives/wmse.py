"""The whitening MSE loss for encoders."""

import functools
from typing import Any, Self

from tensordict import TensorDictBase
from torch import nn

from trl_explore.functional.images import augmented
from trl_explore.functional.statistics import whiten
from trl_explore.objectives.common import Reduction
from trl_explore.objectives.encoder import EncoderLoss
from trl_explore.transforms.networks import Sized


class WMSELoss(EncoderLoss):
    """Pull the embeddings of nearby observations together, after whitening the batch.

    ``loss_wmse`` is the mean squared difference within pairs (Ermolov and Sebe 2020,
    arXiv:2010.02302). Whitening prevents collapse, and is used in the loss only. The loss is 0 when
    pairs coincide and near 2 when they are unrelated. Unlike in the authors' code, a shift repeats
    the edge instead of rolling the image round, and the whitening has a ridge, so identical frames
    are safe. The ridge hides a direction whose variance is far below the mean, so twice the
    variance that it hides is added to the loss. Otherwise, the encoder would learn to collapse.

    It reads ``"observation"`` and ``("next", "observation")``. Use several times as many pairs as
    the embedding has dimensions.

    Args:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``.
        max_shift: each image moves by its own offset of up to this many pixels each way.
            Anything under 36 pixels a side is left as it is.
        colour_jitter: how much each image's colours are changed at random. Colours that last an
            episode change more slowly than anything else, and would otherwise fill the embedding.
        ridge: as in :func:`~trl_explore.functional.statistics.whiten`. A larger one evens out the
            embedding's variances, so that a bonus's error does not come from a few directions.
        may_collapse: add nothing for the hidden variance. The encoder then drops its least steady
            directions, such as those of a distractor, but in a long run it may drop nearly all.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for one loss a pair.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> WMSELoss(nn.Linear(4, 2))(Labyrinth(num_envs=8).rollout(10))["loss_wmse"].backward()
    """

    def __init__(
        self,
        encoder: nn.Module,
        *,
        max_shift: int = 4,
        colour_jitter: float = 0.0,
        ridge: float = 0.1,
        may_collapse: bool = False,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(encoder, reduction)
        self.ridge, self.may_collapse = ridge, may_collapse
        self.augment = functools.partial(
            augmented, max_shift=max_shift, colour_jitter=colour_jitter
        )

    @classmethod
    def _from_sizes(cls, sized: Sized, **options: Any) -> Self:
        return cls(sized.encoder, **options)

    def _returns(self) -> list[str]:
        return ["loss_wmse"]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        observations, valid = self._pairs(batch), self._valid(batch)
        both = None if valid is None else valid.repeat(2)
        first, second = whiten(self.encoder(observations), ridge=self.ridge, valid=both).chunk(2)
        errors = (first - second).square()
        if not self.may_collapse:
            rows = 2 * len(first) if both is None else both.sum().clamp(min=2)
            # Over the batch, each whitened entry's square sums to `rows - 1` if nothing is hidden.
            errors = errors + 2 * (rows - 1) / rows - first.square() - second.square()
        return self._results(batch, valid, loss_wmse=errors.mean(-1))
