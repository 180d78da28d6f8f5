"""Prioritized sampling over the live windows of a storage."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torchrl.data.replay_buffers import Sampler

from trl_explore.data.curious_sampler import CuriousSampler
from trl_explore.data.priority_table import PriorityTable
from trl_explore.data.torchrl_hooks import SavedAsStateDict, generator_of
from trl_explore.data.window_storage import WindowStorage
from trl_explore.functional.returns import importance_weights


class _OverLiveWindows(SavedAsStateDict, Sampler):
    """A sampler that follows a storage. Window ``i`` has slot ``i % size`` while it is live."""

    def __init__(self, storage: WindowStorage) -> None:
        self.storage, self.size, self.device = storage, storage.max_size, storage.device
        # A graph cannot see `live` change, so it reads these.
        self._start, self._stop = (torch.tensor(0, device=self.device) for _ in range(2))
        self._empty()

    def _set_live(self, live: range) -> None:
        self.live = live
        self._start.fill_(live.start)
        self._stop.fill_(live.stop)

    def follow(self, live: range) -> Tensor:
        """Forget the windows that were overwritten, admit the new ones, and return those."""
        if live.start > self.live.stop:  # Some came and went within one write.
            self.move_on(len(self.live), 0)
            self._set_live(range(live.start, live.start))
        before, self.live = self.live, live
        return self.move_on(live.start - before.start, live.stop - before.stop)

    def move_on(self, gone: int, new: int) -> Tensor:
        """The part of :meth:`follow` that a graph can hold. The caller sets ``live``."""
        admitted = self._stop + torch.arange(new, device=self.device)
        if gone:
            oldest = self._start + torch.arange(gone, device=self.device)
            self.table.set(oldest % self.size, self.table.mass.new_zeros(1))
            self._start.add_(gone)
        if new:
            self._admit(admitted % self.size)
            self._stop.add_(new)
        return admitted

    def _admit(self, slots: Tensor) -> None:
        raise NotImplementedError

    def _windows_in(self, slots: Tensor) -> Tensor:
        return self._start + (slots - self._start) % self.size

    def _check_has_windows(self) -> None:
        if not len(self.storage):
            raise RuntimeError(
                f"There is no whole window yet: each env needs {self.storage.layout.length} steps."
            )


class WindowSampler(_OverLiveWindows):
    """Sample window ``i`` in proportion to ``(priority_i + eps)^alpha``.

    A new window has the largest priority seen so far. ``beta`` may be changed at any time.
    """

    def __init__(
        self, storage: WindowStorage, alpha: float, beta: float, eps: float, stratified: bool
    ) -> None:
        super().__init__(storage)
        # A graph cannot see `beta` change, so it reads this.
        self._exponent = torch.zeros((), dtype=torch.float64, device=self.device)
        self.alpha, self.beta, self.eps, self.stratified = alpha, beta, eps, stratified

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = value
        self._exponent.fill_(value)

    def _empty(self) -> None:
        self.__dict__.pop("table", None)
        # With no dimension, `torch.compile` would drop its changes on a CPU.
        self.max_mass = torch.ones(1, dtype=torch.float64, device=self.device)
        self._set_live(range(0))

    @cached_property
    def table(self) -> PriorityTable:
        """Made on first use, so that a buffer can say its size before it takes any memory."""
        return PriorityTable(self.size, self.device)

    def _admit(self, slots: Tensor) -> None:
        self.table.set(slots, self.max_mass)

    def sample(self, storage: WindowStorage, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        self._check_has_windows()
        index, weight = self.draw(batch_size, generator_of(self))
        return index, {"priority_weight": weight}

    def draw(self, count: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Return windows and their importance weights, in fixed shapes."""
        if not self.alpha and not self.stratified:
            numbers = torch.randint(2**62, (count,), device=self.device, generator=generator)
            index = self._start + numbers % (self._stop - self._start)
            return index, torch.ones(count, device=self.device)
        slots = self.table.draw(count, generator, stratified=self.stratified)
        weight = importance_weights(self.table.mass[slots], beta=self._exponent)
        return self._windows_in(slots), weight.float()

    def set_priority(self, index: Tensor, priority: Tensor) -> None:
        """Do as :meth:`update_priority` does for live windows, in fixed shapes and unchecked.

        A priority that is not finite counts as zero, so that sampling can go on until the loss that
        gave it is reported.
        """
        priority = priority.detach().double().nan_to_num(0.0, 0.0)
        mass = ((priority + self.eps) ** self.alpha).expand(len(index))
        self.table.set(index % self.size, mass)
        self.max_mass.copy_(self.max_mass.maximum(mass.max()))

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        index = torch.as_tensor(index, device=self.device).reshape(-1)
        priority = torch.as_tensor(priority).detach().to(self.device, torch.float64).reshape(-1)
        if len(priority) not in (1, len(index)):
            raise ValueError(f"Got {len(priority)} priorities for {len(index)} windows.")
        if not len(index):
            return
        (least, most), (oldest, newest) = (
            [x.item() for x in y.aminmax()] for y in (priority, index)
        )
        if not 0 <= least <= most < math.inf:
            raise ValueError("Priorities must be finite and not negative. None was changed.")
        if oldest < self.live.start or newest >= self.live.stop:
            # A window that has been overwritten since it was sampled must not pass on its priority.
            is_live = (index >= self.live.start) & (index < self.live.stop)
            index, priority = index[is_live], priority.expand(len(index))[is_live]
        if len(index):
            self.set_priority(index, priority)

    def state_dict(self) -> dict[str, Any]:
        return {
            "mass": self.table.mass[: self.size].clone(),
            "max_mass": self.max_mass[0].clone(),
            "live": [self.live.start, self.live.stop],
            "exponents": [self.alpha, self.beta],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        mass = state["mass"][: self.size].to(self.device)
        self.table.set(torch.arange(len(mass), device=self.device), mass)
        self.max_mass.copy_(state["max_mass"])
        self._set_live(range(*state["live"]))
        self.alpha, self.beta = state["exponents"]


class CuriousWindowSampler(_OverLiveWindows):
    """A :class:`CuriousSampler` over the live windows of a storage, by their serial numbers."""

    def __init__(self, storage: WindowStorage, slots: CuriousSampler) -> None:
        self.slots = slots
        slots._adopts_stored_steps = False  # `follow` admits each window, in its own slot.
        super().__init__(storage)

    def _empty(self) -> None:
        self.slots._empty()
        self._set_live(range(0))

    @property
    def table(self) -> PriorityTable:
        return self.slots.table(self.storage)

    def _admit(self, slots: Tensor) -> None:
        self.slots.mark_update(slots, storage=self.storage)

    def sample(self, storage: WindowStorage, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        self._check_has_windows()
        return self._windows_in(self.table.draw(batch_size, generator_of(self))), {}

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        """Count a visit to each window listed. One that has been overwritten is passed over."""
        index = torch.as_tensor(index, device=self.device).reshape(-1)
        loss = torch.as_tensor(priority).to(index.device).reshape(-1).expand(len(index))
        is_live = self.storage.contains(index)
        slots = index[is_live] % self.size
        self.slots.update_priority(slots, loss[is_live], storage=self.storage)

    def state_dict(self) -> dict[str, Any]:
        return {"slots": self.slots.state_dict(), "live": [self.live.start, self.live.stop]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.slots.table(self.storage)  # Tells it the device.
        self.slots.load_state_dict(state["slots"])
        self._set_live(range(*state["live"]))
