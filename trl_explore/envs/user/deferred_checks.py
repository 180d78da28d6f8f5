"""Checks on an env's values that are made inside a graph, and read after it."""

import torch
from torch import Tensor


class DeferredChecks:
    """Keep, on the device, the first check that each copy of an env has failed."""

    def __init__(self, num_envs: int, device: torch.device) -> None:
        self._failed = torch.zeros(num_envs, dtype=torch.long, device=device)
        self._numbers: dict[tuple[str, type], int] = {}

    def require(self, is_fine: Tensor, demand: str, error: type) -> None:
        number = self._numbers.setdefault((demand, error), len(self._numbers) + 1)
        fails = ~is_fine.reshape(len(self._failed), -1).all(1)
        self._failed.add_(number * (fails & (self._failed == 0)))

    def read(self) -> None:
        """Raise the error of the first copy that has failed a check."""
        for row, number in enumerate(self._failed.tolist()):
            if number:
                self._failed.zero_()
                demand, error = list(self._numbers)[number - 1]
                raise error(
                    f"Env {row} failed a check: {demand}. To see the value and its step, run the "
                    "env outside of the graph."
                )
