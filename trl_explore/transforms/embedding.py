"""Transforms that write an encoder's output, for a policy or a bonus to read."""

from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Composite, Unbounded

from trl_explore.functional.masks import blank, blank_input, delay
from trl_explore.modules import CPCPredictor
from trl_explore.transforms.batches import RowReader, Rows, check_start_state
from trl_explore.transforms.keys import next_key, require
from trl_explore.transforms.networks import embed_fixed
from trl_explore.transforms.placement import ReadsTransitions, check_nothing_later_rewrites


class EmbeddingTransform(ReadsTransitions):
    """Write any encoder's embedding of each observation.

    On an env it embeds each step. Called on a batch, or appended to a replay buffer, it embeds the
    observation and any next observation with the current weights. The encoder runs in eval mode,
    without gradients. To train through it, call it in your own network.

    Args:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``. It is shared.
        observation_key: what is embedded.
        out_key: where the embedding goes.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2).append_transform(EmbeddingTransform(nn.Linear(4, 3)))
        >>> env.rollout(5)["embedding"].shape
        torch.Size([2, 5, 3])
    """

    action_key: NestedKey = "action"

    def __init__(
        self,
        encoder: nn.Module,
        *,
        observation_key: NestedKey = "observation",
        out_key: NestedKey = "embedding",
    ) -> None:
        super().__init__(in_keys=[observation_key], out_keys=[out_key])
        self.encoder, self.observation_key, self.out_key = encoder, observation_key, out_key

    def _embed(self, steps: TensorDictBase) -> TensorDictBase:
        observations = require(steps, self.observation_key, self).unsqueeze(0)
        embeddings = embed_fixed(self.encoder, observations, (1, *steps.batch_size))
        return steps.set(self.out_key, embeddings.squeeze(0))

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        if batch.get(next_key(self.observation_key), None) is not None:
            batch.set("next", self._embed(batch.get("next")))
        return self._embed(batch)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._embed(next_tensordict)

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        if tensordict.get("_reset", None) is None:
            check_nothing_later_rewrites(self, self.observation_key)
            self._check_weights_are_the_learners()
        return self._embed(reset)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        example = require(spec, self.observation_key, self).zero().unsqueeze(0)
        shape = embed_fixed(self.encoder, example, (1, *spec.shape)).shape[1:]
        return spec.set(self.out_key, Unbounded(shape, spec.device, torch.float32))


class CPCTransform(EmbeddingTransform):
    """Write CPC's embedding of each observation, and its context of the episode so far.

    The context sums up the embeddings and actions before this observation. It is zero at an
    episode's start. A policy that reads both has a memory without being recurrent itself.

    In a batch, time is the last dimension and each row goes on from the context stored with its
    first step, so replay must keep ``state_keys`` there. In a flat sample every step does.

    Args:
        encoder: as for :class:`EmbeddingTransform`.
        predictor: ``CPCLoss``'s.
        start_state: with ``"initial"``, rows begin from zero and need no stored context.
        context_key: where the context goes.
        action_key: the action taken.
        done_key: the flag that ends an episode.
        **keys: ``observation_key`` and ``out_key``.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> from trl_explore.objectives import CPCLoss
        >>> env = Labyrinth(num_envs=2)
        >>> loss = CPCLoss.from_env(env, hidden_size=16)
        >>> env = env.append_transform(CPCTransform(loss.encoder, loss.predictor))
        >>> env.rollout(5)["context"].shape
        torch.Size([2, 5, 16])
    """

    def __init__(
        self,
        encoder: nn.Module,
        predictor: CPCPredictor,
        *,
        start_state: Literal["stored", "initial"] = "stored",
        context_key: NestedKey = "context",
        action_key: NestedKey = "action",
        done_key: NestedKey = "done",
        **keys: Any,
    ) -> None:
        check_start_state(start_state)
        super().__init__(encoder, **keys)
        self.predictor, self.start_state = predictor, start_state
        self.context_key, self.action_key, self.done_key = context_key, action_key, done_key
        self.out_keys = [self.out_key, context_key]

    @property
    def state_keys(self) -> list[NestedKey]:
        """The keys that replay must keep at each window's start."""
        return [self.context_key]

    def _zeros(self, *leading: int) -> Tensor:
        return self.predictor.head.weight.new_zeros(*leading, self.predictor.gru.hidden_size)

    @torch.no_grad()
    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        keys = [self.context_key, next_key(self.context_key)]
        self._reader().on_rows(self._write_contexts, super().forward(batch), writes=keys)
        return batch

    def _reader(self) -> RowReader:
        initial = {self.context_key: self._zeros()}
        return RowReader(self, self.observation_key, self.done_key, initial, self.start_state)

    def _write_contexts(self, batch: TensorDictBase, rows: Rows) -> dict[str, Tensor]:
        first = self._reader().first_state(rows, self.context_key)
        embedding, action = (
            blank_input(require(rows.steps, key, self), rows.valid)
            for key in (self.out_key, self.action_key)
        )
        after = self.predictor.gru.scan(self.predictor.embed(embedding, action), first, rows.starts)
        before = blank(delay(after, first), ~rows.starts)
        batch.set(self.context_key, before.reshape(*batch.batch_size, -1))
        batch.set(next_key(self.context_key), after.reshape(*batch.batch_size, -1))
        return {}

    @torch.no_grad()
    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        embedding, context = (require(tensordict, key, self) for key in self.out_keys)
        inputs = self.predictor.embed(embedding, self._policy_action(tensordict))
        next_tensordict.set(self.context_key, self.predictor.gru(inputs, context))
        return self._embed(next_tensordict)

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        if tensordict.get("_reset", None) is None:
            check_nothing_later_rewrites(self, self.action_key)
        reset.set(self.context_key, self._zeros(*reset.batch_size))
        return super()._reset(tensordict, reset)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        context = Unbounded(self._zeros(*spec.shape).shape, spec.device, torch.float32)
        return super().transform_observation_spec(spec).set(self.context_key, context)
