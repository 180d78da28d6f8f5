"""What bonuses predict with: models of one step, of an episode, and of another agent."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trl_explore.modules.actions import ActionEncoder
from trl_explore.modules.gru import ResetGRU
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


class LatentPredictor(nn.Module):
    """Predict the next embedding from the episode's embeddings and actions so far.

    ``h' = GRU(relu(affine([z, a])), h)`` and ``z' = MLP(h')`` (Ermolov and Sebe 2020,
    arXiv:2010.02302). The paper's Atari model has no ReLU before the GRU.

    Example:
        >>> predictor = LatentPredictor(4, 2, hidden_size=16)
        >>> inputs = predictor.embed(torch.zeros(3, 4), torch.zeros(3, 2))
        >>> predictor.head(predictor.gru(inputs, torch.zeros(3, 16))).shape
        torch.Size([3, 4])
    """

    def __init__(
        self, embedding_size: int, action_size: int, *, input_size: int = 32, hidden_size: int = 128
    ) -> None:
        super().__init__()
        self.input = nn.Linear(embedding_size + action_size, input_size)
        self.gru = ResetGRU(input_size, hidden_size)
        self.head = Head(hidden_size, hidden_size, embedding_size)

    def embed(self, embedding: Tensor, action: Tensor) -> Tensor:
        """Return the GRU's input for an embedding and an encoded action."""
        return self.input(torch.cat([embedding, action], dim=-1)).relu()


class CPCPredictor(nn.Module):
    """Sum an episode up in a context, and predict the next embedding from it.

    ``c' = GRU([relu(z), a], c)``, and the prediction of ``z'`` is an affine map of ``c'``
    (van den Oord et al. 2018, arXiv:1807.03748, conditioned on actions).

    Args:
        embedding_size: the encoder's width.
        actions: maps actions to float vectors.
        hidden_size: the context's width.
        temperature: with None, a prediction's score is its dot product with an embedding.
            Otherwise it is their cosine over this.
    """

    def __init__(
        self,
        embedding_size: int,
        actions: ActionEncoder,
        hidden_size: int = 512,
        *,
        temperature: float | None = None,
    ) -> None:
        super().__init__()
        if temperature is not None and temperature <= 0:
            raise ValueError(f"temperature must be positive or None, got {temperature}.")
        self.embedding_size, self.actions, self.temperature = embedding_size, actions, temperature
        self.gru = ResetGRU(embedding_size + actions.out_features, hidden_size)
        self.head = nn.Linear(hidden_size, embedding_size)

    def embed(self, embedding: Tensor, action: Tensor) -> Tensor:
        """Return the GRU's input for an embedding, and an action as the env takes it."""
        return torch.cat([embedding.relu(), self.actions(action)], dim=-1)

    def queries_and_keys(self, context: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return two ``[N, D]`` matrices, whose dot products score predictions against targets."""
        queries, keys = self.head(context.flatten(0, -2)), target.flatten(0, -2)
        if self.temperature is None:
            return queries, keys
        return nn.functional.normalize(queries) / self.temperature, nn.functional.normalize(keys)


class OtherAgentModel(nn.Module):
    """Predict what a peer does while we act, as independent choices.

    A GRU reads our embedding and both agents' previous actions. Our present action enters only
    after it, so that trying another costs one addition and one small layer.

    Args:
        embedding_size: the width of our observation's embedding.
        action_size: the width of our encoded action.
        peer_sizes: the choices in each part of the peer's action.
        hidden_size: the width of the GRU and of the layer after it.

    Example:
        >>> model = OtherAgentModel(8, 3, [5, 2], hidden_size=16)
        >>> [logs.shape for logs in model.predict(torch.zeros(4, 16), torch.zeros(4, 3))]
        [torch.Size([4, 5]), torch.Size([4, 2])]
    """

    def __init__(
        self,
        embedding_size: int,
        action_size: int,
        peer_sizes: Sequence[int],
        hidden_size: int = 32,
    ) -> None:
        super().__init__()
        self.peer_sizes = list(peer_sizes)
        self.input = nn.Linear(embedding_size + action_size + sum(peer_sizes), hidden_size)
        self.gru = ResetGRU(hidden_size, hidden_size)
        self.from_state = nn.Linear(hidden_size, hidden_size)
        self.from_action = nn.Linear(action_size, hidden_size, bias=False)
        self.output = nn.Linear(hidden_size, sum(peer_sizes))

    def embed(self, embedding: Tensor, previous_actions: Tensor) -> Tensor:
        """Return the GRU's input. The actions are ours and then the peer's, one-hot."""
        return self.input(torch.cat([embedding, previous_actions], dim=-1)).relu()

    def predict(self, state: Tensor, action: Tensor) -> list[Tensor]:
        """Return each part's log-probabilities."""
        logits = self.output((self.from_state(state) + self.from_action(action)).relu())
        return [part.log_softmax(-1) for part in logits.float().split(self.peer_sizes, -1)]

    def predict_all(self, state: Tensor, actions: Tensor) -> list[Tensor]:
        """Return ``[N, choices, U]`` probabilities, for ``N`` states and ``U`` actions."""
        # The long dimension goes last: a softmax over five adjacent numbers does not vectorise.
        hidden = (self.from_state(state).unsqueeze(-1) + self.from_action(actions).T).relu_()
        weight = self.output.weight.expand(len(state), -1, -1)
        logits = torch.baddbmm(self.output.bias.unsqueeze(-1), weight, hidden)
        return [part.softmax(1) for part in logits.float().split(self.peer_sizes, 1)]
