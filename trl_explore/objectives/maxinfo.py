"""SAC with a second temperature, on information gain."""

from typing import Any

import torch
from tensordict import TensorDictBase, TensorDictParams
from torch import Tensor, nn
from torchrl.objectives import SACLoss

from trl_explore.objectives.common import list_in_keys
from trl_explore.objectives.intrinsic import IntrinsicLoss
from trl_explore.transforms import MaxInfoReward
from trl_explore.transforms.batches import check_single_steps
from trl_explore.transforms.keys import next_key, require


class MaxInfoSACLoss(SACLoss):
    """MaxInfoSAC (Sukhija et al. 2025, arXiv:2412.12098), on a flat batch of single steps.

    With ``u(s, a)`` the bonus and ``w`` its weight, the critics' target gains
    ``gamma * w * u(s', a')``, and the actor also maximises ``w * u(s, a)``, through its gradient in
    the action. The stored reward is left alone. ``w`` rises while the policy gains less information
    than its own Polyak average does, and falls otherwise.

    It returns ``SACLoss``'s entries, with ``loss_information_weight``, ``information_weight`` and
    the bonus's own ``loss_maxinfo``. Optimise its ``parameters()``, which include the bonus's, and
    step a ``SoftUpdate``. Unlike in the authors' code, the actions that ``u`` scores are sampled
    apart from those that the critics score. The expected gradient is the same.

    Args:
        actor_network: as in ``SACLoss``.
        qvalue_network: likewise.
        bonus: is shared and not copied. Its statistics follow the batches.
        weight_init: the first ``w``.
        **options: those of ``SACLoss``.
    """

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        bonus: MaxInfoReward,
        *,
        weight_init: float = 1.0,
        **options: Any,
    ) -> None:
        if options.get("reduction", "mean") != "mean" or options.get("value_network"):
            raise ValueError("MaxInfoSACLoss takes reduction='mean', and no value_network.")
        super().__init__(actor_network, qvalue_network, delay_actor=True, **options)
        self.model_loss = IntrinsicLoss(bonus, rescore=True)
        self.log_weight = nn.Parameter(self.log_alpha.new_tensor(weight_init).log())
        list_in_keys(self)

    @property
    def bonus(self) -> Any:
        return self.model_loss.bonus

    def _set_in_keys(self) -> None:
        super()._set_in_keys()
        if "model_loss" in self._modules:
            self._in_keys: list = list(dict.fromkeys([*self._in_keys, *self.bonus.in_keys]))

    @property
    def out_keys(self) -> list[str]:
        own = ["loss_information_weight", "information_weight", *self.model_loss.out_keys]
        return ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy", *own]

    def _information(self, steps: TensorDictBase, weights: TensorDictParams) -> Tensor:
        with weights.to_module(self.actor_network, preserve_module_state=False):
            action = self.actor_network.get_dist(steps.copy()).rsample()
        return self.bonus.information(require(steps, self.bonus.observation_key, self), action)

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        check_single_steps(batch, self)
        if batch.ndim != 1 or batch.get("steps_to_next_obs", None) is not None:
            raise ValueError(f"MaxInfoSACLoss takes [N] single steps, not {list(batch.shape)}.")
        keys, weight = self.tensor_keys, self.log_weight.detach().exp()
        model_losses = self.model_loss(batch.unsqueeze(-1))
        gained = self._information(batch, self.actor_network_params)
        with torch.no_grad():
            lagging = self._information(batch, self.target_actor_network_params)
            ahead = self._information(batch.get("next"), self.actor_network_params)
        goes_on, reward = ~batch.get(next_key(keys.terminated)), next_key(keys.reward)
        later = self.value_estimator.gamma * goes_on * weight * ahead
        losses = super().forward(shaped := batch.copy().set(reward, batch.get(reward) + later))
        batch.set(keys.priority, shaped.get(keys.priority))
        losses["loss_actor"] = losses["loss_actor"] - weight * gained.mean()
        losses["loss_information_weight"] = self.log_weight * (gained.detach() - lagging).mean()
        return losses.set("information_weight", weight).update(model_losses)
