"""Optimisers, target networks, and the pace of a training loop's updates."""

import copy
import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.objectives import LossModule, SoftUpdate

from trl_explore.functional import private_ops
from trl_explore.functional.private_ops import step_adam
from trl_explore.runs.errors import SettingError
from trl_explore.runs.resources import one_thread

Gradients = list[Tensor | None]

OPTIMIZERS = ("adam", "sgd", "adadelta", "rmsprop", "rmsprop_centered")


class Optimizer:
    """One optimiser over several networks, each with its own rate, epsilon and gradient cap.

    The rates are tensors, so a CUDA graph sees :meth:`decay`.

    Args:
        rates: each network's learning rate.
        eps: these networks' epsilon under the division, which SGD lacks.
        max_grad_norm: the cap on the gradient norm of each of these networks, if any.
        kind: one of ``OPTIMIZERS``. Adam and SGD are fused. RMSprop's decay is DQN's 0.95.
        weight_decay: the L2 penalty.

    Example:
        >>> q_network, predictor = nn.Linear(4, 2), nn.Linear(4, 4)
        >>> optimizer = Optimizer({q_network: 1e-4}, eps=1e-3, max_grad_norm=40)
        >>> optimizer.add({predictor: 5e-4}, eps=1e-8)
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
        if not any(x.requires_grad for network in rates for x in network.parameters()):
            names = ", ".join(type(network).__name__ for network in rates)
            raise SettingError(f"{names} has nothing to train, since no weight needs a gradient.")
        self._device = next(next(iter(rates)).parameters()).device
        options = {"weight_decay": weight_decay, "capturable": self._device.type == "cuda"}
        self.inner = _make(kind, [{"params": []}], options)
        self.inner.param_groups.clear()  # torch makes no optimiser without a group.
        self.initial_rates: dict[nn.Module, float] = {}
        self.groups: list[list[Tensor]] = []
        self.add(rates, eps=eps, max_grad_norm=max_grad_norm)

    def add(
        self, rates: Mapping[Any, float], *, eps: float, max_grad_norm: float | None = None
    ) -> None:
        """Also train these networks or parameters. Do it before making an update."""
        rates = {nn.ParameterList([k]) if isinstance(k, Tensor) else k: x for k, x in rates.items()}
        for network, rate in rates.items():
            weights, lr = list(network.parameters()), torch.tensor(rate, device=self._device)
            self.inner.add_param_group(
                {"params": weights, "lr": lr, "eps": eps, "max_grad_norm": max_grad_norm}
            )
            self.groups.append([weight for weight in weights if weight.requires_grad])
        self.initial_rates |= rates
        if self.steps_in_a_graph:  # Adam would make its moments in its first step.
            for weight in (x for group in self.groups for x in group if x not in self.inner.state):
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self.inner.state[weight] = {"step": torch.zeros((), device=weight.device)} | moments
        # Adam's kernel wakes the other threads for each weight, however small.
        is_small = all(w.is_cpu and w.numel() <= 2**16 for group in self.groups for w in group)
        self._threads = one_thread if is_small else nullcontext

    @property
    def steps_in_a_graph(self) -> bool:
        """Whether :meth:`apply` only changes tensors that exist, so that the tracer can hold it."""
        return private_ops.IS_TESTED_TORCH and isinstance(self.inner, torch.optim.Adam)

    def decay(self, factor: float, *, frozen: nn.Module | None = None) -> None:
        """Set each learning rate to ``factor`` times its first value, and ``frozen``'s to zero."""
        groups = zip(self.inner.param_groups, self.initial_rates.items(), strict=True)
        for group, (network, rate) in groups:
            group["lr"].fill_(0.0 if network is frozen else factor * rate)

    def minimize(self, loss: Tensor) -> None:
        """Take one step. A network that ``loss`` does not depend on stays as it is."""
        self.apply(self.gradients(loss))

    def gradients(self, loss: Tensor) -> Gradients:
        """Return each weight's clipped gradient, or None where ``loss`` does not depend on it."""
        weights = [weight for group in self.groups for weight in group]
        found = iter(torch.autograd.grad(loss, weights, allow_unused=True))
        gradients: Gradients = []
        for group, settings in zip(self.groups, self.inner.param_groups, strict=True):
            own = [_laid_out_as(weight, next(found)) for weight in group]
            present = [gradient for gradient in own if gradient is not None]
            if present and (cap := settings["max_grad_norm"]) is not None:
                norm = nn.utils.get_total_norm(present, foreach=True)
                factor = (cap / (norm + 1e-6)).clamp(max=1.0)
                own = [None if gradient is None else gradient * factor for gradient in own]
            gradients += own
        return gradients

    def apply(self, gradients: Gradients) -> None:
        """Take one step along what :meth:`gradients` returned."""
        given, state = iter(gradients), self.inner.state
        steps = [{w: x for w in group if (x := next(given)) is not None} for group in self.groups]
        if self.steps_in_a_graph:
            with self._threads():
                for group, step in zip(self.inner.param_groups, steps, strict=True):
                    if step:
                        step_adam(group, [*step], [*step.values()], [state[w] for w in step])
            return
        for weights, step in zip(self.groups, steps, strict=True):
            for weight in weights:
                weight.grad = step.get(weight)
        self.inner.step()
        self.inner.zero_grad()

    def forget(self, network: nn.Module) -> None:
        """Clear a network's moments, in place, as after its weights are re-initialised."""
        for weight in network.parameters():
            for moment in self.inner.state.get(weight, {}).values():
                moment.zero_()

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the moments and rates in place, wherever they were saved."""
        held, groups = dict(self.inner.state), self.inner.param_groups
        packed = self.inner.state_dict()["param_groups"]
        self.inner.load_state_dict({"state": copy.deepcopy(state["state"]), "param_groups": packed})
        for weight, moments in held.items():
            for name, moment in moments.items():  # A weight that had no step yet may have none.
                moment.copy_(self.inner.state[weight].get(name, 0))
        self.inner.state.update(held)
        self.inner.param_groups = groups
        for group, saved in zip(groups, state["param_groups"], strict=True):
            group["lr"].copy_(saved["lr"])


def _laid_out_as(weight: Tensor, gradient: Tensor | None) -> Tensor | None:
    """A fused optimiser walks the memory of both in step."""
    if gradient is None or (
        gradient.stride() == weight.stride() and not torch.compiler.is_compiling()
    ):
        return gradient
    return torch.empty_like(weight).copy_(gradient)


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
                    if weight.is_floating_point():  # Batch norm also counts its batches.
                        self.targets.append(weight.data)
                        self.sources.append(online[key].data)

    def step(self) -> None:
        private_ops.lerp_all_(self.targets, self.sources, 1 - self.eps)

    def state_dict(self) -> dict[str, Any]:
        return {"targets": self.targets}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for target, saved in zip(self.targets, state["targets"], strict=True):
            target.copy_(saved)


@dataclass(frozen=True)
class Pace:
    """One update as the warm-up ends, and then one for every ``frames_per_update`` frames.

    Count the frames that replay has received, and not the run's. Then a run that resumes without
    its replay refills it first, and owes no updates afterwards.

    Example:
        >>> [Pace(20, 4).updates_due(stored, added=10) for stored in (10, 20, 30, 40)]
        [0, 1, 2, 3]
    """

    warmup_frames: int
    frames_per_update: float

    def updates_due(self, stored: int, added: int) -> int:
        """Return the updates due once ``added`` frames have brought the total to ``stored``."""
        return self._total(stored) - self._total(stored - added)

    def _total(self, frames: int) -> int:
        return max(0, math.floor((frames - self.warmup_frames) / self.frames_per_update) + 1)


def ramp(start: float, end: float, progress: float) -> float:
    """Move linearly from ``start`` to ``end`` as ``progress`` goes from 0 to 1, and stay there.

    Example:
        >>> [ramp(1.0, 0.5, progress) for progress in (-1, 0.5, 2)]
        [1.0, 0.75, 0.5]
    """
    return start + (end - start) * min(1.0, max(0.0, progress))
