"""Catching an env that breaks its own declarations."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


class EnvError(RuntimeError):
    """An env gave something that cannot be learned from. The message names the entry."""


class NonFiniteError(EnvError, FloatingPointError):
    """An env gave NaN or infinity."""


class Checks:
    """Raise for a bad value, and say which copy of the env gave it, and when.

    Attributes:
        place: each copy's episode and step, as ``[2, num_envs]``. A reset is step 0.
    """

    def __init__(self, num_envs: int, device: torch.device) -> None:
        self.place, self.are_deferred = np.zeros((2, num_envs), dtype=np.int64), False
        # While they are deferred: the number of the first check that each copy has failed.
        self._failed = torch.zeros(num_envs, dtype=torch.long, device=device)
        self._numbers: dict[tuple[str, type], int] = {}

    def count_reset(self, rows: np.ndarray) -> None:
        self.place[0] += rows & (self.place[1] > 0)
        self.place[1, rows] = 0

    def count_step(self) -> None:
        self.place[1] += not self.are_deferred

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Keep the outcomes on the device, as a graph must, and raise for them at the end."""
        self.are_deferred = True
        try:
            yield
        finally:
            self.are_deferred = False
        for row, number in enumerate(self._failed.tolist()):
            if number:
                self._failed.zero_()
                demand, error = list(self._numbers)[number - 1]
                raise error(
                    f"Env {row} failed a check: {demand}. To see the value and its step, run the "
                    "env outside of the graph."
                )

    def require_finite(self, name: str, values: Tensor) -> None:
        may_look = values.is_cpu and not (self.are_deferred or torch.compiler.is_exporting())
        if not (may_look and np.isfinite(values.detach().numpy()).all()):  # One cheap look first.
            self.require(values.isfinite(), name, values, "finite", NonFiniteError)

    def require(
        self, is_fine: Tensor, name: str, values: Tensor, demand: str, error: type = EnvError
    ) -> None:
        """Raise ``error`` where ``is_fine`` is false, saying that ``name`` must be ``demand``."""
        if self.are_deferred:
            check = (f"{name} must be {demand}", error)
            number = self._numbers.setdefault(check, len(self._numbers) + 1)
            fails = ~is_fine.reshape(len(self._failed), -1).all(1)
            self._failed.add_(number * (fails & (self._failed == 0)))
        elif not torch.compiler.is_exporting() and not is_fine.all():
            row, *index = (~is_fine).nonzero()[0].tolist()
            value, within = values[row][tuple(index)].tolist(), f" at {index}" if index else ""
            raise error(
                f"Env {row}, episode {self.place[0, row]}, step {self.place[1, row]}: {name} is "
                f"{value}{within}, but it must be {demand}."
            )
