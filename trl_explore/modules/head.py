"""Small networks that follow an encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Head(nn.Sequential):
    """One hidden ReLU layer, for any leading dimensions. The output has the input's dtype.

    With ``layer_norm``, the outputs of both layers are normalised.
    """

    def __init__(
        self, in_features: int, hidden_size: int, out_features: int, *, layer_norm: bool = False
    ) -> None:
        super().__init__(
            nn.Linear(in_features, hidden_size), nn.ReLU(), nn.Linear(hidden_size, out_features)
        )
        self.layer_norm = layer_norm

    def forward(self, state: Tensor, shift: Tensor | None = None) -> Tensor:
        """``shift`` is added to the hidden layer, with its leading dimensions as one."""
        # On a matrix, a compiled backward pass reuses the ReLU's output. On more dimensions it
        # saves a boolean mask, which takes a CPU longer than the layer itself.
        first, activation, last = self
        rows = first(state.reshape(-1, state.shape[-1]))
        rows = self._normalized(rows if shift is None else rows + shift)
        rows = self._normalized(last(activation(rows)))
        return rows.view(*state.shape[:-1], -1).to(state.dtype)

    def _normalized(self, rows: Tensor) -> Tensor:
        return nn.functional.layer_norm(rows, rows.shape[1:]) if self.layer_norm else rows


@torch.no_grad()
def init_orthogonal(network: nn.Module, gain: float = 2**0.5) -> None:
    """Give each linear and convolutional layer orthogonal weights and zero biases."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
            layer.weight.copy_(nn.init.orthogonal_(torch.empty(layer.weight.shape), gain))
            layer.bias.zero_()


def mlp(
    in_features: int,
    hidden_sizes: Sequence[int],
    out_features: int,
    activation: type[nn.Module] = nn.ReLU,
) -> nn.Sequential:
    """Return linear layers with ``activation`` between them."""
    if min([in_features, *hidden_sizes, out_features]) < 1:
        raise ValueError(f"Widths must be positive: {[in_features, *hidden_sizes, out_features]}.")
    layers = nn.Sequential()
    for size in hidden_sizes:
        layers.extend([nn.Linear(in_features, size), activation()])
        in_features = size
    return layers.append(nn.Linear(in_features, out_features))


def normalized_head(in_features: int, hidden_size: int, out_features: int) -> nn.Sequential:
    """Return an MLP whose one hidden layer is normalised before its ReLU."""
    hidden = (
        nn.Linear(in_features, hidden_size),
        nn.LayerNorm(hidden_size, elementwise_affine=False),
    )
    return nn.Sequential(*hidden, nn.ReLU(), nn.Linear(hidden_size, out_features))


def width_of(encoder: nn.Module) -> int:
    """Return the ``out_features`` that a network needs its encoder to declare."""
    if not isinstance(features := getattr(encoder, "out_features", None), int):
        raise ValueError("Set `encoder.out_features` to the width of the encoder's output.")
    return features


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
