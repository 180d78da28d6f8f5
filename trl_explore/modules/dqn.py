"""DQN's network and actor."""

from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_explore.functional.choices import boltzmann, epsilon_greedy, only_legal
from trl_explore.modules.head import mlp


class QNetwork(nn.Module):
    """An encoder, then ReLU layers, then one value for each action.

    Args:
        encoder: maps observations with any leading dimensions to ``encoder.out_features`` floats.
        num_actions: the number of discrete actions.
        hidden_sizes: the widths of the layers between.
        action_mask_key: where an env marks its legal actions, if it does. The mask is then the
            network's last argument, and an illegal action is valued at ``-inf``.

    Example:
        >>> from trl_explore.modules import FlatEncoder
        >>> QNetwork(FlatEncoder((4,)), 2)(torch.zeros(3, 4)).shape
        torch.Size([3, 2])
    """

    action_mask_key: NestedKey | None = None

    def __init__(
        self,
        encoder: nn.Module,
        num_actions: int,
        hidden_sizes: Sequence[int] = (128, 128),
        *,
        action_mask_key: NestedKey | None = None,
    ) -> None:
        super().__init__()
        features = getattr(encoder, "out_features", None)
        if not isinstance(features, int):
            raise ValueError("Set `encoder.out_features` to the width of the encoder's output.")
        self.encoder, self.head = encoder, mlp(features, hidden_sizes, num_actions)
        self.action_mask_key = action_mask_key

    def forward(self, *state: Tensor) -> Tensor:
        if self.action_mask_key is None:
            return self.head(self.encoder(*state)).float()
        return only_legal(self.head(self.encoder(*state[:-1])).float(), state[-1])


def with_mask_key(in_keys: Sequence[NestedKey], network: nn.Module) -> list[NestedKey]:
    """Return ``in_keys``, followed by the network's ``action_mask_key`` if it has one."""
    key = getattr(network, "action_mask_key", None)
    return [*in_keys, *([] if key is None or key in in_keys else [key])]


class QActor(TensorDictModuleBase):
    """Act on a feed-forward Q-network: epsilon-greedy, Boltzmann, or both.

    With chance ``epsilon`` any action is taken. Otherwise it is the best, with ties broken at
    random, or given a ``temperature`` one drawn in proportion to ``exp(Q / temperature)``. An
    action valued at ``-inf`` is never taken. It explores whatever TorchRL's exploration type is.
    Both settings are buffers: change them in place, and compiled and graphed actors follow.

    Args:
        network: maps ``in_keys`` to each action's value. It is shared and not copied.
        epsilon: one number, or one for each env.
        temperature: likewise. Higher is more random.
        in_keys: the network's arguments, apart from its action mask.
        action_key: where the action goes.
        one_hot: whether the env takes one-hot actions, as TorchRL's ``GymEnv`` does by default.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> from trl_explore.modules import FlatEncoder
        >>> actor = QActor(QNetwork(FlatEncoder((4,)), 4), temperature=0.5)
        >>> Labyrinth(num_envs=8).rollout(3, actor)["action"].shape
        torch.Size([8, 3])
    """

    epsilon: Tensor
    temperature: Tensor | None

    def __init__(
        self,
        network: nn.Module,
        epsilon: float | Tensor = 0.0,
        temperature: float | Tensor | None = None,
        *,
        in_keys: Sequence[NestedKey] = ("observation",),
        action_key: NestedKey = "action",
        one_hot: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.one_hot = network, one_hot
        self.in_keys, self.out_keys = with_mask_key(in_keys, network), [action_key]
        device = next(network.parameters()).device
        for name, value, most in (("epsilon", epsilon, 1), ("temperature", temperature, torch.inf)):
            if value is not None:
                value = torch.as_tensor(value).to(device, torch.float32, copy=True)
                if not ((value >= 0) & (value <= most)).all():
                    raise ValueError(f"{name} must lie between 0 and {most}, got {value.tolist()}.")
            self.register_buffer(name, value)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        values = self.network(*(tensordict[key] for key in self.in_keys))
        if self.temperature is None:
            action = epsilon_greedy(values, self.epsilon)
        else:
            explore = torch.rand(values.shape[:-1], device=values.device) < self.epsilon
            drawn = boltzmann(values, self.temperature)
            action = torch.where(explore, epsilon_greedy(values, 1.0), drawn)
        if self.one_hot:
            action = nn.functional.one_hot(action, values.shape[-1])
        return tensordict.set(self.out_keys[0], action)
