"""TorchRL's DQN loss, on windows of experience."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import QValueModule
from torchrl.objectives import DQNLoss

from trl_explore.modules.dqn import with_mask_key
from trl_explore.objectives.common import ReducingLoss, Reduction, list_in_keys
from trl_explore.objectives.transitions import (
    BASE_GAMMA,
    discount_asked_for,
    fold_steps,
    transition_keys,
    window_weights,
)


class _ActionValues(TensorDictSequential):
    """Takes gradients only for steps that have an action. The next states in a target have none.

    An encoder with batch norm or dropout can then tell the pass that trains it from the others.
    """

    def forward(self, steps: TensorDictBase) -> TensorDictBase:
        is_trained = steps.get(self[1].out_keys[0], None) is not None
        with torch.set_grad_enabled(is_trained and torch.is_grad_enabled()):
            return super().forward(steps)


class NStepDQNLoss(DQNLoss):
    """TorchRL's ``DQNLoss`` with n-step targets, true importance weights and absolute TD errors.

    A ``[B, n]`` batch is ``B`` windows, each learned from at its first step. The target sums the
    rewards up to the window's or the episode's end, and bootstraps from the true last observation
    unless the episode terminated. A ``[B]`` batch is single steps.

    It reads ``in_keys`` and ``"action"`` (index or one-hot), and under ``"next"`` ``in_keys``,
    ``"reward"``, ``"done"`` and ``"terminated"``. If present, ``"priority_weight"`` multiplies each
    window's loss, ``"gamma"`` is each step's own discount, and ``("next", "elapsed")`` is the power
    that a step's discount is raised to. It returns ``loss_q`` and ``td_error_mean``, and writes
    each window's absolute error to the batch as ``"td_error"``. Move the target network with
    TorchRL's ``SoftUpdate`` or ``HardUpdate``.

    Args:
        network: maps ``in_keys`` to each action's value. It is shared and not copied. No action
            valued at ``-inf`` is bootstrapped from.
        gamma: the discount.
        double: whether the online network chooses the next action (van Hasselt et al. 2016).
        distance: ``"huber"``, with threshold 1, or ``"squared"``.
        in_keys: the network's arguments, apart from its action mask.
        augment: a transform of the ``[B]`` transitions that the windows become.
        reduction: ``"mean"`` or ``"sum"`` over windows, or ``"none"``.

    Example:
        >>> from torchrl.objectives import SoftUpdate
        >>> from trl_explore.envs import Labyrinth
        >>> from trl_explore.modules import FlatEncoder, QNetwork
        >>> loss = NStepDQNLoss(QNetwork(FlatEncoder((4,)), 4))
        >>> target = SoftUpdate(loss, tau=0.01)
        >>> loss(Labyrinth(num_envs=8).rollout(3))["loss_q"].backward()
        >>> target.step()
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        gamma: float = 0.99,
        double: bool = True,
        distance: Literal["huber", "squared"] = "huber",
        in_keys: Sequence[NestedKey] = ("observation",),
        augment: Callable[[TensorDictBase], TensorDictBase] | None = None,
        reduction: Reduction = "mean",
    ) -> None:
        if distance not in ("huber", "squared") or not 0 <= gamma <= 1:
            raise ValueError(
                f"Need a 'huber' or 'squared' distance and gamma in [0, 1], got {distance!r} and "
                f"{gamma}."
            )
        in_keys = with_mask_key(in_keys, network)
        values = _ActionValues(
            TensorDictModule(network, list(in_keys), ["action_value"]),
            QValueModule(action_space="categorical"),
        )
        super().__init__(
            values,
            loss_function="smooth_l1" if distance == "huber" else "l2",
            double_dqn=double,
            action_space="categorical",
            reduction="none",
            use_prioritized_weights=False,  # It would divide them by their sum.
        )
        super().make_value_estimator(gamma=BASE_GAMMA)
        self.discount, self.augment, self.observation_keys = gamma, augment, list(in_keys)
        self.windows = ReducingLoss(reduction)
        list_in_keys(self)

    def _forward_value_estimator_keys(self, **keys: NestedKey) -> None:
        """``set_keys`` calls this. The estimator sees transitions with the usual names."""
        choice = self.value_network[1]
        choice.out_keys = [self.tensor_keys.action, *choice.out_keys[1:]]
        list_in_keys(self)

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Self:
        """Set ``gamma``, as on TorchRL's losses."""
        self.discount = discount_asked_for(value_type, hyperparams)
        return self

    def _set_in_keys(self) -> None:
        self._in_keys = transition_keys(self.__dict__.get("observation_keys", ()), self.tensor_keys)

    @property
    def out_keys(self) -> list[str]:
        return ["loss_q", "td_error_mean"]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        keys = self.tensor_keys
        steps = fold_steps(batch, self.discount, self.observation_keys, keys, self)
        steps.set(keys.action, _as_index(steps.pop("action")))
        steps = steps if self.augment is None else self.augment(steps)
        loss = super().forward(steps)["loss"]
        error = steps.get(keys.priority).sqrt()
        batch.set(keys.priority, error.expand(batch.shape) if batch.ndim == 2 else error[:, 0])
        loss = self.windows._reduce(loss, window_weights(batch, keys.priority_weight))
        return TensorDict({"loss_q": loss, "td_error_mean": error.mean()}, batch_size=[])


def _as_index(action: Tensor) -> Tensor:
    is_one_hot = action.ndim == 2 and action.shape[1] > 1
    return action.float().argmax(1) if is_one_hot else action.flatten().to(torch.long)
