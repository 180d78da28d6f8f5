"""A trained policy with what it needs to play."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from trl_explore.runs.deploy.player import Player, Stepper, attach_to_any
from trl_explore.runs.errors import RunError


@dataclass
class Agent:
    """``agent.env.rollout(steps, agent.policy)`` plays it, and so do :meth:`reset` and :meth:`act`.

    Attributes:
        policy: the TensorDict policy, set up as for evaluation.
        env: a batch of the run's env, with the transforms that the policy reads from.
        networks: what ``weights.pt`` holds, by name.
        attach: appends those transforms to another env that has the same specs. A Gymnasium env,
            or a ``GymEnv`` with other specs, is first converted as in training, to a batch of one.
        gamma: the discount of its score, if that is discounted: one, or one for each env.
    """

    policy: TensorDictModuleBase
    env: EnvBase
    networks: nn.ModuleDict
    attach: Callable[[Any], EnvBase]
    gamma: float | Tensor | None = None
    _players: dict[str | None, Player] = field(default_factory=dict, init=False, repr=False)
    _player: Player | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self.attach = functools.partial(attach_to_any, self.env, self.attach)

    def reset(self, task: str | None = None) -> None:
        """Forget the last episode. Call it whenever your env is reset.

        Args:
            task: for a multi-task agent, the id of the env that it is about to play.
        """
        if task not in self._players:
            self._players[task] = Player(Stepper(self.policy, self.env, task))
        self._player = self._players[task]
        self._player.last = None

    def act(
        self,
        observation: Any,
        reward: float | None = None,
        info: Mapping[str, Any] | None = None,
        *,
        action_mask: Any = None,
    ) -> Any:
        """Return the action for one observation, each as the env itself has them.

        Args:
            observation: what the env's ``reset`` or ``step`` returned, after any ``env.wrappers``
                but ``NormalizeObservation``, whose work the agent does itself.
            reward: that step's, which R2D2 needs after its first step. Other agents ignore it.
            info: that step's, if it holds the action mask or ``"elapsed"``.
            action_mask: the legal actions, if the env gives them through a method.
        """
        if self._player is None:
            raise RunError("Call agent.reset() at the start of each episode, before agent.act().")
        return self._player.act(observation, reward, info or {}, action_mask)
