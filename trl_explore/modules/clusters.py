"""An encoder whose embedding is a soft assignment to clusters."""

import torch
from torch import Tensor, nn


class ClusterEncoder(nn.Module):
    """A trunk with several softmax heads, for :class:`~trl_explore.objectives.IICLoss`.

    Calling it gives the ``selected`` head's chances. That is the first until the loss has chosen.

    Args:
        trunk: any module that maps ``[N, *observation]`` to ``[N, trunk_size]``.
        trunk_size: its width.
        clusters: the outputs of each head.
        heads: the heads to choose from. They differ only in their first weights.
        overclustering: one more head has this many times the clusters, and only trains the
            trunk. With 0 there is none.

    Example:
        >>> ClusterEncoder(nn.Linear(3, 8), 8, clusters=4)(torch.zeros(2, 3)).sum(-1).round()
        tensor([1., 1.], grad_fn=<RoundBackward0>)
    """

    selected: Tensor
    is_selected: Tensor

    def __init__(
        self,
        trunk: nn.Module,
        trunk_size: int,
        *,
        clusters: int = 16,
        heads: int = 5,
        overclustering: int = 5,
    ) -> None:
        super().__init__()
        if clusters < 2 or heads < 1 or overclustering < 0:
            raise ValueError(
                "Expected 2 or more clusters, 1 or more heads and an overclustering from 0 up, got "
                f"{clusters=}, {heads=}, {overclustering=}."
            )
        self.trunk, self.out_features, self.num_heads = trunk, clusters, heads
        self.heads = nn.Linear(trunk_size, (heads + overclustering) * clusters)
        self.register_buffer("selected", torch.zeros(1, dtype=torch.long))
        self.register_buffer("is_selected", torch.zeros(1, dtype=torch.bool))

    def reset_parameters(self) -> None:
        self.selected.zero_()
        self.is_selected.zero_()

    def all_heads(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``[heads, N, clusters]`` chances, and the over-clustering head's ``[N, many]``."""
        logits = self.heads(self.trunk(observations).relu()).float()
        width = self.num_heads * self.out_features
        main = logits[:, :width].unflatten(1, (self.num_heads, self.out_features))
        return main.softmax(-1).transpose(0, 1), logits[:, width:].softmax(-1)

    def forward(self, observations: Tensor) -> Tensor:
        return self.all_heads(observations)[0].index_select(0, self.selected).squeeze(0)
