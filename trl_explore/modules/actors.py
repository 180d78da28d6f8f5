"""Epsilon-greedy acting with a recurrent Q-network."""

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from trl_explore.functional.choices import epsilon_greedy, only_legal
from trl_explore.modules.dqn import with_mask_key
from trl_explore.modules.q_network import RecurrentQNetwork

# What the actor remembers from one step to the next. Replay keeps these at window starts.
MEMORY_KEYS = ("recurrent_state", "prev_action", "prev_reward")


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
