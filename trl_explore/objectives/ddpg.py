"""TorchRL's DDPG loss, discounted by elapsed time."""

from collections.abc import Sequence
from typing import Any, Self

from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.objectives import DDPGLoss

from trl_explore.objectives.common import ReducingLoss, Reduction, list_in_keys
from trl_explore.objectives.transitions import (
    BASE_GAMMA,
    discount_asked_for,
    fold_steps,
    transition_keys,
    window_weights,
)


class NStepDDPGLoss(DDPGLoss):
    """TorchRL's ``DDPGLoss`` on the batches of :class:`NStepDQNLoss`, with the same discounting.

    The critic's target is ``r + gamma^elapsed Q_target(s', policy_target(s'))``. It returns
    ``loss_value``, ``loss_actor`` and ``q_value``, and writes the absolute ``"td_error"``.

    Args:
        policy: maps ``in_keys`` to an action.
        critic: maps ``in_keys`` and an action to ``[N, 1]``.
        gamma: the discount of one unit of time.
        in_keys: the state, such as ``["observation", "latent"]``.
        reduction: ``"mean"`` or ``"sum"`` over windows, or ``"none"``.

    Example:
        >>> from trl_explore.envs import GymVectorEnv
        >>> from trl_explore.modules import ActionCritic, DeterministicPolicy, FlatEncoder
        >>> from torchrl.objectives import SoftUpdate
        >>> env, encoder = GymVectorEnv.from_id("Pendulum-v1", 4), FlatEncoder((3,))
        >>> policy = DeterministicPolicy(encoder, env.action_spec_unbatched)
        >>> loss = NStepDDPGLoss(policy, ActionCritic(encoder, 1))
        >>> target = SoftUpdate(loss, tau=0.001)
        >>> loss(env.rollout(1))["loss_value"].backward()
    """

    def __init__(
        self,
        policy: nn.Module,
        critic: nn.Module,
        *,
        gamma: float = 0.99,
        in_keys: Sequence[NestedKey] = ("observation",),
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(
            TensorDictModule(policy, list(in_keys), ["action"]),
            TensorDictModule(critic, [*in_keys, "action"], ["state_action_value"]),
            delay_actor=True,
            reduction="none",
            use_prioritized_weights=False,
        )
        super().make_value_estimator(gamma=BASE_GAMMA)
        self.discount, self.observation_keys = gamma, list(in_keys)
        self.windows = ReducingLoss(reduction)
        list_in_keys(self)

    def _forward_value_estimator_keys(self, **keys: NestedKey) -> None:
        """``set_keys`` calls this. The estimator sees transitions with the usual names."""
        list_in_keys(self)

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Self:
        """Set ``gamma``, as on TorchRL's losses."""
        self.discount = discount_asked_for(value_type, hyperparams)
        return self

    def _set_in_keys(self) -> None:
        self._in_keys = transition_keys(self.__dict__.get("observation_keys", ()), self.tensor_keys)

    @property
    def out_keys(self) -> list[str]:
        return ["loss_value", "loss_actor", "q_value"]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        keys = self.tensor_keys
        results = super().forward(
            fold_steps(batch, self.discount, self.observation_keys, keys, self)
        )
        error = results["td_error"].sqrt()
        batch.set(
            keys.priority, error.unsqueeze(1).expand(batch.shape) if batch.ndim == 2 else error
        )
        weight = window_weights(batch, keys.priority_weight)
        losses = {x: self.windows._reduce(results[x], weight) for x in ("loss_value", "loss_actor")}
        return TensorDict(
            {**losses, "q_value": results["pred_value"].mean().detach()}, batch_size=[]
        )
