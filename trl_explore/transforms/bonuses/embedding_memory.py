"""The memory of an episode's embeddings, which ETD, DEIR, NGU and RE3 search."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trl_explore.functional.rings import Ring, squared_distances
from trl_explore.transforms.batches import is_in_a_graph
from trl_explore.transforms.bonuses.options import Option
from trl_explore.transforms.networks import embed_fixed
from trl_explore.transforms.normalizers import State

MEMORY_OPTIONS = {"memory_size": Option("an episode's latest steps that are remembered", low=1)}
NEIGHBOURS = Option("nearest embeddings that count; null: ngu's 10, or re3's 5", low=1)

_STEPS_AT_ONCE = 64  # This bounds the size of a table of distances.


@dataclass(frozen=True)
class EmbeddingMemory:
    """Each env's latest embeddings, kept in an :class:`EpisodicReward`'s ``memory``.

    Step ``t`` stores the embedding of ``o_t``, and then compares that of ``o_t+1`` with all that
    are stored. An embedding stays as it was computed, though the encoder goes on learning. It takes
    ``4 * size * width`` bytes for each env.

    Args:
        size: the steps that are remembered. In a longer episode, the oldest are dropped.
        width: of what is stored for a step.
    """

    size: int
    width: int

    def __post_init__(self) -> None:
        if self.size < 1:
            raise ValueError(f"memory_size must be positive, got {self.size}.")

    def initial(self, like: Tensor) -> State:
        """Return one env's, as ``initial_memory`` does, with ``like``'s device and dtype."""
        embeddings = like.new_zeros(()).expand(self.size + 1, self.width)
        return {"embeddings": embeddings, "length": like.new_zeros((), dtype=torch.long)}

    def ring(self, steps: Tensor, starts: Tensor | None, memory: State) -> Ring:
        """Return where ``[B, T, ...]`` steps stand against the memory."""
        never = steps.new_zeros(steps.shape[:2], dtype=torch.bool)
        return Ring.at(memory["length"], never if starts is None else starts, self.size)

    def nearest(
        self,
        entries: Tensor,
        queries: Tensor,
        starts: Tensor | None,
        memory: State,
        *,
        count: int = 1,
        distances: Callable[[Tensor, Tensor], Tensor] = squared_distances,
    ) -> Tensor:
        """Store ``[B, T, D]`` entries, and return each query's ``[B, T, count]`` least distances.

        Where the episode has fewer steps so far, the rest are infinite. ``distances`` maps the
        queries and ``[B, N, D]`` entries to ``[B, T, N]``.
        """
        found, stored = [], memory["embeddings"]
        entries, queries = entries.to(stored.dtype), queries.to(stored.dtype)
        for first in range(0, entries.shape[1], _STEPS_AT_ONCE):
            part = slice(first, first + _STEPS_AT_ONCE)
            new, asked = entries[:, part], queries[:, part]
            ring, slots = (
                self.ring(new, None if starts is None else starts[:, part], memory),
                self.size,
            )
            if stored.is_cpu and not is_in_a_graph():  # Elsewhere, shapes must not vary.
                slots = min(slots, max(1, int(ring.length.max())))
            apart = torch.cat([distances(asked, x) for x in (stored[:, :slots], new)], dim=2)
            times = torch.cat([ring.slot_times(slots), ring.now], dim=1)
            found.append(_least(apart.masked_fill_(~ring.sees(times), torch.inf), count))
            ring.write(stored, new)
            memory["length"].copy_(ring.length_after)
        return torch.cat(found, dim=1)


def embed_both(encoder: nn.Module, values: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the embeddings of ``[B, T]`` observations, and of the next ones."""
    before, after = (embed_fixed(encoder, x, x.shape[:2]) for x in (values[0], values[-1]))
    return before, after


def _least(values: Tensor, count: int) -> Tensor:
    if count == 1:
        return values.amin(2, keepdim=True)
    padded = nn.functional.pad(values, (0, max(0, count - values.shape[2])), value=torch.inf)
    return padded.topk(count, largest=False).values
