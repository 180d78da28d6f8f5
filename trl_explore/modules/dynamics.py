"""One-step models in an embedding space."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trl_explore.modules.encoders import ActionEncoder
from trl_explore.modules.head import Head


class InverseModel(nn.Module):
    """Predict the action from the embeddings before and after it."""

    def __init__(self, embedding_size: int, actions: ActionEncoder, hidden_size: int) -> None:
        super().__init__()
        self.embedding_size, self.actions = embedding_size, actions
        self.mlp = Head(2 * embedding_size, hidden_size, actions.out_features)

    def guess(self, embedding: Tensor, next_embedding: Tensor) -> Tensor:
        """Return each action's logit, or a continuous action."""
        return self.mlp(torch.cat([embedding, next_embedding], dim=-1))

    def forward(self, embedding: Tensor, next_embedding: Tensor, encoded_action: Tensor) -> Tensor:
        """Return the guess's error: cross-entropy, or for continuous actions the squared error."""
        return self.actions.error(self.guess(embedding, next_embedding), encoded_action)


class ForwardModel(Head):
    """Predict the next embedding from an embedding and an encoded action."""

    def __init__(self, embedding_size: int, action_size: int, hidden_size: int) -> None:
        super().__init__(embedding_size + action_size, hidden_size, embedding_size)

    def forward(self, embedding: Tensor, encoded_action: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(torch.cat([embedding, encoded_action], dim=-1))


class ForwardEnsemble(nn.Module):
    """Several :class:`ForwardModel`, each with its own weights, run as two matrix products.

    Example:
        >>> ForwardEnsemble(8, 2, 16, members=5)(torch.zeros(3, 8), torch.zeros(3, 2)).shape
        torch.Size([5, 3, 8])
    """

    def __init__(
        self, embedding_size: int, action_size: int, hidden_size: int, members: int
    ) -> None:
        super().__init__()
        if members < 2:
            raise ValueError(f"An ensemble needs at least 2 members, got {members}.")
        self.first = nn.Linear(embedding_size + action_size, members * hidden_size)
        self.weight = nn.Parameter(torch.empty(members, hidden_size, embedding_size))
        self.bias = nn.Parameter(torch.empty(members, 1, embedding_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5  # As in `nn.Linear`.
        for values in (self.weight, self.bias):
            nn.init.uniform_(values, -bound, bound)

    def forward(self, embedding: Tensor, encoded_action: Tensor) -> Tensor:
        """Return ``[members, N, D]`` predictions for ``[N, D]`` embeddings."""
        hidden = self.first(torch.cat([embedding, encoded_action], dim=-1)).relu()
        hidden = hidden.view(len(hidden), len(self.weight), -1).transpose(0, 1)
        return torch.baddbmm(self.bias, hidden, self.weight).to(embedding.dtype)


class MLPEnsemble(nn.Module):
    """Several ReLU networks on the same input, run as one batched product for each layer.

    Example:
        >>> MLPEnsemble(8, [16, 16], 2, members=5)(torch.zeros(3, 8)).shape
        torch.Size([5, 3, 2])
    """

    def __init__(
        self, in_features: int, hidden_sizes: Sequence[int], out_features: int, members: int
    ) -> None:
        super().__init__()
        if members < 2:
            raise ValueError(f"An ensemble needs at least 2 members, got {members}.")
        self.in_features, self.out_features = in_features, out_features
        layers = list(itertools.pairwise([in_features, *hidden_sizes, out_features]))
        self.weights = nn.ParameterList([torch.empty(members, x, y) for x, y in layers])
        self.biases = nn.ParameterList([torch.empty(members, 1, y) for _, y in layers])
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight, bias in zip(self.weights, self.biases, strict=True):
            for values in (weight, bias):  # As in `nn.Linear`.
                nn.init.uniform_(values, -(weight.shape[1] ** -0.5), weight.shape[1] ** -0.5)

    def forward(self, inputs: Tensor, *, frozen: bool = False) -> Tensor:
        """Return ``[members, N, out_features]``. If ``frozen``, the weights get no gradient."""
        hidden = inputs.expand(len(self.weights[0]), *inputs.shape)
        for place, layer in enumerate(zip(self.weights, self.biases, strict=True)):
            weight, bias = (x.detach() for x in layer) if frozen else layer
            hidden = torch.baddbmm(bias, hidden.relu() if place else hidden, weight)
        return hidden.to(inputs.dtype)
