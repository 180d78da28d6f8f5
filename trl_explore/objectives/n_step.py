"""TorchRL's DQN and DDPG losses, on windows of steps that are folded into single transitions."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import QValueModule
from torchrl.objectives import DDPGLoss, DQNLoss

from trl_explore.functional.masks import blank_input
from trl_explore.functional.returns import first_step_return
from trl_explore.modules.actions import with_mask_key
from trl_explore.objectives.common import (
    ReducingLoss,
    Reduction,
    check_learns_from,
    discount_asked_for,
    list_in_keys,
)
from trl_explore.transforms.keys import ELAPSED_KEY, MASK_KEY, next_key, optional_flag, require

# TorchRL discounts by one gamma to the power of "steps_to_next_obs". With this gamma, that power
# can stand for any discount of a transition's own.
_BASE_GAMMA = 0.5


class _OnWindows:
    """What turns one of TorchRL's one-step losses into an n-step loss on windows."""

    tensor_keys: Any

    def _set_up_windows(
        self, gamma: float, observation_keys: Sequence[NestedKey], reduction: Reduction
    ) -> None:
        super().make_value_estimator(gamma=_BASE_GAMMA)  # type: ignore[misc]
        self.discount, self.observation_keys = gamma, list(observation_keys)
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
        seen, keys = self.__dict__.get("observation_keys", ()), self.tensor_keys
        after = (*seen, keys.reward, keys.done, keys.terminated)
        self._in_keys = [*seen, getattr(keys, "action", "action"), *map(next_key, after)]

    def _transitions(self, batch: TensorDictBase) -> TensorDictBase:
        return _fold_steps(batch, self.discount, self.observation_keys, self.tensor_keys, self)

    def _reduce_windows(self, loss: Tensor, batch: TensorDictBase) -> Tensor:
        """Each window has its importance weight, or zero where it begins in padding."""
        weight, valid = (
            optional_flag(batch, x) for x in (self.tensor_keys.priority_weight, MASK_KEY)
        )
        weight = valid if weight is None else blank_input(weight, valid)
        weight = None if weight is None else weight.reshape(len(batch), -1)[:, 0]
        return self.windows._reduce(loss, weight)


class _ActionValues(TensorDictSequential):
    """Takes gradients only for steps that have an action. The next states in a target have none.

    An encoder with batch norm or dropout can then tell the pass that trains it from the others.
    """

    def forward(self, steps: TensorDictBase) -> TensorDictBase:
        is_trained = steps.get(self[1].out_keys[0], None) is not None
        with torch.set_grad_enabled(is_trained and torch.is_grad_enabled()):
            return super().forward(steps)


class NStepDQNLoss(_OnWindows, DQNLoss):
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
        self.augment = augment
        self._set_up_windows(gamma, in_keys, reduction)

    def _forward_value_estimator_keys(self, **keys: NestedKey) -> None:
        choice = self.value_network[1]
        choice.out_keys = [self.tensor_keys.action, *choice.out_keys[1:]]
        super()._forward_value_estimator_keys(**keys)

    @property
    def out_keys(self) -> list[str]:
        return ["loss_q", "td_error_mean"]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        keys, steps = self.tensor_keys, self._transitions(batch)
        steps.set(keys.action, _as_index(steps.pop("action")))
        steps = steps if self.augment is None else self.augment(steps)
        loss = super().forward(steps)["loss"]
        error = steps.get(keys.priority).sqrt()
        batch.set(keys.priority, error.expand(batch.shape) if batch.ndim == 2 else error[:, 0])
        loss = self._reduce_windows(loss, batch)
        return TensorDict({"loss_q": loss, "td_error_mean": error.mean()}, batch_size=[])


def _as_index(action: Tensor) -> Tensor:
    is_one_hot = action.ndim == 2 and action.shape[1] > 1
    return action.float().argmax(1) if is_one_hot else action.flatten().to(torch.long)


class NStepDDPGLoss(_OnWindows, DDPGLoss):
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
        self._set_up_windows(gamma, in_keys, reduction)

    @property
    def out_keys(self) -> list[str]:
        return ["loss_value", "loss_actor", "q_value"]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        results = super().forward(self._transitions(batch))
        error = results["td_error"].sqrt()
        per_step = error.unsqueeze(1).expand(batch.shape) if batch.ndim == 2 else error
        batch.set(self.tensor_keys.priority, per_step)
        losses = {x: self._reduce_windows(results[x], batch) for x in ("loss_value", "loss_actor")}
        return TensorDict(
            losses | {"q_value": results["pred_value"].mean().detach()}, batch_size=[]
        )


def _fold_steps(
    batch: TensorDictBase,
    gamma: float,
    observation_keys: Sequence[NestedKey],
    keys: Any,
    reader: object,
) -> TensorDictBase:
    """Return ``[B]`` transitions, each from a window's first step to its last in that episode.

    ``keys`` names the batch's action, reward and flags. The result has the usual names.
    """
    if batch.ndim not in (1, 2):
        raise ValueError(
            f"{type(reader).__name__} needs [B] steps or [B, n] windows, got {list(batch.shape)}."
        )

    if batch.get(("next", "original_reward"), None) is not None:
        raise ValueError(
            f"{type(reader).__name__} sums rewards over its [B, n] windows itself, so it takes "
            "steps that MultiStep or NStepReturns has not merged."
        )
    check_learns_from(
        batch,
        0,
        1,
        "This loss learns from each window's first step alone: give the buffer unroll=1, "
        "burn_in=0 and lookahead=n - 1.",
    )

    def windows(key: NestedKey) -> Tensor:
        value = require(batch, key, reader)
        return value if batch.ndim == 2 else value.unsqueeze(1)

    def per_step(key: NestedKey) -> Tensor | None:
        value = optional_flag(batch, key)
        return None if value is None else value.reshape(len(batch), -1)

    reward, done, terminated = (
        windows(next_key(key)).reshape(len(batch), -1)
        for key in (keys.reward, keys.done, keys.terminated)
    )
    ends = done | terminated
    for key, is_break in (("is_init", True), (MASK_KEY, False)):
        if (flag := per_step(key)) is not None:
            ends = ends | (flag == is_break).roll(-1, 1)
    discount = per_step("gamma")
    discount = torch.full_like(reward, gamma) if discount is None else discount
    if (elapsed := per_step(next_key(ELAPSED_KEY))) is not None:
        discount = discount**elapsed
    total, discount, last = first_step_return(reward, discount, ends)

    rows = torch.arange(len(batch), device=reward.device)
    stop = terminated[rows, last].unsqueeze(1)
    steps = {
        "action": windows(getattr(keys, "action", "action"))[:, 0],
        "steps_to_next_obs": -discount.log2().unsqueeze(1),
        ("next", "reward"): total.unsqueeze(1),
        ("next", "done"): stop,
        ("next", "terminated"): stop,
    }
    for key in observation_keys:
        later = windows(next_key(key))
        steps[key] = windows(key)[:, 0]
        steps[next_key(key)] = later[:, 0] if later.shape[1] == 1 else later[rows, last]
    if (valid := per_step(MASK_KEY)) is not None:
        steps = {key: blank_input(value, valid[:, 0]) for key, value in steps.items()}
    return TensorDict(steps, batch_size=[len(batch)])
