"""The small MLP that reads a recurrent state."""

from torch import Tensor, nn


class Head(nn.Sequential):
    """One hidden ReLU layer, for any leading dimensions. The output has the input's dtype."""

    def __init__(self, in_features: int, hidden_size: int, out_features: int) -> None:
        super().__init__(
            nn.Linear(in_features, hidden_size), nn.ReLU(), nn.Linear(hidden_size, out_features)
        )

    def forward(self, state: Tensor) -> Tensor:
        # On a matrix, a compiled backward pass reuses the ReLU's output. On more dimensions it
        # saves a boolean mask, which takes a CPU longer than the layer itself.
        rows = super().forward(state.reshape(-1, state.shape[-1]))
        return rows.view(*state.shape[:-1], -1).to(state.dtype)
