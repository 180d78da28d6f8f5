"""The base class of bonuses whose memory of the episode is too large to store with each step."""

import warnings
from typing import Any, Self, cast

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from trl_explore.functional.counts import count_visits, hash_keys
from trl_explore.functional.masks import blank, blank_input, select
from trl_explore.functional.nested import Observation, tensors_in
from trl_explore.modules.standardizer import ObservationView
from trl_explore.transforms.batches import Rows, is_in_a_graph
from trl_explore.transforms.bonuses.base import IntrinsicReward
from trl_explore.transforms.bonuses.carried import CARRIED
from trl_explore.transforms.bonuses.core import BonusStep, Option
from trl_explore.transforms.bonuses.memories import ORDINARY_EPISODE, CountTable, Store
from trl_explore.transforms.keys import next_key, require, sibling_key, time_limit
from trl_explore.transforms.normalizers import State

COUNT_OPTIONS = {
    "capacity": Option("slots in a count table; null: enough for a whole episode", low=1),
    "resolution": Option("width of the bins that floats are counted in", above=0),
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
        capacity: the slots in each of an env's two count tables. After ``n`` distinct keys, a new
            one is taken for seen with chance ``(1 - exp(-n / capacity))^2``, and no count is too
            low. By default there are eight slots for each key that an episode can have.
        resolution: floats are rounded to multiples of this before they are counted, or with a
            ``view`` are put in its bins. With None, only exact repeats count.
        **options: those of :class:`IntrinsicReward`.
    """

    is_factor_alone = False
    """Whether the raw bonus is the factor itself, so that scoring needs no other work."""

    def __init__(
        self, *, capacity: int | None = None, resolution: float | None = None, **options: Any
    ) -> None:
        if (capacity is not None and capacity < 1) or (resolution is not None and resolution <= 0):
            raise ValueError(f"capacity and resolution must be positive: {capacity}, {resolution}.")
        super().__init__(**options)
        self.store: Store = CountTable(capacity)
        self.resolution, self._shares_memory = resolution, True
        self._lasting: State = {}  # Clones hold this very dictionary.
        # Named for the kind, so that one bonus never takes another's factor for its own.
        kind = type(self).__name__.lower().removesuffix("reward")
        self.factor_key = sibling_key(self.out_key, f"{kind}_factor")

    def initial_memory(self) -> State:
        """Return one env's memory at an episode's start."""
        return self.store.initial(self.scale)

    def lasting_memory(self) -> State:
        """Return zeros for any memory that all envs share and no reset clears."""
        return {}

    def most_entries(self, spec: TensorSpec, steps: int) -> int:
        """Return about how many distinct entries an episode of ``steps`` puts in the memory."""
        return steps

    @property
    def lasting(self) -> State:
        """The :meth:`lasting_memory` as it is now. Clones share it, and it is saved as weights."""
        if not self._lasting:
            with torch.inference_mode(False):
                self._lasting |= {name: x.clone() for name, x in self.lasting_memory().items()}
        return self._lasting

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
        return hash_keys(self._in_bins(keys))

    def _in_bins(self, keys: Tensor) -> Tensor:
        if self.resolution is not None and keys.dtype.is_floating_point and not self._has_bins:
            return (keys / self.resolution).round()
        return keys

    @property
    def _has_bins(self) -> bool:
        return "resolution" in self.options and self.view is not None and self.view.is_fixed

    def _as_remembered(self, key: NestedKey, value: Any) -> Any:
        """A count must tell apart what a network's view squeezes together."""
        if self._has_bins and key in (self.observation_key, next_key(self.observation_key)):
            return cast(ObservationView, self.view).binned(value, self.resolution)
        return self.as_seen(key, value)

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

    @property
    def reward_inputs(self) -> dict[str, NestedKey]:
        return {"episodic": next_key(self.factor_key)}

    @property
    def training_keys(self) -> list[NestedKey]:
        return [sibling_key(self.out_key, name) for name in self.blank_samples()]

    def _reward_keys(self) -> list[NestedKey]:
        return [self.out_key, self.raw_key, self.factor_key]

    def _check_env(self, env: EnvBase) -> None:
        super()._check_env(env)
        if not self.store.is_sized:
            steps = time_limit(env) or ORDINARY_EPISODE
            self.store.fit(self.most_entries(self._observation_spec(env), steps))
            self.store.is_sized = True

    @property
    def _memory(self) -> State:
        return self.lasting | self.carried.tensors

    def _own_memory(self, rows: int) -> State:
        own = self.initial_memory().items()
        return {name: x.expand(rows, *x.shape).clone().contiguous() for name, x in own}

    def _fresh_memory(self, rows: int) -> State:
        return self._own_memory(rows) | {name: x.clone() for name, x in self.lasting.items()}

    def _warn_if_full(self) -> None:
        has_begun = self.initial_memory().keys() <= self.carried.tensors.keys()
        if has_begun and (advice := self.store.overflow(self._memory)):
            warnings.warn(f"{type(self).__name__}'s memory is full, so {advice}.", stacklevel=1)

    def _forget(self, restarted: Tensor) -> None:
        """Clear the memory of the rows that begin an episode."""
        initial = self.initial_memory()
        if not self._shares_memory and not self.lasting.keys() <= self.carried.tensors.keys():
            self.carried.keep(self.lasting)
        if any(len(self.carried.tensors.get(name, ())) != len(restarted) for name in initial):
            self.carried.keep(self._own_memory(len(restarted)))
            return
        # Finding the rows saves a pass over the whole memory, but only a CPU can do it for free.
        rows = restarted.nonzero().squeeze(1) if restarted.is_cpu and not is_in_a_graph() else None
        if rows is not None:
            self._warn_if_full()
        for name, value in initial.items():
            held = self.carried.tensors[name]
            if rows is None:
                held.copy_(select(restarted, value.to(held).expand_as(held), held))
            else:
                held[rows] = value

    @torch.no_grad()
    def _write_factor(self, batch: TensorDictBase, rows: Rows, memory: State) -> None:
        stored = (blank_input(require(rows.steps, x, self), rows.valid) for x in self.read_keys)
        values = list(map(self._as_remembered, self.read_keys, stored))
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
        values, steps = [self._read(rows, key) for key in self.read_keys], rows.steps.copy()
        for key, value in self._samples(
            values, rows.starts, self._fresh_memory(len(steps))
        ).items():
            steps.set(next_key(key), value)
        return rows._replace(steps=steps)

    # On batches.

    def _remembers(self) -> bool:
        return super()._remembers() or len(self.initial_memory()) > 0

    def _advance_memory(self, rollout: TensorDictBase, rows: Rows, restarted: Tensor) -> None:
        self._forget(restarted)
        self._write_factor(rollout, rows, self._memory)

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
            self._reader().check_may_start_afresh(rows, key)
            self._write_factor(batch, rows, self._fresh_memory(len(rows.done)))
        rows = self._with_samples(rows) if terms else rows
        if terms or not self.is_factor_alone:
            return super()._score_rows(batch, rows, first, burn_in, write=write, terms=terms)
        if self.update_stats and hasattr(self, "encoder"):
            self.observe([self._read(rows, x) for x in self.read_keys], rows.valid)
        raw = self._read(rows, key).squeeze(-1)
        return self._written(batch, rows, BonusStep(raw, {}, {}), first)

    # On an env.

    def _env_step_keys(self) -> list[NestedKey]:
        return [*self.read_keys, *self.state_keys, *self._lost_keys]

    def score_step(self, *tensors: Tensor) -> dict[NestedKey, Tensor]:
        values, state = tensors[: len(self.read_keys)], tensors[len(self.read_keys) :]
        steps = [x.unsqueeze(1) for x in map(self._as_remembered, self.read_keys, values)]
        samples = {key: x[:, 0] for key, x in self._samples(steps, None, self._memory).items()}
        valid = self._valid_in(tensors)
        factor = blank(self.remember(steps, None, valid, self._memory).float(), valid)
        if self.is_factor_alone:
            named = dict(zip(self._whole_initial_state(), state, strict=False))
            outputs = self._step_outputs(BonusStep(factor.squeeze(1), {}, {}), named, valid)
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

    # What outlasts the episodes.

    def clone(self) -> Self:
        _ = self.lasting  # Or a graph might be the first to ask for it.
        return super().clone()

    def for_evaluation(self) -> Self:
        """Its lasting memory is a copy, which is taken when it first meets an episode."""
        twin = super().for_evaluation()
        twin._shares_memory = False
        return twin

    def reset_networks(self) -> None:
        super().reset_networks()
        self.clear_lasting_memory()

    def clear_lasting_memory(self) -> None:
        for value in self.lasting.values():
            value.zero_()

    def _apply(self, function: Any, recurse: bool = True) -> Self:
        device = function(self.scale).device
        self._lasting |= {name: value.to(device) for name, value in self._lasting.items()}
        return super()._apply(function, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        self._warn_if_full()  # Inside a graph, nothing else can look.
        destination.update({prefix + CARRIED + name: x for name, x in self.lasting.items()})
        super()._save_to_state_dict(destination, prefix, *rest)

    def _load_carried(self, saved: State) -> None:
        self.store.adopt(saved)
        for name in saved.keys() & self.lasting.keys():
            held, value = self.lasting[name], saved.pop(name)
            if held.shape != value.shape:
                held = self.lasting[name] = held.new_empty(value.shape)
            held.copy_(value)
        super()._load_carried(saved)
