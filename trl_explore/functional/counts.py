"""Counting visits in fixed-size tables, for whole sequences at once."""

import torch
from torch import Tensor

HASHES = 2
"""Each key has a slot in this many tables. Its count is the least of them (a count-min sketch)."""

_PRIME = 2**31 - 1


def hash_keys(keys: Tensor) -> Tensor:
    """Return ``[..., HASHES]`` integers below 2^31 for ``[..., D]`` keys of any dtype.

    The hashes depend on nothing else, such as a seed or the device.

    Example:
        >>> hashes = hash_keys(torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, -0.0]]))
        >>> hashes[0].equal(hashes[1]), hashes[0].equal(hashes[2])
        (False, True)
    """
    if keys.dtype.is_floating_point:
        keys = torch.where(keys == 0, 0, keys)  # -0 has other bits than 0.
    keys = keys.to(torch.uint8) if keys.dtype == torch.bool else keys
    digits = keys.flatten().contiguous().view(torch.uint8).view(*keys.shape[:-1], -1)
    count = digits.shape[-1]
    # Small enough that float64 sums the products exactly, in any order.
    bound = min(_PRIME, 2**45 // count)
    weights = _scramble(torch.arange(1, count * HASHES + 1, device=keys.device)) % bound
    return _scramble((digits.double() @ weights.view(count, HASHES).double()).long() % _PRIME)


def _scramble(numbers: Tensor) -> Tensor:
    """Mix integers below 2^31. No product overflows, which compiled C++ would not allow."""
    for multiplier, shift in ((1_597_334_677, 15), (1_103_515_245, 13), (742_938_285, 16)):
        numbers = numbers * multiplier % _PRIME
        numbers = numbers ^ (numbers >> shift)
    return numbers


def first_of_each(hashes: Tensor) -> Tensor:
    """Mark one of each distinct key among ``[..., K, HASHES]``, as ``[..., K]``."""
    ordered, order = (hashes[..., 0] * 2**31 + hashes[..., 1]).sort(dim=-1, stable=True)
    return torch.zeros_like(order, dtype=torch.bool).scatter(-1, order, _begins_run(ordered))


def count_visits(table: Tensor, hashes: Tensor, counted: Tensor, episodes: Tensor | None) -> Tensor:
    """Return how often each of a row's keys came earlier in its episode, and update ``table``.

    Args:
        table: ``[B, HASHES, capacity]``, the counts so far of each row's present episode. It is
            left with those of each row's last episode.
        hashes: ``[B, N, HASHES]``, the keys in order.
        counted: ``[B, N]``, the keys that count as visits. The others are only looked up.
        episodes: ``[B, N]``, how many episodes have begun in the row by each key. None if none do.

    Example:
        >>> hashes = hash_keys(torch.tensor([[[7], [8], [7], [7], [7]]]))
        >>> table, episodes = torch.zeros(1, HASHES, 64).int(), torch.tensor([[0, 0, 0, 0, 1]])
        >>> count_visits(table, hashes, torch.ones(1, 5).bool(), episodes).tolist()
        [[0, 0, 1, 2, 0]]
    """
    capacity = table.shape[-1]
    slots = (hashes % capacity).transpose(1, 2)
    visits = counted.to(table.dtype).unsqueeze(1).expand_as(slots)
    before, places = table.gather(-1, slots), slots
    if episodes is not None:
        episodes = episodes.unsqueeze(1)
        before, places = before * (episodes == 0), slots + episodes * capacity
    # Sorting puts each slot's visits side by side, in their order. A running sum then counts them.
    ordered, order = places.sort(dim=-1, stable=True)
    sorted_visits = visits.gather(-1, order)
    total = sorted_visits.cumsum(-1, dtype=table.dtype) - sorted_visits
    earlier = total - (total * _begins_run(ordered)).cummax(-1).values
    if episodes is not None:
        table.mul_(episodes[..., -1:] == 0)
        visits = visits * (episodes == episodes[..., -1:])
    table.scatter_add_(-1, slots, visits)
    return before.scatter_add(-1, order, earlier).amin(1)


def _begins_run(ordered: Tensor) -> Tensor:
    first = torch.ones_like(ordered[..., :1], dtype=torch.bool)
    return torch.cat([first, ordered[..., 1:] != ordered[..., :-1]], dim=-1)
