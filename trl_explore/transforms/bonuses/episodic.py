"""The base class of bonuses whose memory of the episode is too large to store with each step."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_explore.functional.counts import HASHES, count_visits, hash_keys
from trl_explore.functional.masks import blank, select
from trl_explore.functional.nested import Observation, tensors_in
from trl_explore.modules import CustomEncoder
from trl_explore.transforms.batches import Rows, is_in_a_graph
from trl_explore.transforms.bonuses._on_batches import check_may_start_afresh, read, write_rewards
from trl_explore.transforms.bonuses.base import IntrinsicReward
from trl_explore.transforms.bonuses.options import Option
from trl_explore.transforms.bonuses.step import BonusStep
from trl_explore.transforms.keys import next_key, sibling_key
from trl_explore.transforms.normalizers import State

COUNT_OPTIONS = {
    "capacity": Option("slots in a count table; null: 8,192, or 2^22 if lifelong", low=1),
    "resolution": Option("floats are rounded to multiples of this to be counted", above=0),
}


class EpisodicReward(IntrinsicReward):
    """A bonus with a count table or a covariance for each env.

    That memory stays in the transform, as ``carried``, and is saved in its ``state_dict``. It moves
    on an env and in :meth:`follow`, which also write what it yields for each step, as
    ``("next", bonus.factor_key)``. Scoring a batch again reuses that stored factor, and
    recomputes only the learned part. A batch without the factor is an error, unless each row begins
    an episode.

    A subclass writes :meth:`remember`, and :meth:`initial_memory` unless the memory is the count
    table that :meth:`earlier_visits` reads. Its ``step`` finds the factor in
    ``inputs["episodic"]``, which is absent when the batch is only being trained on.
    :meth:`times_factor` handles both cases.

    Args:
        capacity: the slots in each of an env's two count tables, by default 8,192. After ``n``
            distinct keys, a new one is taken for seen with chance ``(1 - exp(-n / capacity))^2``.
            No count is too low.
        resolution: floats are rounded to multiples of this before they are counted. With None,
            only exact repeats count, which a continuous observation seldom has.
        **options: those of :class:`IntrinsicReward`.
    """

    is_factor_alone = False
    """Whether the raw bonus is the factor itself, so that scoring needs no other work."""

    def __init__(
        self, *, capacity: int | None = None, resolution: float | None = None, **options: Any
    ) -> None:
        capacity = 8192 if capacity is None else capacity
        if capacity < 1 or (resolution is not None and resolution <= 0):
            raise ValueError(f"capacity and resolution must be positive: {capacity}, {resolution}.")
        super().__init__(**options)
        self.capacity, self.resolution = int(capacity), resolution
        # Named for the kind, so that one bonus never takes another's factor for its own.
        kind = type(self).__name__.lower().removesuffix("reward")
        self.factor_key = sibling_key(self.out_key, f"{kind}_factor")

    def initial_memory(self) -> State:
        """Return one env's memory at an episode's start."""
        table = self.scale.new_zeros(HASHES, self.capacity, dtype=torch.int32)
        return {"counts": table, "is_new": self.scale.new_ones((), dtype=torch.bool)}

    def lasting_memory(self) -> State:
        """Return, as it is at first, any memory that all envs share and no reset clears."""
        return {}

    @property
    def outlasts_episodes(self) -> bool:
        """Whether a reward may depend on earlier episodes, other than through training."""
        return bool(self.lasting_memory())

    def blank_samples(self) -> State:
        """Return zeros like each entry that :meth:`recall` gives for one step."""
        return {}

    def recall(self, values: list[Tensor], starts: Tensor | None, memory: State) -> State:
        """Return ``[B, T, ...]`` samples from the memory, which replay keeps for the losses.

        It is called just before :meth:`remember`. They follow ``values`` in ``training_inputs``.
        """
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

    def encode(self, *values: Any, **_: Any) -> State:
        return {"seen": tensors_in(values[-1])[0]}  # Only for its length.

    def step(self, inputs: State, state: State) -> BonusStep:
        """Return the factor as it is. A bonus with a learned part overrides this and `encode`."""
        ones = torch.ones(len(inputs["seen"]), device=self.scale.device)
        return BonusStep(self.times_factor(ones, inputs), {}, state)

    def hashed(self, keys: Tensor) -> Tensor:
        if self.resolution is not None and keys.dtype.is_floating_point:
            keys = (keys / self.resolution).round()
        return hash_keys(keys)

    def hashed_whole(self, observations: Observation) -> Tensor:
        """Return the hashes of ``[B, T]`` observations, each taken as one key."""
        hashes = [self.hashed(x.reshape(*x.shape[:2], -1)) for x in tensors_in(observations)]
        return hashes[0] if len(hashes) == 1 else hash_keys(torch.cat(hashes, dim=-1))

    def earlier_visits(self, values: list[Tensor], starts: Tensor | None, memory: State) -> Tensor:
        """Return the episode's earlier visits to each next observation. Its first one counts."""
        observation, _, next_observation = values
        hashes = [self.hashed_whole(value) for value in (observation, next_observation)]
        is_first = (
            torch.zeros_like(hashes[0][..., 0], dtype=torch.bool) if starts is None else starts
        )
        is_first = torch.cat([memory["is_new"].unsqueeze(1), is_first[:, 1:]], dim=1)
        memory["is_new"].zero_()
        counted = torch.stack([is_first, torch.ones_like(is_first)], dim=2).flatten(1)
        episodes = None if starts is None else starts.cumsum(1).repeat_interleave(2, dim=1)
        pairs = torch.stack(hashes, dim=2).flatten(1, 2)
        return count_visits(memory["counts"], pairs, counted, episodes)[:, 1::2]

    @staticmethod
    def times_factor(learned: Tensor, inputs: State) -> Tensor:
        """Return the learned part of the bonus times the episodic factor, where there is one."""
        return learned * inputs["episodic"].squeeze(-1) if "episodic" in inputs else learned

    _times_factor = times_factor

    @property
    def reward_inputs(self) -> dict[str, NestedKey]:
        return {"episodic": next_key(self.factor_key)}

    @property
    def training_keys(self) -> list[NestedKey]:
        return [sibling_key(self.out_key, name) for name in self.blank_samples()]

    def _reward_keys(self) -> list[NestedKey]:
        return [self.out_key, self.raw_key, self.factor_key]

    def _lasting_names(self) -> list[str]:
        return list(self.lasting_memory())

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
        # Finding the rows saves a pass over the whole memory, but only a CPU can do it for free.
        rows = restarted.nonzero().squeeze(1) if restarted.is_cpu and not is_in_a_graph() else None
        for name, value in initial.items():
            held = self.carried[name]
            if rows is None:
                held.copy_(select(restarted, value.to(held).expand_as(held), held))
            else:
                held[rows] = value

    @torch.no_grad()
    def _write_factor(self, batch: TensorDictBase, rows: Rows, memory: State) -> None:
        values = [read(self, rows, key) for key in self.read_keys]
        samples = self._samples(values, rows.starts, memory)
        factor = blank(self.remember(values, rows.starts, rows.valid, memory).float(), rows.valid)
        for steps in (rows.steps, batch):
            for key, value in (samples | {self.factor_key: factor.unsqueeze(2)}).items():
                steps.set(next_key(key), value.reshape(*steps.batch_size, *value.shape[2:]))

    def _samples(
        self, values: list[Tensor], starts: Tensor | None, memory: State
    ) -> dict[NestedKey, Tensor]:
        recalled = self.recall(values, starts, memory)
        return {sibling_key(self.out_key, name): value for name, value in recalled.items()}

    def _with_samples(self, rows: Rows) -> Rows:
        """A batch that was stored without samples takes them from its own rows."""
        if all(rows.steps.get(next_key(key), None) is not None for key in self.training_keys):
            return rows
        values, steps = [read(self, rows, key) for key in self.read_keys], rows.steps.copy()
        for key, value in self._samples(
            values, rows.starts, self._fresh_memory(len(steps))
        ).items():
            steps.set(next_key(key), value)
        return rows._replace(steps=steps)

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
            check_may_start_afresh(self, rows, key)
            self._write_factor(batch, rows, self._fresh_memory(len(rows.done)))
        rows = self._with_samples(rows) if terms else rows
        if terms or not self.is_factor_alone:
            return super()._score_rows(batch, rows, first, burn_in, write=write, terms=terms)
        if self.update_stats and isinstance(getattr(self, "encoder", None), CustomEncoder):
            self.observe([read(self, rows, x) for x in self.read_keys], rows.valid)
        raw = read(self, rows, key).squeeze(-1)
        return BonusStep(raw, {}, write_rewards(self, batch, rows, raw, first))

    # On an env.

    def _step_keys(self) -> list[NestedKey]:
        return [*self.read_keys, *self.state_keys]

    def score_step(self, *tensors: Tensor) -> dict[NestedKey, Tensor]:
        values, state = tensors[: len(self.read_keys)], tensors[len(self.read_keys) :]
        steps = [value.unsqueeze(1) for value in values]
        samples = {key: x[:, 0] for key, x in self._samples(steps, None, self.carried).items()}
        factor = self.remember(steps, None, None, self.carried).float()
        if self.is_factor_alone:
            named = dict(zip(self._whole_initial_state(), state, strict=True))
            outputs = self._step_outputs(BonusStep(factor.squeeze(1), {}, {}), named)
        else:
            outputs = super().score_step(*values, factor, *state)
        return outputs | samples | {self.factor_key: factor.clone()}

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        restarted = tensordict.get("_reset", None)
        if restarted is None:
            restarted = self.scale.new_ones(reset.batch_size.numel(), dtype=torch.bool)
        self._forget(restarted.flatten().repeat_interleave(self.num_agents or 1))
        return super()._reset(tensordict, reset)

    def _outputs_at_reset(self) -> dict[NestedKey, Tensor]:
        own = dict(zip(self.training_keys, self.blank_samples().values(), strict=True))
        own[self.factor_key] = self.scale.new_zeros(1).float()
        return super()._outputs_at_reset() | own


# The name to subclass for a bonus that counts visits.
CountsVisits = EpisodicReward
