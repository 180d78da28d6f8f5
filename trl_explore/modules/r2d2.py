"""R2D2's recurrent Q-network, and epsilon-greedy acting with it."""

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_explore.functional.choices import epsilon_greedy, only_legal
from trl_explore.modules.actions import with_mask_key
from trl_explore.modules.gru import ResetGRU
from trl_explore.modules.head import Head, width_of

# What the actor remembers from one step to the next. Replay keeps these at window starts.
MEMORY_KEYS = ("recurrent_state", "prev_action", "prev_reward")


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
        features = width_of(encoder) + num_actions + 1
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


def epsilon_ladder(num_envs: int, *, base: float = 0.4, spread: float = 7.0) -> Tensor:
    """Return ``base^(1 + spread i / (N - 1))`` for each env ``i`` of ``N`` (Horgan et al. 2018).

    Example:
        >>> epsilon_ladder(3, base=0.5, spread=2.0)
        tensor([0.5000, 0.2500, 0.1250])
    """
    return base ** (1 + spread * torch.linspace(0, 1, num_envs))


class RecurrentQActor(TensorDictModuleBase):
    """An epsilon-greedy policy on a :class:`RecurrentQNetwork`, with one epsilon per env.

    It reads the observation, ``"recurrent_state"``, ``"prev_action"`` and ``"prev_reward"``, which
    :class:`~trl_explore.transforms.AgentMemory` adds to an env. It writes the action and
    ``("next", "recurrent_state")``.

    It explores whatever TorchRL's exploration type is, since R2D2 is also evaluated with a small
    epsilon. ``epsilon`` is a buffer: change it in place, and compiled and graphed actors follow.

    Args:
        network: the Q-network, which is shared and not copied.
        epsilon: one chance of a random action for all envs, or one for each.
        one_hot: whether the env takes one-hot actions, as TorchRL's ``GymEnv`` does by default.
        observation_key: where the observation is.
        action_key: where the action goes.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> from trl_explore.modules import FlatEncoder
        >>> from trl_explore.transforms import AgentMemory
        >>> network = RecurrentQNetwork(FlatEncoder((4,)), 4, hidden_size=16)
        >>> env = Labyrinth(num_envs=8).append_transform(AgentMemory(16))
        >>> env.rollout(3, RecurrentQActor(network, epsilon_ladder(8)))["action"].shape
        torch.Size([8, 3])
    """

    epsilon: Tensor

    def __init__(
        self,
        network: RecurrentQNetwork,
        epsilon: float | Tensor,
        *,
        one_hot: bool = False,
        observation_key: NestedKey = "observation",
        action_key: NestedKey = "action",
    ) -> None:
        super().__init__()
        self.network, self.one_hot = network, one_hot
        epsilon = torch.as_tensor(epsilon, dtype=torch.float32)
        if not ((epsilon >= 0) & (epsilon <= 1)).all():
            raise ValueError(f"epsilon must lie between 0 and 1, got {epsilon.tolist()}.")
        self.register_buffer("epsilon", epsilon.to(network.gru.weight_hh.device, copy=True))
        self.in_keys = with_mask_key([observation_key, *MEMORY_KEYS], network)
        self.out_keys = [action_key, ("next", "recurrent_state")]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs = [tensordict.get(key, None) for key in self.in_keys]
        if any(value is None for value in inputs):
            raise KeyError(
                f"The actor reads {self.in_keys}, but was given {list(tensordict.keys())}. "
                "Append AgentMemory to the env."
            )
        observation, state, prev_action, prev_reward, *mask = inputs
        state = self.network.gru(self.network.embed(observation, prev_action, prev_reward), state)
        values = self.network.advantage(state)  # The value head favours no action.
        if mask:
            action = epsilon_greedy(only_legal(values, mask[0]), self.epsilon)
        else:
            greedy = values.argmax(-1)
            explore = torch.rand(greedy.shape, device=greedy.device) < self.epsilon
            action = torch.where(explore, torch.randint_like(greedy, values.shape[-1]), greedy)
        if self.one_hot:
            action = torch.nn.functional.one_hot(action, self.network.num_actions)
        return tensordict.set(self.out_keys[0], action).set(self.out_keys[1], state)
