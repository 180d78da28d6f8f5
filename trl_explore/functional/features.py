"""What a count of features sees: an image's tiles, changes, pairs of entries, and a context."""

import torch
from torch import Tensor

from trl_explore.functional.counts import hash_keys
from trl_explore.functional.images import channels_first

_SHADES = 32
_SCALES = 3
# A cell is steady if it has spent this many steps away from its first content for each change.
_STEADY_STEPS = 4
_PRIOR_CHANGES = 8  # So that one long wait does not make a cell steady.


def changed_tiles(
    before: Tensor, after: Tensor, side: int, most: int, *, shaded: bool = True
) -> tuple[Tensor, Tensor]:
    """Return ``[B, T, K, 3]`` keys of the tiles that a step changed, and which are not padding.

    An image is cut into ``side`` tiles a side. A key is a tile's index, its mean in 32 shades of
    grey, and the image's brightness, which is the mean of all its tiles' shades in eighths. Moving
    sprites hardly change that, so it tells apart the rooms of a game. Unless ``shaded``, the tile's
    own shade is given as 0.

    The ``[B, T]`` images have any layout. Their range is 255 for bytes, and else 1. A tile has
    changed if any of its pixels has, since a sprite may be too small or too faint to change its
    shade. Only the ``most`` that changed most are returned.

    Example:
        >>> black = torch.zeros(1, 1, 4, 4)
        >>> corner = black.clone()
        >>> corner[..., 2:, 2:] = 0.5
        >>> keys, are_real = changed_tiles(black, corner, side=2, most=2)
        >>> keys[are_real].tolist()
        [[3, 16, 32]]
    """
    old, new = (channels_first(x.flatten(0, 1)).float() for x in (before, after))
    white = 256 if after.dtype == torch.uint8 else 1
    amounts, indices = _tile_means((new - old).abs(), side).topk(min(most, side**2))
    shades = (_tile_means(new, side) * (_SHADES / white)).floor().long()
    brightness = (shades.sum(1, keepdim=True) * (256 // _SHADES) // side**2).expand_as(indices)
    keys = torch.stack([indices, shades.gather(1, indices) * shaded, brightness], 2).int()
    return keys.unflatten(0, after.shape[:2]), (amounts > 0).unflatten(0, after.shape[:2])


def _tile_means(images: Tensor, side: int) -> Tensor:
    planes = images.unbind(1)  # A CPU is slow to reduce so short a dimension.
    summed = sum(planes[1:], planes[0]).unsqueeze(1)
    return torch.nn.functional.adaptive_avg_pool2d(summed, side).flatten(1) / len(planes)


def changed_cells(before: Tensor, after: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Return ``[..., K]`` indices of the cells that changed, and which of those are not padding.

    The cells are ``[..., cells, content]``. If more than ``most`` changed, these are evenly spaced.

    Example:
        >>> cells = torch.tensor([[5], [5], [5], [5]])
        >>> changed_cells(cells, cells + torch.tensor([[0], [1], [0], [1]]), 3)
        (tensor([1, 3, 3]), tensor([ True,  True, False]))
        >>> changed_cells(cells, cells + 1, 2)[0]
        tensor([1, 3])
    """
    so_far = (before != after).any(-1).cumsum(-1)
    most = min(most, cells := so_far.shape[-1])
    ranks = torch.arange(1, most + 1, device=so_far.device)
    indices = torch.searchsorted(so_far, ranks * so_far[..., -1:].clamp(min=most) // most)
    return indices.clamp(max=cells - 1), indices < cells


def number_of_pairs(entries: int, most: int) -> int:
    """Return how many hashes :func:`pair_hashes` gives."""
    return min(most, _every_pair(entries))


def _every_pair(entries: int) -> int:
    return _SCALES * entries * (entries - 1) // 2


def pair_hashes(values: Tensor, is_binned: Tensor, most: int) -> Tensor:
    """Return ``[..., K, HASHES]``: each pair of a vector's entries, in bins of three widths.

    Args:
        values: ``[..., D]``.
        is_binned: ``[D]``, the entries whose whole values are numbers of bins. A pair merges 4, 16
            or 64 of those bins into one. All other values stand for themselves.
        most: the largest ``K``. If there are more pairs and widths, these are evenly spaced.
    """
    entries = values.shape[-1]
    count = number_of_pairs(entries, most)
    chosen = torch.arange(count, device=values.device) * _every_pair(entries) // count
    pair, width = chosen // _SCALES, 4 ** (1 + chosen % _SCALES)
    # Each entry with its neighbour around a circle, then with the next but one, and so on.
    sides = torch.stack([pair, pair + 1 + pair // entries], dim=1) % entries
    both = values[..., sides]
    merged = (both / width.unsqueeze(1)).floor()
    both = merged.where(is_binned[sides] & (both == both.round()), both)
    names = chosen.to(both.dtype).expand(both.shape[:-1]).unsqueeze(-1)
    return hash_keys(torch.cat([both, names], dim=-1))


def steady_context(
    cells: Tensor, begins: Tensor, valid: Tensor, held: Tensor, tallies: Tensor
) -> Tensor:
    """Return ``[B, T, HASHES]``, a hash of the steady cells that have changed in the episode.

    An inventory keeps a new content for a long time, whereas a cell of a moving view does not. The
    hash is 0 while no steady cell differs from the episode's first observation.

    Args:
        cells: ``[B, T, C]``, an integer for each cell's content.
        begins: ``[B, T]``, the first step of each episode.
        valid: ``[B, T]``, false in padding.
        held: ``[B, 2, C]``, each row's first cells in its episode, and its latest. It is updated.
        tallies: ``[2, C]``, how often each cell has changed in all rows, and for how many steps it
            has differed from the first. It is updated.
    """
    steps = torch.arange(1, cells.shape[1] + 1, device=cells.device)
    began = (begins * steps).cummax(1).values.unsqueeze(2).expand_as(cells)
    first = torch.cat([held[:, :1], cells], dim=1).gather(1, began)
    latest = torch.cat([held[:, 1:], cells[:, :-1]], dim=1)
    goes_on = (valid & ~begins).unsqueeze(2)
    changes, differs = (cells != latest) & goes_on, (cells != first) & goes_on
    so_far = tallies + torch.stack([changes, differs], dim=2).sum(0).cumsum(0)
    tallies.copy_(so_far[-1])
    held.copy_(torch.stack([first[:, -1], cells[:, -1]], dim=1))
    is_steady = so_far[:, 1] > _STEADY_STEPS * (so_far[:, 0] + _PRIOR_CHANGES)
    positions = torch.arange(cells.shape[2], device=cells.device).expand_as(cells)
    marked = hash_keys(torch.stack([cells, positions], dim=-1))
    return (marked * (differs & is_steady).unsqueeze(3)).sum(2) % 2**31
