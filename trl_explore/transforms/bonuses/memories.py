"""The layouts of an env's episodic memory: count tables, and rings of embeddings."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from trl_explore.functional.counts import HASHES
from trl_explore.functional.distances import Metric, Ring, squared_distances
from trl_explore.functional.masks import blank
from trl_explore.functional.nested import Observation, tensors_in, with_tensors
from trl_explore.modules._kernels import nearest
from trl_explore.transforms.batches import is_in_a_graph
from trl_explore.transforms.bonuses.core import Option
from trl_explore.transforms.networks import embed_fixed
from trl_explore.transforms.normalizers import State

ORDINARY_EPISODE = 4500  # Five minutes of Atari. It stands in for a time limit that is not known.

_LEAST_SLOTS, _MOST_SLOTS, _SLOTS_A_KEY = 2**13, 2**21, 8
_SAMPLED_SLOTS, _FULL = 1024, 0.3  # With this share of slots in use, 9% of new keys are missed.
MEMORY_SIZE = Option("steps that each env remembers; null: a whole episode", low=1)
MEMORY_OPTIONS = {
    "memory_size": MEMORY_SIZE,
    "refresh": Option("remembered steps that are embedded again, for each new step", low=0),
}
NEIGHBOURS = Option("number of nearest neighbours; null: 10 for ngu, 5 for re3", low=1)

# These bound the size of a table of distances, and of the batch that an encoder is given.
_STEPS_AT_ONCE, _VALUES_AT_ONCE = 64, 2**18
_BYTES_AN_ENV = 2**23


class Store:
    """The layout of one env's memory. A bonus and its clones share one.

    Args:
        size: its slots. With None, the first env that the bonus meets decides.
        meanwhile: the size until then.
    """

    def __init__(self, size: int | None, meanwhile: int) -> None:
        self.size, self.is_sized = int(size or meanwhile), size is not None

    def fit(self, entries: int) -> None:
        """Make room for this many distinct entries in an episode."""
        raise NotImplementedError

    def initial(self, like: Tensor) -> State:
        """Return one env's memory at an episode's start, on ``like``'s device."""
        raise NotImplementedError

    def adopt(self, memory: State) -> None:
        """Take the size of a memory that is being loaded."""
        raise NotImplementedError

    def overflow(self, memory: State) -> str | None:
        """Return what is lost and what to do, if an episode has outgrown ``memory``."""
        raise NotImplementedError


class CountTable(Store):
    """Two hash tables of counts, for :func:`~trl_explore.functional.counts.count_visits`."""

    name = "counts"

    def __init__(self, size: int | None) -> None:
        super().__init__(size, _LEAST_SLOTS)

    def fit(self, entries: int) -> None:
        wanted = 1 << (_SLOTS_A_KEY * entries - 1).bit_length()
        self.size = min(max(wanted, _LEAST_SLOTS), _MOST_SLOTS)

    def initial(self, like: Tensor) -> State:
        table = like.new_zeros(HASHES, self.size, dtype=torch.int32)
        return {"counts": table, "is_new": like.new_ones((), dtype=torch.bool)}

    def adopt(self, memory: State) -> None:
        if self.name in memory:
            self.size, self.is_sized = memory[self.name][0].numel() // HASHES, True

    def in_use(self, slots: Tensor, memory: State) -> Tensor:
        return slots > 0

    def overflow(self, memory: State) -> str | None:
        if self.name not in memory:
            return None
        sample = memory[self.name].flatten(1)[:, :_SAMPLED_SLOTS]
        if self.in_use(sample, memory).float().mean(1).max() <= _FULL:
            return None
        return f"it takes new observations for seen ones. Raise capacity from {self.size}"


class EmbeddingMemory(Store):
    """Each env's latest embeddings, kept in an :class:`EpisodicReward`'s ``memory``.

    Step ``t`` stores the embedding of ``o_t``, and then compares that of ``o_t+1`` with all that
    are stored. As an encoder learns, its old embeddings drift from its new ones, and an agent would
    be rewarded for going back to what it saw long ago. So the memory can keep the observations too,
    and embed them again.

    Args:
        size: the steps that are remembered. In a longer episode, the oldest are dropped. With
            None, :meth:`fit` decides.
        width: of what is stored for a step.
        example: one observation, if they are to be kept.
        refresh: how many of those :meth:`renew` embeds again for each new step. A rollout of
            ``size / refresh`` steps is thus compared with fresh embeddings alone.
    """

    def __init__(
        self, size: int | None, width: int, example: Observation | None = None, refresh: int = 0
    ) -> None:
        if (size is not None and size < 1) or refresh < 0:
            raise ValueError(
                f"memory_size must be positive, and refresh at least 0: {size}, {refresh}."
            )
        super().__init__(size, ORDINARY_EPISODE)
        self.width, self.refresh, self.spans_episodes = width, refresh, False
        entries = [] if example is None else tensors_in(example)
        self._entries = {f"seen{i}": (x.shape, x.dtype) for i, x in enumerate(entries)}

    def fit(self, entries: int) -> None:
        """Only an episode that is longer than an ordinary one may be cut, to save memory."""
        kept = sum(shape.numel() * dtype.itemsize for shape, dtype in self._entries.values())
        self.size = min(entries, max(ORDINARY_EPISODE, _BYTES_AN_ENV // (kept + 4 * self.width)))

    def adopt(self, memory: State) -> None:
        if "embeddings" in memory:
            self.size, self.is_sized = memory["embeddings"].shape[1] - 1, True

    def overflow(self, memory: State) -> str | None:
        if self.spans_episodes or memory["length"].max() <= self.size:
            return None
        return f"it forgets an episode's first steps. Raise memory_size from {self.size}"

    def blank_observation(self, like: Tensor) -> State:
        """Return zeros for each entry of a kept observation, on ``like``'s device."""
        entries = self._entries.items()
        return {name: like.new_zeros((), dtype=x).expand(shape) for name, (shape, x) in entries}

    def initial(self, like: Tensor) -> State:
        slot = self.blank_observation(like) | {"embeddings": like.new_zeros(()).expand(self.width)}
        rings = {name: x.expand(self.size + 1, *x.shape) for name, x in slot.items()}
        return rings | dict.fromkeys(["length", "turn"], like.new_zeros((), dtype=torch.long))

    def ring(self, steps: Tensor, starts: Tensor | None, memory: State) -> Ring:
        """Return where ``[B, T, ...]`` steps stand against the memory."""
        never = steps.new_zeros(steps.shape[:2], dtype=torch.bool)
        return Ring.at(memory["length"], never if starts is None else starts, self.size)

    def earlier(self, seen: Observation, ring: Ring, age: Tensor, memory: State) -> list[Tensor]:
        """Return the entries of what was seen ``age`` steps before each of ``[B, T]`` new steps."""
        pairs = zip(self._entries, tensors_in(seen), strict=True)
        return [ring.earlier(memory[name], x.to(memory[name].dtype), age) for name, x in pairs]

    def renew(
        self,
        embed: Callable[[Observation], Tensor],
        seen: Observation,
        starts: Tensor | None,
        memory: State,
    ) -> None:
        """Embed kept observations again, and then keep ``[B, T]`` new ones.

        Call it before :meth:`nearest`. What ``embed`` gives replaces the first of a slot's values.
        """
        ring, stored = self.ring(tensors_in(seen)[0], starts, memory), memory["embeddings"]
        if self.refresh:
            slots = ring.slots_in_turn(self.refresh * ring.now.shape[1], memory["turn"]).flatten()
            rows = torch.arange(len(slots), device=slots.device) // (len(slots) // len(stored))
            if _may_vary_shapes(stored):
                rows, slots = rows[slots < self.size], slots[slots < self.size]
            values = sum(shape.numel() for shape, _ in self._entries.values())
            most = max(64, _VALUES_AT_ONCE // values) if stored.is_cpu else len(slots)
            for first in range(0, len(slots), most):
                row, slot = rows[first : first + most], slots[first : first + most]
                kept = (_at(memory[name], row, slot) for name in self._entries)
                fresh = embed(_rows_like(seen, list(kept))).to(stored.dtype)
                stored[row, slot, : fresh.shape[1]] = blank(fresh, slot < self.size)
        for name, entry in zip(self._entries, tensors_in(seen), strict=True):
            ring.write(memory[name], entry.to(memory[name].dtype))

    def nearest(
        self,
        entries: Tensor,
        queries: Tensor,
        starts: Tensor | None,
        memory: State,
        *,
        count: int = 1,
        metric: Metric = squared_distances,
    ) -> Tensor:
        """Store ``[B, T, D]`` entries, and return each query's ``[B, T, count]`` least distances.

        Where the episode has fewer steps so far, the rest are infinite. ``metric`` maps the
        queries and ``[B, N, D]`` entries to ``[B, T, N]``.
        """
        found, stored = [], memory["embeddings"]
        entries, queries = entries.to(stored.dtype), queries.to(stored.dtype)
        is_fused = _may_vary_shapes(stored) and nearest.serves(stored, metric)
        search = nearest.in_cpp if is_fused else nearest.in_torch
        at_once = entries.shape[1] if is_fused else _STEPS_AT_ONCE
        for first in range(0, entries.shape[1], at_once):
            part = slice(first, first + at_once)
            new, asked = entries[:, part], queries[:, part]
            ring = self.ring(new, None if starts is None else starts[:, part], memory)
            slots = self.size
            if _may_vary_shapes(stored):
                slots = min(slots, max(1, int(ring.length.max())))
            times = torch.cat([ring.slot_times(slots), ring.now], dim=1)
            both = torch.cat([stored[:, :slots], new], dim=1)
            found.append(search(asked, both, times, ring, count, metric))
            ring.write(stored, new)
            memory["length"].copy_(ring.length_after)
        return torch.cat(found, dim=1)


def embed_both(encoder: nn.Module, values: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the embeddings of ``[B, T]`` observations, and of the next ones."""
    before, after = (embed_fixed(encoder, x, x.shape[:2]) for x in (values[0], values[-1]))
    return before, after


def _may_vary_shapes(stored: Tensor) -> bool:
    return stored.is_cpu and not is_in_a_graph()


def _at(rings: Tensor, row: Tensor, slot: Tensor) -> Tensor:
    return rings.flatten(0, 1).index_select(0, row * rings.shape[1] + slot)


def _rows_like(seen: Observation, entries: list[Tensor]) -> Observation:
    """Return ``[N]`` observations with the structure of the ``[B, T]`` ones in ``seen``."""
    if isinstance(seen, Tensor):
        return entries[0]
    return with_tensors(seen[0, :1].expand(len(entries[0])), entries)
