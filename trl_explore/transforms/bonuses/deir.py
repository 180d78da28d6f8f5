"""DEIR: episodic novelty that the agent's own path accounts for."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from trl_explore.functional.distances import distance_ratios
from trl_explore.functional.masks import delay, select
from trl_explore.functional.nested import Observation, tensors_in
from trl_explore.modules import ActionEncoder, ResetGRU
from trl_explore.modules.head import normalized_head
from trl_explore.transforms.bonuses.core import BonusStep
from trl_explore.transforms.bonuses.episodic import EpisodicReward
from trl_explore.transforms.bonuses.memories import MEMORY_OPTIONS, EmbeddingMemory, embed_both
from trl_explore.transforms.networks import Sized, Sizes, embed, embed_fixed, over_std
from trl_explore.transforms.normalizers import State


class DEIRReward(EpisodicReward):
    """Discriminative episodic intrinsic rewards (Wan et al. 2023, arXiv:2304.10770).

    With ``e`` an observation's embedding and ``h`` a GRU's state after it, the raw bonus is the
    least ``|e_i - e_t+1|^2 / (|h_i-1 - h_t| + 1e-6)`` over the episode's steps ``i``.
    ``loss_deir`` trains both to tell the true next observation from that of another step in the
    batch. Replay keeps the whole raw bonus, and the GRU's state as ``<out_key>_state``.

    Args:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``.
        gru: maps ``D`` to ``D``.
        discriminator: maps two of its states and an encoded action to one logit.
        action_encoder: maps actions to float vectors.
        example: one observation.
        memory_size: the latest steps that each env remembers. By default, a whole episode.
        refresh: how many of them are embedded again for each new step, with the present weights.
        **options: those of :class:`IntrinsicReward`. The default normaliser divides by the spread.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> env = env.append_transform(DEIRReward.from_env(env))
        >>> env.rollout(5)["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    store: EmbeddingMemory
    options: ClassVar = MEMORY_OPTIONS
    loss_keys = ("loss_deir",)
    default_sizes = Sizes()

    def __init__(
        self,
        encoder: nn.Module,
        gru: ResetGRU,
        discriminator: nn.Module,
        action_encoder: ActionEncoder,
        example: Observation,
        *,
        memory_size: int | None = None,
        refresh: int = 8,
        **options: Any,
    ) -> None:
        super().__init__(**over_std(options))
        width = gru.input_size + gru.hidden_size
        self.encoder, self.store = encoder, EmbeddingMemory(memory_size, width, example, refresh)
        self.gru, self.discriminator, self.action_encoder = gru, discriminator, action_encoder

    @classmethod
    def from_sizes(cls, sized: Sized, **options: Any) -> Self:
        gru = ResetGRU(sized.width, sized.width)
        judge = normalized_head(2 * sized.width + sized.actions.out_features, sized.hidden_size, 1)
        return cls(sized.encoder, gru, judge, sized.actions, sized.observation.zero(), **options)

    def initial_state(self) -> State:
        return {"state": self.scale.new_zeros(self.gru.hidden_size)}

    def initial_memory(self) -> State:
        return self.store.initial(self.scale) | {"context": self.initial_state()["state"]}

    def remember(
        self, values: list[Tensor], starts: Tensor | None, valid: Tensor | None, memory: State
    ) -> Tensor:
        self.store.renew(lambda x: embed_fixed(self.encoder, x), values[0], starts, memory)
        before, after = embed_both(self.encoder, values)
        starts = torch.zeros_like(before[..., 0], dtype=torch.bool) if starts is None else starts
        contexts = self.gru.scan(before, memory["context"], starts)
        earlier = select(starts, torch.zeros_like(contexts), delay(contexts, memory["context"]))
        memory["context"].copy_(contexts[:, -1])
        entries, queries = torch.cat([before, earlier], 2), torch.cat([after, contexts], 2)
        return self.store.nearest(entries, queries, starts, memory, metric=distance_ratios).squeeze(
            2
        )

    def encode(self, observation: Tensor, action: Tensor, next_observation: Tensor) -> State:
        action = self.action_encoder(action)
        return {"before": embed(self.encoder, observation, action.shape[:-1]), "action": action}

    def training_inputs(self, values: list[Tensor], valid: Tensor) -> State:
        def of_another_step(steps: Tensor) -> Tensor:
            return steps.flatten(0, 1).roll(valid.numel() // 2, 0).view_as(steps)

        entries = [x.reshape(*valid.shape, -1) for x in tensors_in(values[-1])]
        differs = torch.stack([(x != of_another_step(x)).any(2) for x in entries]).any(0)
        true = embed(self.encoder, values[-1], valid.shape)
        is_fake = differs & of_another_step(valid)
        return {"true": true, "fake": of_another_step(true), "is_fake": is_fake}

    def step(self, inputs: State, state: State) -> BonusStep:
        return self._discriminate(self.gru(inputs["before"], state["state"]), inputs)

    def scan(self, inputs: State, state: State, starts: Tensor) -> BonusStep:
        return self._discriminate(self.gru.scan(inputs["before"], state["state"], starts), inputs)

    def _discriminate(self, context: Tensor, inputs: State) -> BonusStep:
        def logit(embedding: Tensor) -> Tensor:
            seen = [context, self.gru(embedding, context), inputs["action"]]
            return self.discriminator(torch.cat(seen, -1)).squeeze(-1).float()

        losses, softplus = {}, nn.functional.softplus
        if "true" in inputs:
            on_fakes = inputs["is_fake"] * softplus(logit(inputs["fake"]))
            losses["loss_deir"] = (softplus(-logit(inputs["true"])) + on_fakes) / 2
        reward = self.times_factor(torch.ones_like(context[..., 0]), inputs)
        return BonusStep(reward, losses, {"state": context})
