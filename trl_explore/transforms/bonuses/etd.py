"""ETD: episodic novelty by temporal distance."""

import math
from typing import Any, ClassVar, Self

import torch
from tensordict import NestedKey
from torch import Tensor, nn

from trl_explore.functional.distances import quasimetric, temporal_distances
from trl_explore.functional.nested import Observation, tensors_in, with_tensors
from trl_explore.modules.head import normalized_head
from trl_explore.transforms.bonuses.core import BonusStep, Option
from trl_explore.transforms.bonuses.episodic import EpisodicReward
from trl_explore.transforms.bonuses.memories import MEMORY_OPTIONS, EmbeddingMemory, embed_both
from trl_explore.transforms.keys import next_key
from trl_explore.transforms.networks import Sized, Sizes, embed, embed_fixed, over_std
from trl_explore.transforms.normalizers import State

_MOST_COMPARED = 128  # The loss compares all pairs within groups of this many steps.


class ETDReward(EpisodicReward):
    """Episodic novelty through temporal distance (Jiang et al. 2025, arXiv:2501.15418).

    A head maps each embedding to two halves, ``u`` and ``v``. The quasimetric ``d(x, y) =
    max(relu(u(x) - u(y))) + |v(x) - v(y)|`` estimates how long it takes to get from ``x`` to ``y``.
    The raw bonus is the least ``d(o_i, o_t+1)`` over the episode's steps ``i``.

    ``loss_etd`` is a symmetric InfoNCE with the logits ``c(y) - d(x, y)``, where ``y`` is a step's
    next observation and ``x`` is its origin: an observation from ``k`` steps earlier in the
    episode, with ``P(k)`` in proportion to ``discount^k``. So that ``k`` may exceed a rollout or a
    replay window, each step is given its origin from the memory when it is
    first scored. Replay keeps that, and the whole raw bonus. A batch that has no origins takes them
    from its own rows.

    Args:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``.
        head: maps ``D`` to ``width`` values.
        potential: maps ``D`` to the one value ``c``.
        width: of the head's output, which must be even.
        example: one observation.
        discount: sets how far apart a pair lies.
        memory_size: the latest steps that each env remembers. By default, a whole episode.
        refresh: how many of them are embedded again for each new step, with the present weights.
        **options: those of :class:`IntrinsicReward`. The default normaliser divides by the spread.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> env = env.append_transform(ETDReward.from_env(env))
        >>> env.rollout(5)["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    store: EmbeddingMemory
    options: ClassVar = MEMORY_OPTIONS | {
        "discount": Option("etd's pairs lie k steps apart with chance discount^k", above=0, high=1)
    }
    loss_keys = ("loss_etd",)
    default_sizes = Sizes()
    is_factor_alone = True

    def __init__(
        self,
        encoder: nn.Module,
        head: nn.Module,
        potential: nn.Module,
        width: int,
        example: Observation,
        *,
        discount: float = 0.99,
        memory_size: int | None = None,
        refresh: int = 8,
        **options: Any,
    ) -> None:
        if width % 2 or not 0 < discount < 1:
            raise ValueError(
                f"Expected an even width, and a discount below 1: {width}, {discount}."
            )
        super().__init__(**over_std(options))
        self.encoder, self.store = encoder, EmbeddingMemory(memory_size, width, example, refresh)
        self.head, self.potential, self.discount = head, potential, discount
        self._dims = example.ndim

    @classmethod
    def from_sizes(cls, sized: Sized, **options: Any) -> Self:
        width = sized.asked.embedding_size + sized.asked.embedding_size % 2
        head, potential = (normalized_head(sized.width, sized.hidden_size, x) for x in (width, 1))
        return cls(sized.encoder, head, potential, width, sized.observation.zero(), **options)

    def blank_samples(self) -> State:
        blanks = self.store.blank_observation(self.scale).values()
        return {f"etd_origin{place}": zeros for place, zeros in enumerate(blanks)}

    def recall(self, values: list[Tensor], starts: Tensor | None, memory: State) -> State:
        ring = self.store.ring(tensors_in(values[0])[0], starts, memory)
        # Scoring uses no random numbers, so a hash and the golden ratio stand in for them.
        chance = self.hashed_whole(values[-1])[..., 0] % 4096 / 4096
        chance = (chance.double() + (ring.now - ring.begin).double() * 0.6180339887498949) % 1
        reach = 1 - self.discount ** ring.remembered.double()
        age = (torch.log1p(-chance * reach) / math.log(self.discount)).long()
        origins = self.store.earlier(values[0], ring, age.minimum(ring.remembered - 1), memory)
        return dict(zip(self.blank_samples(), origins, strict=True))

    def remember(
        self, values: list[Tensor], starts: Tensor | None, valid: Tensor | None, memory: State
    ) -> Tensor:
        self.store.renew(
            lambda x: self.head(embed_fixed(self.encoder, x)), values[0], starts, memory
        )
        before, after = map(self.head, embed_both(self.encoder, values))
        found = self.store.nearest(before, after, starts, memory, metric=temporal_distances)
        return found.squeeze(2)

    @property
    def read_keys(self) -> list[NestedKey]:
        return [self.observation_key, next_key(self.observation_key)]

    def encode(self, observation: Tensor, next_observation: Tensor) -> State:
        return {"one": self.scale.new_ones(observation.shape[: observation.ndim - self._dims])}

    def training_inputs(self, values: list[Tensor], valid: Tensor) -> State:
        _, goals, *origins = values
        x, y = (embed(self.encoder, o, valid.shape) for o in (with_tensors(goals, origins), goals))
        groups = math.ceil(valid.numel() / _MOST_COMPARED)

        def dealt(steps: Tensor) -> Tensor:
            """Return ``[groups, N, D]``, with neighbouring steps in different groups."""
            rows = nn.functional.pad(steps.flatten(0, 1), (0, 0, 0, -valid.numel() % groups))
            return rows.unflatten(0, (-1, groups)).transpose(0, 1)

        start, end, potential = (
            dealt(part.to(x.dtype)) for part in (self.head(x), self.head(y), self.potential(y))
        )
        logits, is_real = potential.mT - quasimetric(start, end), dealt(valid.unsqueeze(2))
        is_own = torch.eye(logits.shape[1], dtype=torch.bool, device=logits.device)
        logits = logits.masked_fill(~((is_real & is_real.mT) | is_own), -torch.inf)
        loss = (logits.logsumexp(2) + logits.logsumexp(1)) / 2 - logits.diagonal(dim1=1, dim2=2)
        return {"loss": loss.T.flatten()[: valid.numel()].view(valid.shape)}

    def step(self, inputs: State, state: State) -> BonusStep:
        losses = {"loss_etd": inputs["loss"]} if "loss" in inputs else {}
        return BonusStep(self.times_factor(inputs["one"], inputs), losses, state)
