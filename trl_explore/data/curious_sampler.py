"""Curious Replay: sampling what a model has seen least and predicts worst."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torchrl.data import Storage
from torchrl.data.replay_buffers import Sampler

from trl_explore.data.priority_table import PriorityTable
from trl_explore.data.torchrl_hooks import SavedAsStateDict, generator_of

MODES = ("curious", "count", "adversarial", "td", "uniform")


@dataclass(frozen=True)
class Curiosity:
    """How a step's visits ``v`` and latest loss ``L`` give its priority (arXiv:2306.15934).

    Attributes:
        mode: ``"curious"`` is ``count_weight count_decay^v + (L + loss_eps)^loss_exponent``.
            ``"count"`` is the first term and ``loss_eps``. ``"adversarial"`` is the second, and so
            is ``"td"``, whose ``L`` is an absolute TD error. ``"uniform"`` is 1, for new steps too.
        count_weight: the paper's ``c``, which was tuned beside a loss summed over 12,288 pixels.
        count_decay: its ``beta``: what each visit multiplies the count's term by.
        loss_exponent: its ``alpha``.
        loss_eps: keeps every priority above zero.
        unseen: the priority of a step that has had no visit.

    Example:
        >>> Curiosity().priority(torch.tensor([0, 1, 99]), torch.tensor([0.0, 0.99, 0.99])).round()
        tensor([1.0000e+05, 7.0010e+03, 1.0000e+00], dtype=torch.float64)
    """

    mode: Literal["curious", "count", "adversarial", "td", "uniform"] = "curious"
    count_weight: float = 1e4
    count_decay: float = 0.7
    loss_exponent: float = 0.7
    loss_eps: float = 0.01
    unseen: float = 1e5

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}, got {self.mode!r}.")
        sizes = (self.count_weight, self.loss_exponent, self.loss_eps, self.unseen)
        if not (all(0 <= x < math.inf for x in sizes) and self.loss_eps and self.unseen):
            raise ValueError(
                f"Need count_weight and loss_exponent >= 0, and loss_eps and unseen > 0: {self}."
            )
        if not 0 <= self.count_decay <= 1:
            raise ValueError(f"count_decay must lie between 0 and 1, got {self.count_decay}.")

    def priority(self, visits: Tensor, loss: Tensor) -> Tensor:
        if self.mode == "uniform":
            return torch.ones_like(loss, dtype=torch.float64)
        counts, eps = self.mode in ("curious", "count"), self.loss_eps
        count = self.count_weight * self.count_decay ** visits.double() if counts else 0
        error = eps if self.mode == "count" else (loss.double() + eps) ** self.loss_exponent
        return torch.where(visits > 0, count + error, self.unseen)


class CuriousSampler(SavedAsStateDict, Sampler):
    """Curious Replay (Kauvar et al. 2023), as the sampler of any TorchRL replay buffer.

    After each update, call ``buffer.update_priority(index, loss)`` with every step that was trained
    on. Each gets one more visit for each time that it is listed, and the mean of its losses. A slot
    that is written to is reset. Sampling is in proportion to :class:`Curiosity`'s priority, with
    no importance weights, and cost ``O(sqrt(size))``. It is plain torch, and saved with its buffer.
    TorchRL's ``update_tensordict_priority`` does not reach it.

    Args:
        mode: one of :class:`Curiosity`'s.
        **constants: its other attributes.

    Attributes:
        visits: each slot's count, once the buffer has been written to.
        losses: each slot's latest loss.

    Example:
        >>> from torchrl.data import LazyTensorStorage, ReplayBuffer
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), sampler=CuriousSampler())
        >>> index = buffer.extend(torch.arange(3))
        >>> buffer.update_priority(torch.tensor([0, 0, 2]), torch.tensor([1.0, 2.0, 5.0]))
        >>> buffer.sampler.visits[:3], buffer.sampler.losses[:3]
        (tensor([2, 0, 1]), tensor([1.5000, 0.0000, 5.0000]))
    """

    def __init__(self, mode: Any = "curious", **constants: float) -> None:
        self.curiosity, self._adopts_stored_steps = Curiosity(mode, **constants), True
        self._empty()

    def _empty(self) -> None:
        self._table: PriorityTable | None = None
        self.visits, self.losses = torch.zeros(0, dtype=torch.long), torch.zeros(0)

    def _allocate(self, size: int, device: torch.device) -> PriorityTable:
        self._table = PriorityTable(size, device)
        self.visits = torch.zeros(size, dtype=torch.long, device=device)
        self.losses = torch.zeros(size, device=device)
        return self._table

    def table(self, storage: Storage) -> PriorityTable:
        if self._table is not None:
            return self._table
        if storage.max_size > 2**40:
            raise ValueError("CuriousSampler needs a storage with a max_size.")
        device = getattr(storage, "device", None)
        device = torch.device("cpu" if device in (None, "auto") else device)
        table = self._allocate(storage.max_size, device)
        if self._adopts_stored_steps and len(storage):  # It was filled before this sampler came.
            self._refresh(torch.arange(len(storage), device=device), storage)
        return table

    def _slots(self, index: Any, storage: Storage) -> Tensor:
        """Number the slots of a storage with several dimensions, the first of which is time."""
        index = torch.stack(index, -1) if isinstance(index, tuple) else torch.as_tensor(index)
        index = index.to(self.table(storage).mass.device, torch.long)
        if storage.ndim == 1:
            return index.reshape(-1)
        slots, *others = index.reshape(-1, storage.ndim).unbind(1)
        for place, size in zip(others, storage.shape[1:], strict=True):
            slots = slots * size + place
        return slots

    def mark_update(self, index: Any, *, storage: Any = None) -> None:
        """Reset the slots that were just written to."""
        slots = self._slots(index, storage)
        slots = slots[slots >= 0]  # A writer marks what it turned away with -1.
        self.visits[slots], self.losses[slots] = 0, 0
        self._refresh(slots, storage)

    def _refresh(self, slots: Tensor, storage: Storage) -> None:
        self.table(storage).set(
            slots, self.curiosity.priority(self.visits[slots], self.losses[slots])
        )

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        slots = self._slots(index, storage)
        loss = torch.as_tensor(priority).detach().to(self.losses).reshape(-1)
        if len(loss) not in (1, len(slots)):
            raise ValueError(f"Got {len(loss)} losses for {len(slots)} steps.")
        if not (loss.isfinite() & (loss >= 0)).all():
            raise ValueError("Losses must be finite and not negative. No priority was changed.")
        if not (
            (slots >= 0).all()
            and (slots < len(self.visits)).all()
            and self.table(storage).mass[slots].all()
        ):
            raise IndexError("Some of these steps are not in the buffer. No priority was changed.")
        slots, place, times = slots.unique(return_inverse=True, return_counts=True)
        self.visits[slots] += times
        self.losses[slots] = (
            loss.new_zeros(len(slots)).index_add_(0, place, loss.expand(len(place))) / times
        )
        self._refresh(slots, storage)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Tensor]]:
        if not len(storage):
            raise RuntimeError("The buffer is empty.")
        slots = self.table(storage).draw(batch_size, generator_of(self))
        return slots if storage.ndim == 1 else torch.unravel_index(slots, storage.shape), {}

    def state_dict(self) -> dict[str, Any]:
        if self._table is None:
            return {}
        is_filled = self._table.mass[: len(self.visits)] > 0
        return {
            "visits": self.visits.clone(),
            "losses": self.losses.clone(),
            "is_filled": is_filled,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = self.visits.device
        self._empty()
        if state:
            table = self._allocate(len(state["visits"]), device)
            self.visits.copy_(state["visits"])
            self.losses.copy_(state["losses"])
            slots = state["is_filled"].nonzero().squeeze(1).to(device)
            table.set(slots, self.curiosity.priority(self.visits[slots], self.losses[slots]))
