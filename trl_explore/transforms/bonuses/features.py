"""A count of an observation's parts, which rewards the rare ones most."""

import functools
from typing import Any, ClassVar

import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from trl_explore.functional.counts import HASHES, first_of_each, hash_keys
from trl_explore.functional.nested import Observation, tensors_in
from trl_explore.modules.specs import entries_of, most_values
from trl_explore.transforms.bonuses.core import Option
from trl_explore.transforms.bonuses.episodic import COUNT_OPTIONS, EpisodicReward
from trl_explore.transforms.bonuses.memories import CountTable
from trl_explore.transforms.keys import next_key
from trl_explore.transforms.normalizers import State

_LEAST_LIFELONG_SLOTS = 2**18


class _StampTable(CountTable):
    """A slot holds the number of the last episode that filled it, so a start clears nothing."""

    name = "filled_in"

    def initial(self, like: Tensor) -> State:
        return {
            "filled_in": like.new_zeros(HASHES * self.size, dtype=torch.int32),
            "own_episodes": like.new_zeros((), dtype=torch.int32),
        }

    def in_use(self, slots: Tensor, memory: State) -> Tensor:
        return (slots == memory["own_episodes"].unsqueeze(1)) & (slots != 0)


class FeatureCountReward(EpisodicReward):
    """Reward each feature once in an episode, and more if few episodes have had it.

    An observation is a set of cells: the vectors along a grid's last dimension, or a vector's
    entries. Each cell gives two features, its content wherever it is and its content at its
    position. A feature that is new to the episode adds ``min(max_reward, share^-rarity)`` to the
    raw bonus. Here ``share = (n + 1) / (e + 1)``, where ``n`` of all envs' ``e`` episodes have had
    the feature. An episode's first observation is not counted.

    This is the novelty test of width-based planning (Lipovetzky and Geffner 2012) with a lifelong
    count as its weight. It has no network and no default normaliser. Replay keeps the whole raw
    bonus as the episodic factor.

    Args:
        context: the index of a cell whose content is part of every feature, such as one that shows
            an inventory. When it changes, all that is in view is new again. Cells are numbered in
            row-major order, through a composite's entries in turn.
        position_weight: multiplies the rewards of the features that have a position.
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
        position_weight: float = 0.1,
        rarity: float = 0.5,
        max_reward: float = 30.0,
        **options: Any,
    ) -> None:
        if min(context or 0, position_weight, rarity) < 0 or max_reward <= 0:
            raise ValueError(
                "context, position_weight and rarity cannot be negative, and max_reward must be "
                f"positive: {context}, {position_weight}, {rarity}, {max_reward}."
            )
        super().__init__(**options)
        self.context, self.position_weight = context, position_weight
        self.rarity, self.max_reward = rarity, max_reward
        self.store = _StampTable(options.get("capacity"))

    def most_entries(self, spec: TensorSpec, steps: int) -> int:
        keys = 0
        for entry in entries_of(spec).values():
            cells, content = _as_cells(entry.zero((1, 1))).shape[2:]
            values = most_values(entry, content)
            keys += cells * min(steps, values) + min(cells * steps, values)
        return keys

    def _check_env(self, env: EnvBase) -> None:
        super()._check_env(env)
        blank = self._observation_spec(env).zero((1, 1))
        self._check_context(sum(_as_cells(x).shape[2] for x in tensors_in(blank)))

    def _check_context(self, cells: int) -> None:
        if self.context is not None and self.context >= cells:
            raise ValueError(
                f"context={self.context} is no cell of {self.observation_key!r}, which has {cells}."
            )

    @property
    def read_keys(self) -> list[NestedKey]:
        return [next_key(self.observation_key)]

    def lasting_memory(self) -> State:
        slots = max(_LEAST_LIFELONG_SLOTS, self.store.size)
        return {
            "episodes_with": self.scale.new_zeros(HASHES * slots, dtype=torch.int64),
            "episodes": self.scale.new_zeros((), dtype=torch.int64),
        }

    def _features_of(self, seen: Observation) -> tuple[Tensor, Tensor]:
        """Return ``[B, T, HASHES, K]`` hashes and ``[B, T, K]`` weights, which are 0 in repeats."""
        contents = torch.cat([self.hashed(_as_cells(x)) for x in tensors_in(seen)], dim=2)
        self._check_context(cells := contents.shape[2])
        once = first_of_each(contents).float()
        if self.context is not None:
            contents = contents ^ hash_keys(contents[:, :, self.context]).unsqueeze(2)
        # A second column keeps a position's hash from being that of a number in a cell.
        positions = torch.arange(cells, device=contents.device).unsqueeze(1).expand(-1, 2)
        hashes = torch.cat([contents, contents ^ hash_keys(~positions)], dim=2)
        weights = torch.cat([once, torch.full_like(once, self.position_weight)], dim=2)
        return hashes.transpose(2, 3), weights

    def remember(
        self, values: list[Tensor], starts: Tensor | None, valid: Tensor | None, memory: State
    ) -> Tensor:
        hashes, weights = self._features_of(values[0])
        table = torch.arange(HASHES, device=hashes.device).unsqueeze(1)
        own = (hashes % self.store.size + table * self.store.size).flatten(2)
        slots = len(memory["episodes_with"]) // HASHES
        shared = hashes % slots + table * slots
        valid = torch.ones_like(weights[..., 0], dtype=torch.bool) if valid is None else valid
        weights = weights * valid.unsqueeze(2)
        begins = torch.zeros_like(valid) if starts is None else starts.clone()
        begins[:, 0] |= memory["own_episodes"] == 0
        begins = (begins & valid).int()
        episode = memory["own_episodes"].unsqueeze(1) + begins.cumsum(1, dtype=torch.int32)
        episodes = memory["episodes"] + begins.sum(0).cumsum(0)
        memory["own_episodes"].copy_(episode[:, -1])
        memory["episodes"].copy_(episodes[-1])

        # With this many keys in a step, a loop over time is several times faster than a sort.
        filled_in, episodes_with = memory["filled_in"], memory["episodes_with"]
        counts, new, earlier = weights > 0, [], []
        for t in range(hashes.shape[1]):
            now = episode[:, t, None]
            last = filled_in.gather(1, own[:, t])
            filled_in.scatter_(1, own[:, t], torch.where(valid[:, t, None], now, last))
            new.append((last != now).view_as(shared[:, t]).any(1) & counts[:, t])
            # On a CPU, `amin` over so short a dimension is many times slower.
            earlier.append(
                functools.reduce(torch.minimum, episodes_with.take(shared[:, t]).unbind(1))
            )
            added = new[-1].long().unsqueeze(1).expand_as(shared[:, t])
            episodes_with.scatter_add_(0, shared[:, t].flatten(), added.flatten())
        share = (torch.stack(earlier, 1) + 1.0) / (episodes.unsqueeze(1) + 1.0)
        rewards = share.pow(-self.rarity).clamp(max=self.max_reward)
        return (weights * torch.stack(new, 1) * rewards).sum(2)


def _as_cells(values: Tensor) -> Tensor:
    """Return ``[B, T, *observation]`` as ``[B, T, cells, content]``."""
    return values.reshape(*values.shape[:2], -1, values.shape[-1] if values.ndim > 3 else 1)
