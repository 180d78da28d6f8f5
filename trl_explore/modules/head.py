"""Small MLPs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Head(nn.Sequential):
    """One hidden ReLU layer, for any leading dimensions. The output has the input's dtype.

    With ``layer_norm``, the outputs of both layers are normalised.
    """

    layer_norm = False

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
