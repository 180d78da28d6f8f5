"""A recurrent model of another agent."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trl_explore.modules.gru import ResetGRU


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
