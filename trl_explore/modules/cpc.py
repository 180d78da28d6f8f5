"""The networks of contrastive predictive coding."""

import torch
from torch import Tensor, nn

from trl_explore.modules.encoders import ActionEncoder
from trl_explore.modules.gru import ResetGRU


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
