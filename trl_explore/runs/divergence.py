"""Finding a loss or a weight that is not finite, without waiting for a GPU at every update."""

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_explore.runs.errors import RunError

_MOST_WAITING = 8192


class Divergence:
    """Check a CPU's losses at once, and keep a GPU's until :meth:`check_losses`."""

    def __init__(self) -> None:
        self._waiting: list[tuple[str, int, Tensor]] = []

    def add(self, results: TensorDictBase, frame: int) -> None:
        for name, value in results.items():
            if name.startswith("loss_"):
                if _is_at_hand(value):
                    _check(name, frame, value.item())
                else:
                    # Its autograd graph would belong to another stream than a later capture's.
                    self._waiting.append((name, frame, value.detach()))
        if len(self._waiting) > _MOST_WAITING:
            self.check_losses()

    def check_losses(self) -> None:
        """Raise ``RunError`` for the first loss so far that was not finite."""
        waiting, self._waiting = self._waiting, []
        if waiting:
            values = torch.stack([x.reshape(()) for *_, x in waiting]).tolist()
            for (name, frame, _), value in zip(waiting, values, strict=True):
                _check(name, frame, value)

    def check_all(self, networks: nn.Module, frame: int) -> None:
        """The last update may have had a finite loss, and gradients that were not."""
        self.check_losses()
        if weights := dict(networks.named_parameters()):
            are_finite = torch.stack([x.isfinite().all() for x in weights.values()]).tolist()
            for name, is_finite in zip(weights, are_finite, strict=True):
                if not is_finite:
                    raise _diverged(f"{name} stopped being finite", frame)


def _is_at_hand(value: Tensor) -> bool:
    return value.is_cpu


def _check(name: str, frame: int, value: float) -> None:
    if not math.isfinite(value):
        raise _diverged(f"{name} became {value}", frame)


def _diverged(symptom: str, frame: int) -> RunError:
    return RunError(
        f"{symptom} at frame {frame:,}, so the run stopped: check the env's rewards and "
        "observations, or start a run with lower learning rates."
    )
