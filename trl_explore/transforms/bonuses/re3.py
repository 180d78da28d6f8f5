"""RE3: the entropy of states under a random encoder."""

from typing import Any, ClassVar, Self

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torchrl.data import TensorSpec

from trl_explore.transforms.bonuses.core import Option
from trl_explore.transforms.bonuses.episodic import EpisodicReward
from trl_explore.transforms.bonuses.memories import (
    MEMORY_SIZE,
    NEIGHBOURS,
    EmbeddingMemory,
    embed_both,
)
from trl_explore.transforms.keys import next_key
from trl_explore.transforms.networks import Sized, Sizes, over_std
from trl_explore.transforms.normalizers import State

_OUT_OF_REACH = 1e9


class RE3Reward(EpisodicReward):
    """Random encoders for efficient exploration (Seo et al. 2021, arXiv:2102.09430).

    The raw bonus is ``log(1 + d)``, where ``d`` is the mean Euclidean distance from the next
    observation's embedding to its nearest ones in the env's memory. Nothing is trained.

    Args:
        encoder: it gets no gradient from this bonus.
        width: of its embeddings.
        neighbours: how many count, by default 5.
        across_episodes: whether an env's memory outlasts its episodes, as in the paper.
        memory_size: the latest steps that each env remembers. By default, a whole episode.
        **options: those of :class:`IntrinsicReward`. The default normaliser divides by the spread.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> env = env.append_transform(RE3Reward.from_env(env))
        >>> env.rollout(5)["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    store: EmbeddingMemory
    options: ClassVar = {
        "memory_size": MEMORY_SIZE,
        "neighbours": NEIGHBOURS,
        "across_episodes": Option("whether re3's memory outlasts an episode"),
    }
    loss_keys = ()
    default_sizes = Sizes()
    is_factor_alone = True

    def __init__(
        self,
        encoder: nn.Module,
        width: int,
        *,
        neighbours: int | None = None,
        across_episodes: bool = True,
        memory_size: int | None = None,
        **options: Any,
    ) -> None:
        if neighbours is not None and neighbours < 1:
            raise ValueError(f"neighbours must be positive, got {neighbours}.")
        super().__init__(**over_std(options))
        self.encoder, self.store = encoder, EmbeddingMemory(memory_size, width)
        self.neighbours, self.across_episodes = neighbours or 5, across_episodes
        self.store.spans_episodes = across_episodes

    @classmethod
    def from_sizes(cls, sized: Sized, **options: Any) -> Self:
        """The default encoder is random and fixed."""
        return cls(sized.fixed_encoder(), sized.width, **options)

    @property
    def outlasts_episodes(self) -> bool:
        return self.across_episodes

    def most_entries(self, spec: TensorSpec, steps: int) -> int:
        return max(steps, 1024) if self.across_episodes else steps

    def clear_lasting_memory(self) -> None:
        if self.across_episodes and "length" in self.carried.tensors:
            self.carried.tensors["length"].zero_()

    def _forget(self, restarted: Tensor) -> None:
        super()._forget(torch.zeros_like(restarted) if self.across_episodes else restarted)

    def remember(
        self, values: list[Tensor], starts: Tensor | None, valid: Tensor | None, memory: State
    ) -> Tensor:
        starts = None if self.across_episodes else starts
        before, after = embed_both(self.encoder, values)
        if valid is not None:  # Padding must not become a later episode's neighbour.
            before = before.where(valid.unsqueeze(2), _OUT_OF_REACH)
        apart = self.store.nearest(before, after, starts, memory, count=self.neighbours).sqrt()
        return apart.where(apart < _OUT_OF_REACH / 2, torch.nan).nanmean(2).nan_to_num().log1p()

    @property
    def read_keys(self) -> list[NestedKey]:
        return [self.observation_key, next_key(self.observation_key)]
