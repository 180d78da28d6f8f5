"""A count of an observation's parts, which rewards the rare ones most."""

import functools
from typing import Any, ClassVar

import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from trl_explore.functional.counts import HASHES, first_of_each, hash_keys
from trl_explore.functional.features import (
    changed_cells,
    changed_tiles,
    number_of_pairs,
    pair_hashes,
    steady_context,
)
from trl_explore.functional.images import is_image
from trl_explore.functional.nested import Observation, tensors_in
from trl_explore.functional.returns import running_returns
from trl_explore.modules.specs import entries_of, is_image_spec, most_values
from trl_explore.transforms.bonuses.core import Option
from trl_explore.transforms.bonuses.episodic import COUNT_OPTIONS, EpisodicReward
from trl_explore.transforms.bonuses.memories import CountTable
from trl_explore.transforms.keys import next_key
from trl_explore.transforms.normalizers import State

_LEAST_LIFELONG_SLOTS, _LIFELONG_SLOTS_FOR_IMAGES = 2**18, 2**20
_WATCHED_CELLS = 1024
_MOST_CHANGED_CELLS, _MOST_CHANGED_TILES = 128, 32
_PADDING = 1  # Not 0, which is the hash of a cell of zeros.


class _StampTable(CountTable):
    """A slot holds the time when it was last filled, so a start clears nothing.

    A row's time is ``own_episodes``. It counts episodes, or with an image steps.
    """

    name = "filled_in"
    span = 0  # How long before the present a slot still counts.

    def initial(self, like: Tensor) -> State:
        return {
            "filled_in": like.new_zeros(HASHES * self.size, dtype=torch.int32),
            "own_episodes": like.new_zeros((), dtype=torch.int32),
        }

    def in_use(self, slots: Tensor, memory: State) -> Tensor:
        return (slots >= memory["own_episodes"].unsqueeze(1) - self.span) & (slots != 0)


class FeatureCountReward(EpisodicReward):
    """Reward each feature once in an episode, and more if few episodes have had it.

    An observation is a set of cells: the vectors along a grid's last dimension, or a vector's
    entries. Each cell gives two features, its content wherever it is and its content at its
    position. A feature that is new to the episode adds ``min(max_reward, share^-rarity)`` to the
    raw bonus. Here ``share = (n + 1) / (e + 1)``, where ``n`` of all envs' ``e`` episodes have had
    the feature. An episode's first observation is not counted. In a grid of over 1,024 cells, only
    those that a step changes are counted, at most 128, so its background earns and costs nothing.

    An image's features are :func:`~trl_explore.functional.features.changed_tiles`. If there is an
    image, a feature is new whenever it has been absent for ``forget_after`` steps, ``n`` counts
    those times, and ``e`` is the number of steps over ``forget_after``. A step then earns only its
    best feature's reward. A sum would reward whatever changes the most tiles, such as jumping.

    This is the novelty test of width-based planning (Lipovetzky and Geffner 2012) with a lifelong
    count as its weight. It has no network and no default normaliser. Replay keeps the whole raw
    bonus as the episodic factor.

    Args:
        context: the index of a cell whose content is part of every feature, such as one that shows
            an inventory. When it changes, all that is in view is new again. Cells are numbered in
            row-major order, through a composite's entries in turn. Every cell is then counted, as
            with ``tiles=0``.
        find_context: without a ``context``, find one among the first 1,024 cells of the grids. It
            is those cells that usually keep a new content for over four steps.
        most_gains: the number of positive task rewards in the episode so far, up to this many, is
            part of every feature (Bandres et al. 2018, arXiv:1801.03354). A room is then new again
            with a key, however little of the screen the key changes.
        reward_key: the task's reward, which only ``most_gains`` reads.
        pairs: the most features that each join two entries of the vectors, such as x and y. With a
            ``resolution``, they take floats in bins that are 4, 16 and 64 times as wide.
        tiles: an image is cut into this many tiles a side. With 0, it is read as any other grid,
            and every cell of a large grid is counted.
        shaded: whether a tile's shade is part of its feature. Without it, only where something
            moved counts, so sprites that wander by themselves soon stop being rare.
        forget_after: with an image, the steps after which an absent feature is new again.
        position_weight: multiplies the rewards of the cells' features that have a position.
        rarity: the exponent. With 0, every new feature is worth the same.
        max_reward: the most that one feature can add.
        **options: those of :class:`EpisodicReward`.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth()
        >>> rollout = env.append_transform(FeatureCountReward.from_env(env)).rollout(3)
        >>> bool(rollout["next", "intrinsic_reward"][0, 0] > 0)
        True
    """

    options: ClassVar = {
        "context": Option("index of a cell that is part of every feature", low=0),
        "find_context": Option("without a context: take the cells that keep a new content"),
        "most_gains": Option("count features apart after each of this many rewards", low=0),
        "pairs": Option("most features that join two entries of a vector", low=0),
        "tiles": Option("tiles along each side of an image; 0: count every cell", low=0),
        "shaded": Option("with an image: whether a tile's shade is part of its feature"),
        "forget_after": Option("with an image: steps until an absent feature is new again", low=1),
        "position_weight": Option("weight of the features that have a position", low=0),
        "rarity": Option("exponent of the share of episodes with a feature", low=0),
        "max_reward": Option("largest reward for one feature", above=0),
        **COUNT_OPTIONS,
    }
    loss_keys = ()
    is_factor_alone = True

    def __init__(
        self,
        *,
        context: int | None = None,
        find_context: bool = False,
        most_gains: int = 0,
        reward_key: NestedKey = "reward",
        pairs: int = 0,
        tiles: int = 16,
        shaded: bool = True,
        forget_after: int = 40,
        position_weight: float = 0.1,
        rarity: float = 0.5,
        max_reward: float = 30.0,
        **options: Any,
    ) -> None:
        sizes = {"context": context or 0, "pairs": pairs, "tiles": tiles, "rarity": rarity}
        sizes |= {"most_gains": most_gains, "position_weight": position_weight}
        for name, size in sizes.items():
            if size < 0:
                raise ValueError(f"{name} cannot be negative, but is {size}.")
        for name, value in {"max_reward": max_reward, "forget_after": forget_after}.items():
            if value <= 0:
                raise ValueError(f"{name} must be positive, but is {value}.")
        super().__init__(**options)
        self.context, self.position_weight = context, position_weight
        self.rarity, self.max_reward, self.most_gains = rarity, max_reward, most_gains
        self.tiles, self.forget_after = tiles if context is None else 0, forget_after
        self.find_context, self.pairs = find_context and context is None, pairs
        self.reward_key, self.shaded = reward_key, shaded
        self._board_shapes: set[torch.Size] = set()
        self.store: _StampTable = _StampTable(options.get("capacity"))

    def most_entries(self, spec: TensorSpec, steps: int) -> int:
        keys, steps = 0, self._steps_remembered(spec.zero((1, 1))) or steps
        for entry in entries_of(spec).values():
            if self._is_tiled(blank := entry.zero((1, 1))):
                keys += steps * _MOST_CHANGED_TILES
                continue
            cells, content = _as_cells(blank).shape[2:]
            values = most_values(entry, content)
            # Most steps change only a few of a large grid's cells.
            shown = steps * (_MOST_CHANGED_CELLS // 8 if self._is_large(blank) else cells)
            keys += min(shown, cells * values) + min(shown, values)
        entries = sum(x.shape[2] for x in _vectors_in(spec.zero((1, 1))))
        # Most pairs have wide bins, and so are seldom new.
        return keys + number_of_pairs(entries, self.pairs) * steps // 2

    def _check_env(self, env: EnvBase) -> None:
        entries = entries_of(self._observation_spec(env)).values()
        self._board_shapes = {x.shape for x in entries if not is_image_spec(x)}
        super()._check_env(env)
        blank = self._observation_spec(env).zero((1, 1))
        self._check_context(sum(_as_cells(x).shape[2] for x in tensors_in(blank)))
        self.store.span = self._steps_remembered(blank)

    def _check_context(self, cells: int) -> None:
        if self.context is not None and self.context >= cells:
            raise ValueError(
                f"context={self.context} is no cell of {self.observation_key!r}, which has {cells}."
            )

    @property
    def read_keys(self) -> list[NestedKey]:
        reward = [next_key(self.reward_key)] if self.most_gains else []
        return [self.observation_key, next_key(self.observation_key), *reward]

    def initial_memory(self) -> State:
        gains = {"gains": self.scale.new_zeros((), dtype=torch.float32)} if self.most_gains else {}
        return super().initial_memory() | self._for_a_context("held_cells") | gains

    def lasting_memory(self) -> State:
        least = _LIFELONG_SLOTS_FOR_IMAGES if self.store.span else _LEAST_LIFELONG_SLOTS
        slots = max(least, self.store.size)
        return {
            "episodes_with": self.scale.new_zeros(HASHES * slots, dtype=torch.int64),
            "episodes": self.scale.new_zeros((), dtype=torch.int64),
        } | self._for_a_context("cell_tallies")

    def _for_a_context(self, name: str) -> State:
        zeros = self.scale.new_zeros(2, _WATCHED_CELLS, dtype=torch.int64)
        return {name: zeros} if self.find_context else {}

    def _is_tiled(self, values: Tensor) -> bool:
        shape = values.shape[2:]
        return self.tiles > 0 and is_image(shape) and shape not in self._board_shapes

    def _is_large(self, values: Tensor) -> bool:
        return self.tiles > 0 and values.ndim > 3 and values.shape[2:-1].numel() > _WATCHED_CELLS

    def _steps_remembered(self, seen: Observation) -> int:
        """Return 0 if the memory holds a whole episode."""
        return self.forget_after if any(map(self._is_tiled, tensors_in(seen))) else 0

    def _features_of(
        self, before: Observation, seen: Observation, begins: Tensor, valid: Tensor, memory: State
    ) -> tuple[Tensor, Tensor]:
        """Return ``[B, T, HASHES, K]`` hashes and ``[B, T, K]`` weights, which are 0 in repeats."""
        parts: list[tuple[Tensor, Tensor]] = []
        others = []
        for old, new in zip(tensors_in(before), tensors_in(seen), strict=True):
            if self._is_tiled(new):
                keys, counts = changed_tiles(
                    old, new, self.tiles, _MOST_CHANGED_TILES, shaded=self.shaded
                )
                hashes = hash_keys(keys) ^ len(parts)  # Each image has features of its own.
                parts.append((hashes.where(counts.unsqueeze(3), _PADDING), counts.float()))
            else:
                others.append((old, new))
        if others:
            parts.append(self._features_of_cells(others, begins, valid, memory))
        if (pairs := self._pairs_in(seen)) is not None:
            parts.append((pairs, pairs.new_ones(pairs.shape[:3], dtype=torch.float32)))
        hashes, weights = (torch.cat(x, dim=2) for x in zip(*parts, strict=True))
        return hashes.transpose(2, 3), weights

    def _features_of_cells(
        self, steps: list[tuple[Tensor, Tensor]], begins: Tensor, valid: Tensor, memory: State
    ) -> tuple[Tensor, Tensor]:
        """``steps`` has each entry's values before and after."""
        entries, grids, cells = [], [], 0
        for old, new in steps:
            entries.append(self._counted_in(own := self._in_bins(_as_cells(new)), old, cells))
            cells += own.shape[2]
            # In a large grid, the cells under an agent that stands still would pass for a context.
            grids += [entries[-1][0]] if new.ndim > 3 and not self._is_large(new) else []
        self._check_context(cells)
        contents, positions, counts = (torch.cat(x, dim=2) for x in zip(*entries, strict=True))
        once = (first_of_each(contents) & counts).float()
        if self.context is not None:
            contents = contents ^ hash_keys(contents[:, :, self.context]).unsqueeze(2)
        elif self.find_context and grids:
            watched = torch.cat(grids, dim=2)[:, :, :_WATCHED_CELLS, 0]
            kept = (memory[x][..., : watched.shape[2]] for x in ("held_cells", "cell_tallies"))
            contents = contents ^ steady_context(watched, begins, valid, *kept).unsqueeze(2)
        hashes = torch.cat([contents, contents ^ positions], dim=2)
        return hashes, torch.cat([once, counts * self.position_weight], dim=2)

    def _counted_in(self, cells: Tensor, before: Tensor, first: int) -> tuple[Tensor, ...]:
        """Return the hashes of an entry's contents and positions, and which of them count."""
        numbers = torch.arange(first, first + cells.shape[2], device=cells.device)
        # A second column keeps a position's hash from being that of a number in a cell.
        positions = hash_keys(~numbers.unsqueeze(1).expand(-1, 2))
        if not self._is_large(before):
            counts = cells.new_ones(cells.shape[:3], dtype=torch.bool)
            return hash_keys(cells), positions.expand(*cells.shape[:2], -1, -1), counts
        picked, counts = changed_cells(self._in_bins(_as_cells(before)), cells, _MOST_CHANGED_CELLS)
        contents = hash_keys(cells.take_along_dim(picked.unsqueeze(3), 2))
        return contents.where(counts.unsqueeze(3), _PADDING), positions[picked], counts

    def _pairs_in(self, seen: Observation) -> Tensor | None:
        vectors = _vectors_in(seen)
        if not number_of_pairs(sum(x.shape[2] for x in vectors), self.pairs):
            return None
        has_bins = self.resolution is not None
        is_binned = [
            x.new_full(x.shape[2:], has_bins and x.is_floating_point(), dtype=torch.bool)
            for x in vectors
        ]
        values = torch.cat([self._in_bins(x).double() for x in vectors], dim=2)
        return pair_hashes(values, torch.cat(is_binned), self.pairs)

    def remember(
        self, values: list[Tensor], starts: Tensor | None, valid: Tensor | None, memory: State
    ) -> Tensor:
        like = tensors_in(values[0])[0]
        valid = like.new_ones(like.shape[:2], dtype=torch.bool) if valid is None else valid
        begins = torch.zeros_like(valid) if starts is None else starts.clone()
        begins[:, 0] |= memory["own_episodes"] == 0
        begins = begins & valid
        hashes, weights = self._features_of(values[0], values[1], begins, valid, memory)
        if self.most_gains:
            gained = ((values[2].reshape(valid.shape) > 0) & valid).float()
            gains = running_returns(gained, begins, memory["gains"], gamma=1.0)
            memory["gains"].copy_(gains[:, -1])
            stage = gains.clamp(max=self.most_gains).long().unsqueeze(2)
            hashes = hashes ^ hash_keys(stage).unsqueeze(3)
        table = torch.arange(HASHES, device=hashes.device).unsqueeze(1)
        own = (hashes % self.store.size + table * self.store.size).flatten(2)
        slots = len(memory["episodes_with"]) // HASHES
        shared = hashes % slots + table * slots
        weights = weights * valid.unsqueeze(2)
        span = self._steps_remembered(values[1])
        # Where time is in steps, a start skips enough of it to forget everything.
        ticks, tally = (begins * span + valid, valid) if span else (begins, begins)
        times = memory["own_episodes"].unsqueeze(1) + ticks.cumsum(1, dtype=torch.int32)
        totals = memory["episodes"] + tally.sum(0).cumsum(0)
        memory["own_episodes"].copy_(times[:, -1])
        memory["episodes"].copy_(totals[-1])

        # With this many keys in a step, a loop over time is several times faster than a sort.
        filled_in, episodes_with = memory["filled_in"], memory["episodes_with"]
        counts, new, earlier = weights > 0, [], []
        for t in range(hashes.shape[1]):
            now = times[:, t, None]
            last = filled_in.gather(1, own[:, t])
            filled_in.scatter_(1, own[:, t], torch.where(valid[:, t, None], now, last))
            new.append((last < now - span).view_as(shared[:, t]).any(1) & counts[:, t])
            # On a CPU, `amin` over so short a dimension is many times slower.
            earlier.append(
                functools.reduce(torch.minimum, episodes_with.take(shared[:, t]).unbind(1))
            )
            added = new[-1].long().unsqueeze(1).expand_as(shared[:, t])
            episodes_with.scatter_add_(0, shared[:, t].flatten(), added.flatten())
        share = (torch.stack(earlier, 1) + 1.0) / (totals.unsqueeze(1) / (span or 1) + 1.0)
        rewards = weights * torch.stack(new, 1) * share.pow(-self.rarity).clamp(max=self.max_reward)
        return rewards.amax(2) if span else rewards.sum(2)


def _as_cells(values: Tensor) -> Tensor:
    """Return ``[B, T, *observation]`` as ``[B, T, cells, content]``."""
    return values.reshape(*values.shape[:2], -1, values.shape[-1] if values.ndim > 3 else 1)


def _vectors_in(seen: Observation) -> list[Tensor]:
    """Return the vectors and single numbers, as ``[B, T, D]``."""
    return [x.reshape(*x.shape[:2], -1) for x in tensors_in(seen) if x.ndim <= 3]
