"""A trained policy with what it needs to play."""

from collections.abc import Callable
from dataclasses import dataclass

from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase


@dataclass
class Agent:
    """``agent.env.rollout(steps, agent.policy)`` plays it.

    Attributes:
        policy: the TensorDict policy, set up as for evaluation.
        env: a batch of the run's env, with the transforms that the policy reads from.
        networks: what ``weights.pt`` holds, by name.
        attach: appends those transforms to another env that has the same specs.
        gamma: the discount of its score, if that is discounted: one, or one for each env.
    """

    policy: TensorDictModuleBase
    env: EnvBase
    networks: nn.ModuleDict
    attach: Callable[[EnvBase], EnvBase]
    gamma: float | Tensor | None = None
