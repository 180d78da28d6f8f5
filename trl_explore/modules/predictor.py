"""The recurrent model behind world-model curiosity."""

import torch
from torch import Tensor, nn

from trl_explore.modules.gru import ResetGRU
from trl_explore.modules.head import Head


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
