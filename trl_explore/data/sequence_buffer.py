"""Prioritized replay of fixed-length windows, and the same in a form that a graph can hold."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Writer

from trl_explore.data.curious_sampler import CuriousSampler
from trl_explore.data.torchrl_hooks import SavedAsStateDict, TreelessPrioritizedBuffer, generator_of
from trl_explore.data.window_sampler import CuriousWindowSampler, WindowSampler
from trl_explore.data.window_storage import WindowLayout, WindowStorage
from trl_explore.functional.returns import sequence_priority
from trl_explore.transforms.keys import MASK_KEY, require

_MOST_EXTRA_BYTES = 2**28


class SequenceReplayBuffer(TreelessPrioritizedBuffer):
    """A ``TensorDictPrioritizedReplayBuffer`` of ``[B, T]`` windows, as in R2D2.

    It takes each env's steps in order, in chunks of any length. A window is ``burn_in`` steps,
    ``unroll`` steps to learn from, and ``lookahead`` more. Windows begin every ``unroll`` steps and
    may span episodes, so every step is learned from in exactly one. The first windows are padded
    in front. Each observation is stored once, in its own dtype, and each episode's last one is
    kept. It is plain torch: it needs no C++ extension, and priorities live on ``device``.

    A sample has the stored keys, ``"is_init"``, the three done flags under ``"next"``,
    ``("collector", "mask")`` (false in padding), ``"is_learned"`` (true in the ``unroll`` steps,
    which our losses check against their own settings), ``"priority_weight"`` and ``"index"``. An
    index is a window's serial number and is never reused, so a late priority cannot reach another
    window.
    ``len(buffer)`` counts windows. As in torch, ``state_dict()`` refers to the live tensors: save
    or copy it before the next ``extend``.

    Args:
        capacity: the steps kept, summed over envs.
        unroll: the learning steps in a window.
        burn_in: the steps before them.
        lookahead: the steps after them: ``n - 1`` for n-step returns.
        alpha: the priority exponent. 0 gives uniform replay.
        beta: the importance exponent. Weights are divided by the largest in their batch.
        eps: added to each priority, so that every window can be sampled.
        stratified: whether a batch takes one window from each equal share of the priorities.
        sampler: a :class:`CuriousSampler`, in place of those four. ``update_priority`` then takes
            windows' losses and counts a visit to each, and a sample has no ``"priority_weight"``.
        observation_keys: the keys whose ``"next"`` value is the following step's own. A
            composite one is stored entry by entry.
        state_keys: the keys kept at window starts only. A sample has zeros after its first step.
        step_keys: the keys kept with every step. By default, all the others.
        frame_stack: the frames stacked along each observation's first dimension, as by
            ``CatFrames(padding="same")``. Only the newest is stored.
        device: where steps and priorities live.
        memmap_dir: a folder whose disk holds the steps, in memory-mapped scratch files.
        **options: TorchRL's ``batch_size``, ``transform``, ``generator``, ``priority_key``,
            ``pin_memory`` and ``prefetch``.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> buffer = SequenceReplayBuffer(1000, unroll=8, burn_in=2, batch_size=5)
        >>> new_windows = buffer.extend(Labyrinth(num_envs=4).rollout(14))
        >>> batch = buffer.sample()
        >>> batch["next", "observation"].shape
        torch.Size([5, 10, 4])
        >>> buffer.update_tensordict_priority(batch.set("td_error", torch.rand(5, 10)))
    """

    def __init__(
        self,
        capacity: int,
        *,
        unroll: int,
        burn_in: int = 0,
        lookahead: int = 0,
        alpha: float = 0.9,
        beta: float = 0.6,
        eps: float = 1e-8,
        stratified: bool = False,
        sampler: CuriousSampler | None = None,
        observation_keys: Sequence[NestedKey] = ("observation",),
        state_keys: Sequence[NestedKey] = (),
        step_keys: Sequence[NestedKey] | None = None,
        frame_stack: int = 1,
        device: torch.device | str = "cpu",
        memmap_dir: Path | str | None = None,
        **options: Any,
    ) -> None:
        if min(unroll, frame_stack) < 1 or min(burn_in, lookahead, alpha, beta) < 0 or eps <= 0:
            raise ValueError(
                "unroll, frame_stack and eps must be positive, and burn_in, lookahead, alpha and "
                f"beta not negative; got {unroll=}, {frame_stack=}, {eps=}, {burn_in=}, "
                f"{lookahead=}, {alpha=}, {beta=}."
            )
        self.layout = WindowLayout(int(capacity), burn_in, unroll, lookahead, frame_stack)
        if capacity < self.layout.smallest_capacity(num_envs=1):
            raise ValueError(f"{capacity=} is too small for windows of {self.layout.length} steps.")
        device = torch.device(device)
        if memmap_dir is not None and device.type != "cpu":
            raise ValueError(f"A memory-mapped buffer lives on the CPU, but device is {device}.")
        folder = None if memmap_dir is None else Path(memmap_dir).expanduser()
        storage = WindowStorage(
            self.layout, observation_keys, state_keys, step_keys, device, folder
        )
        draws: Any = (
            WindowSampler(storage, alpha, beta, eps, stratified)
            if sampler is None
            else CuriousWindowSampler(storage, sampler)
        )
        super().__init__(storage, draws, _StreamWriter(storage, draws), **options)

    def bytes_needed(self, step: TensorDictBase) -> int:
        """Return the full buffer's size, given one step of all envs, as ``env.fake_tensordict()``.

        Priorities add 8 bytes a window. If episodes average under 256 steps, their last
        observations take more: up to two each.
        """
        return self.storage.bytes_needed(step.reshape(-1))

    def extend(self, rollout: TensorDictBase, *, update_priority: bool | None = None) -> Tensor:
        """Add ``[num_envs, T]`` steps, or one env's ``[T]``. Return the windows this completes.

        New windows have the largest priority so far. To give them their own, score
        ``buffer[new_windows]`` and pass it to :meth:`update_tensordict_priority`.
        """
        if update_priority:
            raise ValueError("Priorities belong to windows. Score `buffer[new_windows]` instead.")
        if rollout.ndim == 0 or rollout.batch_size.numel() == 0:
            raise ValueError(f"Expected [num_envs, T] steps, got {list(rollout.batch_size)}.")
        return self.write(rollout if rollout.ndim == 2 else rollout.reshape(-1, rollout.shape[-1]))

    def add(self, step: TensorDictBase) -> Tensor:
        """Add one step of every env."""
        return self.extend(step.unsqueeze(-1))

    def indices(self) -> Tensor:
        """Return the ``"index"`` of every window stored, oldest first."""
        live = self.storage.live()
        return live.start + torch.arange(len(live), device=self.storage.device)

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> TensorDictBase:
        """Return windows by their ``"index"``. A slice counts from the oldest window stored."""
        wanted = self.indices()[index] if isinstance(index, slice) else index
        numbers = torch.as_tensor(wanted, dtype=torch.long, device=self.storage.device)
        if not self.storage.contains(numbers).all():
            live = self.storage.live()
            raise IndexError(f"The buffer holds the windows in {live}, not all of {index}.")
        batch = self.storage.get(numbers.reshape(-1))
        batch = self.transformed(batch.set("index", numbers.reshape(-1, 1).expand(batch.shape)))
        return batch if numbers.ndim else batch[0]

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set each window's priority to 0.9 max + 0.1 mean of its learning steps' ``td_error``."""
        learned = slice(self.layout.burn_in, self.layout.burn_in + self.layout.unroll)
        td_error = require(data, self.priority_key, self).reshape(data.shape)
        priority = sequence_priority(td_error[:, learned], data[MASK_KEY][:, learned])
        self.update_priority(data["index"][:, 0], priority)

    def visit_steps(self, batch: TensorDictBase, loss: Tensor, is_trained: Tensor) -> None:
        """Pass a sample's ``[B, T]`` losses to its steps, each of which stands for one window.

        It needs ``unroll=1``. With ``burn_in=T - 1`` that window is the one that the step ends, as
        in Curious Replay. Steps that are false in ``is_trained`` are left as they were.
        """
        if self.layout.unroll != 1:
            raise ValueError(f"Each step must have a window, but unroll is {self.layout.unroll}.")
        index = batch["index"]
        later = torch.arange(index.shape[1], device=index.device) - self.layout.burn_in
        index, chosen = index + later * self.storage.streams.num_envs, is_trained.to(index.device)
        self.update_priority(index[chosen], loss.to(index.device)[chosen])

    def sample_sequences(self, batch_size: int, length: int) -> TensorDictBase:
        """Sample ``[batch_size, length]`` steps uniformly, each row from some window's start."""
        live = self.storage.live(length)
        if not live:
            raise RuntimeError(f"The buffer holds no sequence of {length} steps yet.")
        index = torch.randint(
            live.start,
            live.stop,
            (batch_size,),
            device=self.storage.device,
            generator=generator_of(self),
        )
        return self.transformed(self.storage.get(index, length))

    def sample_pairs(
        self, batch_size: int, max_gap: int = 1, *, keys: Sequence[NestedKey] = ("action",)
    ) -> TensorDictBase:
        """Sample observations uniformly, each with a later one of its episode under ``"next"``.

        ``"gap"`` is the steps between them: uniform from 1 to ``max_gap``, or fewer where the
        episode ends first. Those of ``keys`` that are stored come too, from the pair's first step.
        The buffer's transforms are not applied.
        """
        if max_gap < 1:
            raise ValueError(f"max_gap must be at least 1, got {max_gap}.")
        pairs = self.storage.streams.draw_pairs(batch_size, max_gap, keys, generator_of(self))
        return TensorDict(pairs, [batch_size], device=self.storage.device)


class _StreamWriter(SavedAsStateDict, Writer):
    """Append to the streams, and keep the sampler in step with them."""

    def __init__(self, storage: WindowStorage, sampler: WindowSampler) -> None:
        super().__init__()
        self.storage, self.sampler = storage, sampler
        self._write_count = 0

    def extend(self, data: TensorDictBase) -> Tensor:
        self.storage.append(data)
        self.count(data)
        return self.sampler.follow(self.storage.live())

    def count(self, data: TensorDictBase) -> None:
        self._write_count += data.numel()

    def add(self, data: TensorDictBase) -> Tensor:
        return self.extend(data.reshape(-1, 1))

    def _empty(self, empty_write_count: bool = True) -> None:
        if empty_write_count:
            self._write_count = 0

    def state_dict(self) -> dict[str, Any]:
        return {"write_count": self._write_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._write_count = state["write_count"]


class Write(NamedTuple):
    """What the host knows of a write in advance. A graph serves all writes with the same values."""

    offset: int
    gone: int
    new: int


class FixedShapes:
    """Use a buffer that already holds windows, without reading a value back or checking one.

    It makes room for a last observation after every step, so that no tensor ever moves.
    """

    def __init__(self, buffer: SequenceReplayBuffer) -> None:
        self.storage: WindowStorage = buffer.storage
        self.sampler: WindowSampler = buffer.sampler
        self._writer = buffer.writer
        self.storage.streams.make_all_room()

    @staticmethod
    def suits(buffer: SequenceReplayBuffer) -> bool:
        """Whether the buffer is a plain one, with observations that are small enough to double."""
        storage = buffer.storage
        if type(buffer.sampler) is not WindowSampler or buffer.transform:
            return False
        rings = storage.streams.observations.values()
        return sum(ring.frames.nbytes for ring in rings) <= _MOST_EXTRA_BYTES

    def plan(self, rollout: TensorDictBase) -> Write | None:
        """Count a rollout that :meth:`write` takes next, unless it would displace all windows."""
        storage, streams, before = self.storage, self.storage.streams, self.sampler.live
        after = storage.live(time=streams.time + rollout.shape[1])
        if after.start >= before.stop:
            return None
        offset = min(storage.steps_to_a_window(), rollout.shape[1])
        streams.time, self.sampler.live = streams.time + rollout.shape[1], after
        self._writer.count(rollout)
        return Write(offset, after.start - before.start, after.stop - before.stop)

    def write(self, rollout: TensorDictBase, plan: Write) -> Tensor:
        """Add steps that continue the stored ones, and return the windows that they complete."""
        self.storage.write(rollout, plan.offset)
        return self.sampler.move_on(plan.gone, plan.new)

    def windows(self, index: Tensor) -> TensorDictBase:
        batch = self.storage.get(index)
        return batch.set("index", index.unsqueeze(1).expand(batch.shape))

    def sample(self, batch_size: int) -> TensorDictBase:
        index, weight = self.sampler.draw(batch_size)
        batch = self.windows(index)
        return batch.set("priority_weight", weight.unsqueeze(1).expand(batch.shape))
