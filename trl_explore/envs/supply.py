"""Random items that are made on the host in advance, and taken on the device in fixed shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Supply:
    """A queue of new mazes, say, from which a graph can restart any of its envs.

    The items come in the same order however far ahead they are made.

    Args:
        make: returns ``chunk`` items as tensors on the host, from a generator.
        chunk: the items that ``make`` returns at once.
        device: where they are taken.

    Attributes:
        is_reserved: whether :meth:`reserve` has provided for the next calls of :meth:`take`.

    Example:
        >>> supply = Supply(lambda _: [torch.tensor([5, 6, 7])], 3, torch.device("cpu"))
        >>> rows = torch.tensor([True, False, True])
        >>> supply.take(rows)[0][rows], supply.take(rows)[0][rows]
        (tensor([5, 6]), tensor([7, 5]))
    """

    def __init__(
        self, make: Callable[[torch.Generator], Sequence[Tensor]], chunk: int, device: torch.device
    ) -> None:
        self._make, self._chunk, self._generator = make, chunk, torch.Generator()
        self._rings: list[Tensor] = []
        self._taken = torch.zeros((), dtype=torch.long, device=device)
        self._made = self._most_taken = self._size = 0
        self.is_reserved = False

    def __len__(self) -> int:
        return self._made - int(self._taken)

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)
        self.clear()

    def clear(self) -> None:
        self._made = self._most_taken = 0
        self._taken.zero_()

    def reserve(self, count: int) -> None:
        """Provide for ``count`` more items. The device is read only if they might be lacking.

        A count larger than any before moves the items, so a graph must be made after that.
        """
        if count + self._chunk > self._size:
            self._refill(self._spares(), count + self._chunk)
        if self._most_taken + count > self._made:
            self._most_taken = int(self._taken)
            if (chunks := -((self._made - self._most_taken - count) // self._chunk)) > 0:
                made = [self._make(self._generator) for _ in range(chunks)]
                self._add([torch.cat(parts) for parts in zip(*made, strict=True)])
        self._most_taken += count

    def take(self, rows: Tensor) -> list[Tensor]:
        """Return the next items in the ``rows`` that are true. The others hold no meaning."""
        if not self.is_reserved:
            self.reserve(max(1, int(rows.sum())))
        counts = rows.to(self._taken.device).cumsum(0)
        places = (self._taken + counts - 1) % self._size
        self._taken.add_(counts[-1])
        return [ring.index_select(0, places).to(rows.device) for ring in self._rings]

    def _places(self, first: int, count: int) -> Tensor:
        return torch.arange(first, first + count, device=self._taken.device) % self._size

    def _add(self, items: Sequence[Tensor]) -> None:
        device, places = self._taken.device, self._places(self._made, len(items[0]))
        with torch.inference_mode(False):  # Or they could not be refilled outside that mode.
            self._rings = self._rings or [
                x.new_zeros(self._size, *x.shape[1:], device=device) for x in items
            ]
        for ring, new in zip(self._rings, items, strict=True):
            ring.index_copy_(0, places, new.to(device))
        self._made += len(places)

    def _spares(self) -> list[Tensor]:
        return [ring[self._places(int(self._taken), len(self))] for ring in self._rings]

    def _refill(self, spares: Sequence[Tensor], size: int) -> None:
        self.clear()
        if size > self._size:
            self._rings, self._size = [], size
        if spares and len(spares[0]):
            self._add(spares)

    def snapshot(self) -> dict[str, Any]:
        return {"generator": self._generator.get_state(), "spares": self._spares()}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._generator.set_state(snapshot["generator"].clone())
        spares = snapshot["spares"]
        self._refill(spares, len(spares[0]) if spares else 0)
