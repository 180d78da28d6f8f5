"""DDPG's networks and actor."""

from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import Bounded

from trl_explore.modules.head import mlp, width_of
from trl_explore.modules.ode.planning import check_bounded


class DeterministicPolicy(nn.Module):
    """An encoder, ReLU layers, and a tanh stretched to the actions' bounds.

    Args:
        encoder: maps the state's tensors to ``encoder.out_features`` floats.
        action_spec: one env's bounded, continuous actions.
        hidden_sizes: the widths of the layers between.
    """

    middle: Tensor
    reach: Tensor

    def __init__(
        self, encoder: nn.Module, action_spec: Bounded, hidden_sizes: Sequence[int] = (64, 64)
    ) -> None:
        check_bounded(action_spec)
        super().__init__()
        low, high = action_spec.space.low.float(), action_spec.space.high.float()
        self.register_buffer("middle", (high + low) / 2)
        self.register_buffer("reach", (high - low) / 2)
        self.encoder, self.head = encoder, mlp(width_of(encoder), hidden_sizes, len(low))

    def forward(self, *state: Tensor) -> Tensor:
        return self.middle + self.reach * self.head(self.encoder(*state)).float().tanh()

    def saturation(self, *state: Tensor) -> Tensor:
        """Return the mean square of how far the tanh's inputs lie outside ``[-1, 1]``.

        A saturated tanh passes no gradient, so an actor that an early critic has pushed to the
        bounds stays there. Add a little of this to the actor's loss to prevent that.
        """
        return (self.head(self.encoder(*state)).float().abs() - 1).relu().square().mean()


class _NormalizedReLU(nn.Module):
    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.layer_norm(rows, rows.shape[-1:]).relu()


class ActionCritic(nn.Module):
    """``Q(*state, action)``, as ``[N, 1]``. The action joins after the first layer.

    With ``layer_norm``, each hidden layer is normalised, which bounds the values of unseen actions.

    Attributes:
        actions: encodes the action first. By default it is taken as it is.
    """

    def __init__(
        self,
        encoder: nn.Module,
        action_size: int,
        hidden_sizes: Sequence[int] = (64, 64),
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.encoder, self.first = encoder, nn.Linear(width_of(encoder), hidden_sizes[0])
        activation = _NormalizedReLU if layer_norm else nn.ReLU
        self.activation = activation()
        self.head = mlp(hidden_sizes[0] + action_size, hidden_sizes[1:], 1, activation)
        self.actions: nn.Module = nn.Identity()

    def forward(self, *inputs: Tensor) -> Tensor:
        features = self.activation(self.first(self.encoder(*inputs[:-1])))
        action = self.actions(inputs[-1]).to(features.dtype)
        return self.head(torch.cat([features, action], dim=-1)).float()


class NoisyActor(TensorDictModuleBase):
    """Add Gaussian noise to a :class:`DeterministicPolicy`, and clip to the actions' bounds.

    Args:
        policy: is shared and not copied.
        noise: the spread, as a share of half the actions' range. It becomes a buffer.
        in_keys: the policy's arguments.
    """

    noise: Tensor

    def __init__(
        self,
        policy: DeterministicPolicy,
        noise: float = 0.1,
        *,
        in_keys: Sequence[NestedKey] = ("observation",),
    ) -> None:
        super().__init__()
        self.policy, self.in_keys, self.out_keys = policy, list(in_keys), ["action"]
        self.register_buffer("noise", policy.reach.new_tensor(noise))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        policy = self.policy
        action = policy(*(tensordict[key] for key in self.in_keys))
        action = action + self.noise * policy.reach * torch.randn_like(action)
        bounds = policy.middle - policy.reach, policy.middle + policy.reach
        return tensordict.set("action", action.clamp(*bounds))
