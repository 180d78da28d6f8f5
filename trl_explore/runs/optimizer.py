"""Optimisers and target networks, with what our training loops add to them."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.objectives import LossModule, SoftUpdate

OPTIMIZERS = ("adam", "sgd", "adadelta", "rmsprop", "rmsprop_centered")


class Optimizer:
    """One optimiser over several networks, each with its own learning rate and gradient cap.

    The rates are tensors, so a CUDA graph sees :meth:`decay`.

    Args:
        rates: each network's learning rate.
        eps: the epsilon under the division, which SGD lacks.
        max_grad_norm: the cap on each network's gradient norm, if any.
        kind: one of ``OPTIMIZERS``. Adam and SGD are fused. RMSprop's decay is DQN's 0.95.
        weight_decay: the L2 penalty.
    """

    def __init__(
        self,
        rates: Mapping[nn.Module, float],
        *,
        eps: float,
        max_grad_norm: float | None = None,
        kind: str = "adam",
        weight_decay: float = 0.0,
    ) -> None:
        if kind not in OPTIMIZERS:
            raise ValueError(f"kind must be one of {', '.join(OPTIMIZERS)}, got {kind!r}.")
        self.initial_rates, self.max_grad_norm = dict(rates), max_grad_norm
        device = next(next(iter(rates)).parameters()).device
        groups: list[dict[str, Any]] = [
            {"params": list(network.parameters()), "lr": torch.tensor(rate, device=device)}
            for network, rate in rates.items()
        ]
        options = {"eps": eps, "weight_decay": weight_decay, "capturable": device.type == "cuda"}
        self.inner = _make(kind, groups, options)

    def decay(self, factor: float, *, frozen: nn.Module | None = None) -> None:
        """Set each learning rate to ``factor`` times its first value, and ``frozen``'s to zero."""
        groups = zip(self.inner.param_groups, self.initial_rates.items(), strict=True)
        for group, (network, rate) in groups:
            group["lr"].fill_(0.0 if network is frozen else factor * rate)

    def minimize(self, loss: Tensor) -> None:
        """Take one step. A network that ``loss`` does not depend on stays as it is."""
        self.inner.zero_grad()
        loss.backward()
        for group in self.inner.param_groups:
            grads = [weight.grad for weight in group["params"] if weight.grad is not None]
            if grads and self.max_grad_norm is not None:
                # As `clip_grad_norm_`, whose checks take longer than this does on a small network.
                norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
                torch._foreach_mul_(grads, (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0))
        self.inner.step()

    def forget(self, network: nn.Module) -> None:
        """Clear a network's moments, in place, as after its weights are drawn anew."""
        for weight in network.parameters():
            for moment in self.inner.state.get(weight, {}).values():
                moment.zero_()

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the moments and rates, wherever they were saved. Do it before any capture."""
        groups = self.inner.state_dict()["param_groups"]
        self.inner.load_state_dict({"state": copy.deepcopy(state["state"]), "param_groups": groups})
        for group, saved in zip(self.inner.param_groups, state["param_groups"], strict=True):
            group["lr"].copy_(saved["lr"])


def _make(kind: str, groups: list[dict[str, Any]], options: Any) -> torch.optim.Optimizer:
    if kind == "adam":
        return torch.optim.Adam(groups, fused=True, **options)
    if kind == "sgd":
        return torch.optim.SGD(groups, fused=True, weight_decay=options["weight_decay"])
    if kind == "adadelta":
        return torch.optim.Adadelta(groups, **options)
    return torch.optim.RMSprop(groups, alpha=0.95, centered=kind == "rmsprop_centered", **options)


class Polyak(SoftUpdate):
    """``SoftUpdate``, without its walk over the keys at every step. At ``tau=1`` it is a copy.

    Make it once the loss is on its device.
    """

    def __init__(self, loss: LossModule, tau: float) -> None:
        super().__init__(loss, eps=1.0)  # It would warn of a tau above a half.
        self.eps = 1 - tau
        self.targets: list[Tensor] = []
        self.sources: list[Tensor] = []
        for name, target in loss.named_children():
            if name.startswith("target_") and name.endswith("_params"):
                online = getattr(loss, name.removeprefix("target_"))
                for key, weight in target.items(True, True):
                    self.targets.append(weight.data)
                    self.sources.append(online[key].data)

    def step(self) -> None:
        torch._foreach_lerp_(self.targets, self.sources, 1 - self.eps)
