"""R2D2's Q-network."""

import torch
from tensordict import NestedKey
from torch import Tensor, nn

from trl_explore.modules.gru import ResetGRU
from trl_explore.modules.head import Head


class RecurrentQNetwork(nn.Module):
    """A GRU over the observation and the previous action and reward, with dueling heads.

    ``Q = V + A - mean(A)`` (Kapturowski et al. 2019). The three stages are apart, so that an actor
    can take one step and a loss can scan a sequence: :meth:`embed`, ``gru`` and :meth:`q_values`.

    Args:
        encoder: maps observations with any leading dimensions to ``encoder.out_features`` floats.
        num_actions: the number of discrete actions.
        input_size: if given, a linear layer of this width and a ReLU mix the encoder's output with
            the previous action and reward. With None, which suits images, the ReLU follows the
            encoder and the three enter the GRU side by side.
        hidden_size: the width of the GRU.
        head_size: the width of each head's hidden layer.
        action_mask_key: where an env marks its legal actions, if it does. The actor and the loss
            then choose among those alone.

    Example:
        >>> from trl_explore.modules import FlatEncoder
        >>> network = RecurrentQNetwork(FlatEncoder((4,)), 2, hidden_size=16)
        >>> inputs = network.embed(torch.zeros(3, 4), torch.zeros(3, 2), torch.zeros(3, 1))
        >>> network.q_values(network.gru(inputs, torch.zeros(3, 16))).shape
        torch.Size([3, 2])
    """

    action_mask_key: NestedKey | None = None

    def __init__(
        self,
        encoder: nn.Module,
        num_actions: int,
        *,
        input_size: int | None = 32,
        hidden_size: int = 128,
        head_size: int = 128,
        action_mask_key: NestedKey | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.num_actions = encoder, num_actions
        self.action_mask_key = action_mask_key
        features = getattr(encoder, "out_features", None)
        if not isinstance(features, int):
            raise ValueError("Set `encoder.out_features` to the width of the encoder's output.")
        features += num_actions + 1
        self.mixes_inputs = bool(input_size)
        self.input = (
            nn.Sequential(nn.Linear(features, input_size), nn.ReLU())
            if input_size
            else nn.Identity()
        )
        self.gru = ResetGRU(input_size or features, hidden_size)
        self.value = Head(hidden_size, head_size, 1)
        self.advantage = Head(hidden_size, head_size, num_actions)

    def embed(self, observation: Tensor, prev_action: Tensor, prev_reward: Tensor) -> Tensor:
        """Return the GRU's input. ``prev_action`` is one-hot, and ``prev_reward`` ``[..., 1]``."""
        features = self.encoder(observation)
        if not self.mixes_inputs:
            features = features.relu()
        return self.input(torch.cat([features, prev_action, prev_reward], dim=-1))

    def q_values(self, state: Tensor) -> Tensor:
        """Return each action's value, in float32 under autocast too."""
        value, advantage = self.value(state), self.advantage(state)
        return value + advantage - advantage.mean(-1, keepdim=True)
