"""Invariant information clustering."""

from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_explore.functional.masks import blank
from trl_explore.functional.statistics import cluster_information
from trl_explore.modules import ClusterEncoder
from trl_explore.objectives.encoder import EncoderLoss
from trl_explore.transforms.networks import Sized


class IICLoss(EncoderLoss):
    """Put nearby observations in one cluster, and use all clusters (Ji et al. 2019).

    ``loss_iic`` is minus the mutual information between the two assignments of a pair, averaged
    over the heads, the over-clustering one included (arXiv:1807.06653). It belongs to the whole
    batch, so it has no ``reduction``. ``iic_information`` is the selected head's: 0 at chance, and
    ``ln K`` at best. It reads ``"observation"`` and ``("next", "observation")``.

    Args:
        encoder: the trunk and its heads. ``from_env`` wraps any other encoder in one, and takes
            ``clusters``, ``heads`` and ``overclustering``.
        select_after: the calls of :meth:`after_update` after which the head with the most
            information of late becomes the encoder's output, for good.
        window: the latest updates that the choice rests on.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=4)
        >>> loss = IICLoss.from_env(env, clusters=4, select_after=1)
        >>> loss(env.rollout(8))["loss_iic"].backward()
        >>> loss.after_update()
        >>> loss.encoder.is_selected
        tensor([True])
    """

    def __init__(
        self, encoder: ClusterEncoder, *, select_after: int = 1000, window: int = 256
    ) -> None:
        if not isinstance(encoder, ClusterEncoder):
            raise ValueError("IIC trains heads: wrap the encoder in a ClusterEncoder.")
        if min(select_after, window) < 1:
            raise ValueError(f"Expected positive counts, got {select_after=}, {window=}.")
        super().__init__(encoder, "mean")
        self.select_after = select_after
        # With the heads, so that whoever saves those can resume.
        self.heads.register_buffer("latest", torch.zeros(1, encoder.num_heads))
        self.heads.register_buffer("history", torch.zeros(window, encoder.num_heads))
        self.heads.register_buffer("updates", torch.zeros(1, dtype=torch.long))

    @classmethod
    def _from_sizes(cls, sized: Sized, **options: Any) -> Self:
        own = {name: options.pop(name) for name in ("select_after", "window") if name in options}
        if isinstance(sized.encoder, ClusterEncoder):
            return cls(sized.encoder, **own, **options)
        return cls(ClusterEncoder(sized.encoder, sized.width, **options), **own)

    def _returns(self) -> list[str]:
        return ["loss_iic", "iic_information"]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        main, many = self.encoder.all_heads(self._pairs(batch))
        valid = self._valid(batch)

        def information(chances: Tensor) -> Tensor:
            first, second = chances.chunk(2, dim=1)
            return cluster_information(blank(first.transpose(0, 1), valid).transpose(0, 1), second)

        each = information(main)
        if torch.is_grad_enabled():  # Scoring held-out pairs has no say in the choice.
            self.heads.latest.copy_(each.detach())
        every = torch.cat([each, information(many.unsqueeze(0))]) if many.numel() else each
        shown = each.detach().index_select(0, self.encoder.selected).squeeze(0)
        return TensorDict({"loss_iic": -every.mean(), "iic_information": shown}, batch_size=[])

    def after_update(self) -> None:
        heads = self.heads
        heads.history.index_copy_(0, heads.updates % len(heads.history), heads.latest)
        heads.updates += 1
        now = (heads.updates >= self.select_after) & ~self.encoder.is_selected
        best = self.heads.history.sum(0).argmax()
        self.encoder.selected.copy_(best.where(now, self.encoder.selected))
        self.encoder.is_selected |= now

    def restart(self) -> None:
        for record in self.heads.buffers():
            record.zero_()
