"""Adam with what our training loops add to it."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.objectives import LossModule, SoftUpdate


class Optimizer:
    """Fused Adam over several networks, each with its own learning rate and gradient cap.

    The rates are tensors, so a CUDA graph sees :meth:`decay`.

    Args:
        rates: each network's learning rate.
        eps: Adam's epsilon.
        max_grad_norm: the cap on each network's gradient norm, if any.
    """

    def __init__(
        self, rates: Mapping[nn.Module, float], *, eps: float, max_grad_norm: float | None = None
    ) -> None:
        self.initial_rates, self.max_grad_norm = list(rates.values()), max_grad_norm
        device = next(next(iter(rates)).parameters()).device
        groups = [
            {"params": list(network.parameters()), "lr": torch.tensor(rate, device=device)}
            for network, rate in rates.items()
        ]
        self.adam = torch.optim.Adam(groups, eps=eps, fused=True, capturable=device.type == "cuda")

    def decay(self, factor: float) -> None:
        """Set each learning rate to ``factor`` times its first value."""
        for group, rate in zip(self.adam.param_groups, self.initial_rates, strict=True):
            group["lr"].fill_(factor * rate)

    def minimize(self, loss: Tensor) -> None:
        """Take one step. A network that ``loss`` does not depend on stays as it is."""
        self.adam.zero_grad()
        loss.backward()
        for group in self.adam.param_groups:
            grads = [weight.grad for weight in group["params"] if weight.grad is not None]
            if grads and self.max_grad_norm is not None:
                # As `clip_grad_norm_`, whose checks take longer than this does on a small network.
                norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
                torch._foreach_mul_(grads, (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0))
        self.adam.step()

    def forget(self, network: nn.Module) -> None:
        """Clear a network's moments, in place, as after its weights are drawn anew."""
        for weight in network.parameters():
            for moment in self.adam.state.get(weight, {}).values():
                moment.zero_()

    def state_dict(self) -> dict[str, Any]:
        return self.adam.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the moments and rates, wherever they were saved. Do it before any capture."""
        groups = self.adam.state_dict()["param_groups"]
        self.adam.load_state_dict({"state": copy.deepcopy(state["state"]), "param_groups": groups})
        for group, saved in zip(self.adam.param_groups, state["param_groups"], strict=True):
            group["lr"].copy_(saved["lr"])


class Polyak(SoftUpdate):
    """``SoftUpdate`` for a loss's ``network``, without its walk over the keys at every step.

    Make it once the loss is on its device.
    """

    def __init__(self, loss: LossModule, tau: float) -> None:
        super().__init__(loss, tau=tau)
        online, target = loss.network_params, loss.target_network_params
        keys = list(target.keys(True, True))
        self.pairs = [[weights[key].data for key in keys] for weights in (target, online)]

    def step(self) -> None:
        torch._foreach_lerp_(self.pairs[0], self.pairs[1], 1 - self.eps)
