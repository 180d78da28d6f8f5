"""SAC's networks and actor."""

from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import Bounded
from torchrl.modules import ProbabilisticActor, TanhNormal

from trl_explore.modules.actions import ActionEncoder
from trl_explore.modules.head import mlp, width_of
from trl_explore.modules.ode.planning import check_bounded

_LOG_STD_RANGE = (-5.0, 2.0)


class SquashedPolicy(nn.Module):
    """The mean and standard deviation of a Gaussian, which a tanh maps into the actions' bounds.

    Args:
        encoder: maps observations to ``encoder.out_features`` floats.
        action_spec: one env's bounded, continuous actions.
        hidden_sizes: the widths of the ReLU layers between.

    Example:
        >>> from trl_explore.modules import FlatEncoder
        >>> SquashedPolicy(FlatEncoder((3,)), Bounded(-2, 2, (1,))).sample(torch.ones(5, 3)).shape
        torch.Size([5, 1])
    """

    low: Tensor
    high: Tensor

    def __init__(
        self, encoder: nn.Module, action_spec: Bounded, hidden_sizes: Sequence[int] = (256, 256)
    ) -> None:
        check_bounded(action_spec)
        super().__init__()
        self.register_buffer("low", action_spec.space.low.float().clone())
        self.register_buffer("high", action_spec.space.high.float().clone())
        self.encoder = encoder
        self.head = mlp(width_of(encoder), hidden_sizes, 2 * len(self.low))

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = self.head(self.encoder(observation)).float().chunk(2, dim=-1)
        least, most = _LOG_STD_RANGE
        # The shift makes a new policy's standard deviation about 1.
        return mean, (least + (most - least) * (spread + 0.9).sigmoid()).exp()

    def sample(self, observation: Tensor, *, greedy: bool = False) -> Tensor:
        """Return actions, through which gradients flow."""
        mean, std = self(observation)
        squashed = (mean if greedy else mean + std * torch.randn_like(mean)).tanh()
        return (self.high + self.low) / 2 + (self.high - self.low) / 2 * squashed

    def as_probabilistic(self, observation_key: NestedKey = "observation") -> ProbabilisticActor:
        """Return it as TorchRL's ``SACLoss`` takes it. Move it to its device first."""
        return ProbabilisticActor(
            TensorDictModule(self, [observation_key], ["loc", "scale"]),
            in_keys=["loc", "scale"],
            distribution_class=TanhNormal,
            distribution_kwargs={"low": self.low, "high": self.high, "safe_tanh": False},
        )


class SoftCritic(nn.Module):
    """``Q(observation, action)``, as ``[N, 1]``: ReLU layers on the encoding beside the action."""

    def __init__(
        self, encoder: nn.Module, action_spec: Bounded, hidden_sizes: Sequence[int] = (256, 256)
    ) -> None:
        super().__init__()
        self.encoder, self.actions = encoder, ActionEncoder(action_spec, rescale=True)
        width = width_of(encoder) + self.actions.out_features
        self.head = mlp(width, hidden_sizes, 1)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.head(torch.cat([self.encoder(observation), self.actions(action)], -1)).float()


class SquashedActor(TensorDictModuleBase):
    """Write ``"action"`` from a :class:`SquashedPolicy`, which is shared and not copied.

    Args:
        policy: the network.
        view: what the observation passes first, such as an ``ObservationView``.
        greedy: whether it takes the Gaussian's mean.

    Attributes:
        at_random: a buffer. While it is true, actions are uniform within their bounds.
    """

    at_random: Tensor

    def __init__(
        self, policy: SquashedPolicy, view: nn.Module | None = None, *, greedy: bool = False
    ) -> None:
        super().__init__()
        self.policy, self.view, self.greedy = policy, view or nn.Identity(), greedy
        self.in_keys, self.out_keys = ["observation"], ["action"]
        self.register_buffer("at_random", policy.low.new_zeros((), dtype=torch.bool))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        policy = self.policy
        action = policy.sample(self.view(tensordict["observation"]), greedy=self.greedy)
        if not self.greedy:
            uniform = policy.low + (policy.high - policy.low) * torch.rand_like(action)
            action = torch.where(self.at_random, uniform, action)
        return tensordict.set("action", action)
