"""What the self-supervised losses share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from trl_explore.functional.masks import blank_input
from trl_explore.functional.nested import Observation
from trl_explore.objectives.common import ReducingLoss, Reduction
from trl_explore.transforms.keys import MASK_KEY, next_key, optional_flag, require
from trl_explore.transforms.networks import Sized, Sizes, size_networks


class EncoderLoss(ReducingLoss):
    """A loss that trains an encoder on an agent's own observations.

    Optimise its ``parameters()``, and call :meth:`after_update` after each step. It reads a batch
    of any shape: a rollout, or what ``SequenceReplayBuffer`` samples. Steps that are false in
    ``("collector", "mask")`` count for nothing, and are nobody's negatives.

    Attributes:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``.
        heads: the networks that only the loss needs, by name.
        view: if set, what each observation passes first, as in the bonus that owns the encoder.
        augment: if set, what ``[N]`` observations pass next, each time that they are read. One
            that serves every loss is :func:`~trl_explore.functional.images.augmented`.
    """

    @dataclass
    class _AcceptedKeys:
        observation: NestedKey = "observation"
        action: NestedKey = "action"
        done: NestedKey = "done"

    default_keys = _AcceptedKeys

    def __init__(self, encoder: nn.Module, reduction: Reduction, **heads: nn.Module) -> None:
        super().__init__(reduction)
        self.encoder: Any = encoder
        self.heads: Any = nn.ModuleDict(heads)
        self.view: nn.Module | None = None
        self.augment: Callable[[Observation], Any] | None = None

    @classmethod
    def from_env(
        cls,
        env: EnvBase,
        encoder: nn.Module | None = None,
        *,
        embedding_size: int = 32,
        observation_key: NestedKey = "observation",
        action_key: NestedKey = "action",
        **options: Any,
    ) -> Self:
        """Size the heads from an env's specs, and the encoder too unless one is given.

        ``options`` go to the constructor, or to the network that it takes beside the encoder.
        """
        keys = {"observation_key": observation_key, "action_key": action_key}
        loss = cls._from_sizes(size_networks(env, Sizes(encoder, embedding_size), keys), **options)
        loss.set_keys(observation=observation_key, action=action_key)
        return loss.to(env.device)

    @classmethod
    def _from_sizes(cls, sized: Sized, **options: Any) -> Self:
        raise NotImplementedError

    def after_update(self) -> None:
        """Do what follows an optimiser's step. It can be captured in a CUDA graph."""

    def restart(self) -> None:
        """Bring the loss's own state in line with an encoder that was loaded or re-initialised."""

    def _reads(self) -> list[NestedKey]:
        return [self.tensor_keys.observation, next_key(self.tensor_keys.observation)]

    def _valid(self, batch: TensorDictBase) -> Tensor | None:
        valid = optional_flag(batch, MASK_KEY)
        return None if valid is None else valid.flatten()

    def _rows(self, batch: TensorDictBase, key: NestedKey) -> Tensor:
        """Return an entry with one batch dimension."""
        values = require(batch, key, self)
        if batch.batch_size.numel() < 2:
            raise ValueError(
                f"{type(self).__name__} needs a batch of 2 or more, got {list(batch.batch_size)}."
            )
        values = values.flatten(0, batch.ndim - 1) if batch.ndim > 1 else values
        values, seen = blank_input(values, self._valid(batch)), self.tensor_keys.observation
        for step in (self.view, self.augment) if key in (seen, next_key(seen)) else ():
            values = values if step is None else step(values)
        return values

    def _pairs(self, batch: TensorDictBase) -> Tensor:
        """Return all the observations, and then all the next ones."""
        key = self.tensor_keys.observation
        return torch.cat([self._rows(batch, side) for side in (key, next_key(key))])

    def _results(
        self, batch: TensorDictBase, valid: Tensor | None, **terms: Tensor
    ) -> TensorDictBase:
        """Reduce terms that have one value a step. Metrics other than losses are averaged."""
        results = {}
        for name, term in terms.items():
            term = term if valid is None else term.where(valid, 0.0)
            if name.startswith("loss_") and self.reduction != "mean":
                results[name] = self._reduce(term.view(batch.batch_size))
            else:
                mean = term.mean() if valid is None else term.sum() / valid.sum().clamp(min=1)
                results[name] = mean if name.startswith("loss_") else mean.detach()
        return TensorDict(results, batch_size=[])
