"""The base class of bonuses whose memory of the episode is too large to store with each step."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_explore.functional.masks import blank
from trl_explore.transforms.batches import Rows
from trl_explore.transforms.intrinsic import BonusStep, IntrinsicReward
from trl_explore.transforms.keys import next_key, sibling_key
from trl_explore.transforms.normalizers import State


class EpisodicReward(IntrinsicReward):
    """A bonus with a count table or a covariance for each env.

    That memory stays in the transform, as ``carried``, and is saved in its ``state_dict``. It moves
    on an env and in :meth:`follow`, which also write what it yields for each step, as
    ``("next", bonus.factor_key)``. Scoring a batch again reuses that stored factor, and
    recomputes only the learned part. A batch without the factor is an error, unless each row begins
    an episode.

    A subclass writes :meth:`initial_memory` and :meth:`remember`. Its ``step`` finds the factor in
    ``inputs["episodic"]``, which is absent when the batch is only being trained on.
    """

    is_factor_alone = False
    """Whether the raw bonus is the factor itself, so that scoring needs no other work."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Named for the kind, so that one bonus never takes another's factor for its own.
        kind = type(self).__name__.lower().removesuffix("reward")
        self.factor_key = sibling_key(self.out_key, f"{kind}_factor")
        self.out_keys = [self.out_key, self.raw_key, self.factor_key]

    def initial_memory(self) -> State:
        """Return one env's memory at an episode's start."""
        raise NotImplementedError

    def lasting_memory(self) -> State:
        """Return, as it is at first, any memory that all envs share and no reset clears."""
        return {}

    def remember(
        self, values: list[Tensor], starts: Tensor | None, valid: Tensor | None, memory: State
    ) -> Tensor:
        """Return the ``[B, T]`` factors of some steps, and add the steps to ``memory`` in place.

        Args:
            values: what :meth:`encode` would get.
            starts: the steps before which a row's memory clears. None for one step on an env.
            valid: false in padding. None if there is no padding.
            memory: each row's memory before its first step.
        """
        raise NotImplementedError

    @property
    def reward_inputs(self) -> dict[str, NestedKey]:
        return {"episodic": next_key(self.factor_key)}

    def _fresh_memory(self, rows: int) -> State:
        own = {name: x.expand(rows, *x.shape) for name, x in self.initial_memory().items()}
        lasting = {name: self.carried.get(name, x) for name, x in self.lasting_memory().items()}
        return {name: value.clone().contiguous() for name, value in (own | lasting).items()}

    def _forget(self, restarted: Tensor) -> None:
        """Clear the memory of the rows that begin an episode."""
        initial = self.initial_memory()
        if (
            any(len(self.carried.get(name, ())) != len(restarted) for name in initial)
            or not self.carried
        ):
            self.carry(self._fresh_memory(len(restarted)))
            return
        rows = restarted.nonzero().squeeze(1)
        for name, value in initial.items():
            self.carried[name][rows] = value

    @torch.no_grad()
    def _write_factor(self, batch: TensorDictBase, rows: Rows, memory: State) -> None:
        values = [self._read(rows, key) for key in self.read_keys]
        factor = blank(self.remember(values, rows.starts, rows.valid, memory).float(), rows.valid)
        for steps in (rows.steps, batch):
            steps.set(next_key(self.factor_key), factor.reshape(*steps.batch_size, 1))

    # On batches.

    def _follow(self, rollout: TensorDictBase, rows: Rows, restarted: Tensor) -> None:
        self._forget(restarted)
        self._write_factor(rollout, rows, self.carried)

    def _score_rows(
        self,
        batch: TensorDictBase,
        rows: Rows,
        first: State,
        burn_in: int,
        *,
        write: bool,
        terms: bool,
    ) -> BonusStep:
        key = next_key(self.factor_key)
        if write and rows.steps.get(key, None) is None:
            self._check_may_start_afresh(rows, key)
            self._write_factor(batch, rows, self._fresh_memory(len(rows.done)))
        if terms or not self.is_factor_alone:
            return super()._score_rows(batch, rows, first, burn_in, write=write, terms=terms)
        raw = self._read(rows, key).squeeze(-1)
        return BonusStep(raw, {}, self._write(batch, rows, raw, first))

    # On an env.

    def _step_keys(self) -> list[NestedKey]:
        return [*self.read_keys, *self.state_keys]

    def score_step(self, *tensors: Tensor) -> dict[NestedKey, Tensor]:
        values, state = tensors[: len(self.read_keys)], tensors[len(self.read_keys) :]
        steps = [value.unsqueeze(1) for value in values]
        factor = self.remember(steps, None, None, self.carried).float()
        if self.is_factor_alone:
            named = dict(zip(self._whole_initial_state(), state, strict=True))
            outputs = self._step_outputs(BonusStep(factor.squeeze(1), {}, {}), named)
        else:
            outputs = super().score_step(*values, factor, *state)
        return outputs | {self.factor_key: factor.clone()}

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        restarted = tensordict.get("_reset", None)
        if restarted is None:
            restarted = self.scale.new_ones(reset.batch_size.numel(), dtype=torch.bool)
        self._forget(restarted.flatten())
        return super()._reset(tensordict, reset)

    def _outputs_at_reset(self) -> dict[NestedKey, Tensor]:
        return super()._outputs_at_reset() | {self.factor_key: self.scale.new_zeros(1)}

    @staticmethod
    def _times_factor(learned: Tensor, inputs: State) -> Tensor:
        return learned * inputs["episodic"].squeeze(-1) if "episodic" in inputs else learned
