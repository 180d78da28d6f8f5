"""A bonus's work on stored steps: scoring batches, and following rollouts."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_explore.functional.masks import blank, blank_input, delay, select
from trl_explore.functional.private_ops import assert_on_device
from trl_explore.transforms.batches import (
    Rows,
    as_rows,
    check_begin_episodes,
    on_rows,
    sequence_shape,
)
from trl_explore.transforms.carried import CarriesState
from trl_explore.transforms.keys import (
    next_key,
    optional_flag,
    require,
    sibling_key,
)
from trl_explore.transforms.normalizers import State


class BonusStep(NamedTuple):
    """What a bonus computes: ``[B, ...]`` entries from a step, ``[B, T, ...]`` from a scan."""

    reward: Tensor
    """The raw bonus, one number a transition."""
    losses: dict[str, Tensor]
    """Unreduced terms shaped like ``reward``. Those named ``loss_*`` train the bonus."""
    state: State
    """The state after the transition."""


class ScoresBatches(CarriesState):
    """The half of :class:`IntrinsicReward` that turns ``[B, T]`` steps into scans."""

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Score a batch in place, without gradients."""

        def work(batch: TensorDictBase, rows: Rows) -> dict[str, Tensor]:
            first = self._first_state(rows, self._whole_initial_state())
            self._score_rows(batch, rows, first, 0, write=True, terms=False)
            return {}

        with torch.no_grad():
            self._on_rows(work, tensordict, write=True, must_be_a_rollout=False)
        return tensordict

    def score(
        self,
        batch: TensorDictBase,
        *,
        burn_in: int = 0,
        write: bool = True,
        any_shape: bool = False,
    ) -> dict[str, Tensor]:
        """Score a batch and return its unreduced terms, ``[B, T - burn_in]``, zero in padding.

        Time is the batch's last dimension. A batch with one dimension is a sequence only if it is
        one env's rollout; otherwise each of its steps is scored from its own stored state.

        Args:
            batch: the transitions.
            burn_in: the leading steps that are scored without gradient, and yield no terms.
            write: whether to write the bonus into the batch, and let the statistics move.
            any_shape: whether the terms of a shuffled minibatch may come as ``[1, N]``, in place of
                ``[N, 1]``. Compiled, they can come no other way, and are otherwise refused.
        """

        def work(batch: TensorDictBase, rows: Rows) -> dict[str, Tensor]:
            if not 0 <= burn_in < rows.done.shape[1]:
                raise ValueError(
                    f"burn_in is {burn_in}, but the sequences have {rows.done.shape[1]} steps."
                )
            first = self._first_state(
                rows, self._whole_initial_state() if write else self.initial_state()
            )
            terms = self._score_rows(batch, rows, first, burn_in, write=write, terms=True).losses
            learned = None if rows.valid is None else rows.valid[:, burn_in:]
            return {name: blank(term, learned) for name, term in terms.items()}

        return self._on_rows(work, batch, write, must_be_a_rollout=burn_in > 0 or not any_shape)

    @torch.no_grad()
    def follow(self, rollout: TensorDictBase) -> TensorDictBase:
        """Score the next ``[num_envs, T]`` steps of the same envs, as if the bonus were on them.

        The state is carried from the previous call, and the first call's rows must begin episodes.
        All steps are scored at once, which costs far less than one at a time on the env.
        """
        if self.is_on_an_env:
            raise RuntimeError("This bonus is on an env already. Follow with `bonus.clone()`.")
        shape = torch.Size([rollout.batch_size[:-1].numel(), rollout.batch_size[-1]])
        rows, initial = as_rows(rollout, shape, self.done_key, self), self._whole_initial_state()
        restarted = self._restarted(rows)
        self._follow(rollout, rows, restarted)
        first = {
            name: select(
                restarted, value.expand(len(restarted), *value.shape), self.carried.get(name, value)
            )
            for name, value in initial.items()
        }
        after = self._score_rows(rollout, rows, first, 0, write=True, terms=False).state
        for name, value in after.items():
            before = select(rows.starts, initial[name].expand_as(value), delay(value, first[name]))
            rollout.set(
                sibling_key(self.out_key, name), before.reshape(*rollout.shape, *value.shape[2:])
            )
        self.carry({"ended": rows.done[:, -1], **{name: x[:, -1] for name, x in after.items()}})
        return rollout

    def sequence_shape(self, batch: TensorDictBase) -> torch.Size:
        """Return the ``[B, T]`` that a batch is scored as."""
        return sequence_shape(batch, self.observation_key, self.done_key, self)

    def _on_rows(
        self, work: Callable, batch: TensorDictBase, write: bool, must_be_a_rollout: bool
    ) -> dict[str, Tensor]:
        state = self._whole_initial_state() if write else self.initial_state()
        # An episodic factor that was not stored is found by going through the steps in order.
        lacks_inputs = write and any(
            batch.get(x, None) is None for x in self.reward_inputs.values()
        )
        return on_rows(
            work,
            batch,
            self,
            writes=[next_key(key) for key in self.out_keys if write],
            order_matters=len(state) > 0 or lacks_inputs,
            must_be_a_rollout=must_be_a_rollout,
        )

    def _read(self, rows: Rows, key: NestedKey) -> Tensor:
        return blank_input(require(rows.steps, key, self), rows.valid)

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
        """``terms`` says whether the caller wants the losses, which a subclass may then skip."""
        values = [self._read(rows, key) for key in self.read_keys]
        extras = {name: self._read(rows, key) for name, key in self.reward_inputs.items() if write}
        if write and self.update_stats:
            self.observe(values, rows.valid)

        def scan(part: slice, state: State, *, trains: bool) -> BonusStep:
            parts = [value[:, part] for value in values]
            inputs = self.encode(*parts) | {name: value[:, part] for name, value in extras.items()}
            if trains:
                valid = torch.ones_like(rows.done) if rows.valid is None else rows.valid
                inputs |= self.training_inputs(parts, valid[:, part])
            return self.scan(inputs, state, rows.starts[:, part])

        state, rewards = {name: first[name] for name in self.initial_state()}, []
        if burn_in:
            with torch.no_grad():
                warm = scan(slice(burn_in), state, trains=False)
                state = {name: value[:, -1] for name, value in warm.state.items()}
            rewards.append(warm.reward)
        result = scan(slice(burn_in, None), state, trains=terms)
        if not write:
            return result
        raw = torch.cat([*rewards, result.reward.detach()], dim=1)
        return BonusStep(raw, result.losses, result.state | self._write(batch, rows, raw, first))

    def _write(self, batch: TensorDictBase, rows: Rows, raw: Tensor, first: State) -> State:
        raw = blank(raw.float(), rows.valid)
        reward, carried = self._normalize(raw, first, rows.starts, rows.valid)
        batch.set(next_key(self.out_key), blank(reward, rows.valid).reshape(*batch.batch_size, 1))
        batch.set(next_key(self.raw_key), raw.reshape(*batch.batch_size, 1))
        return carried

    def _first_state(self, rows: Rows, initial: State) -> State:
        state = {}
        for name, value in initial.items():
            key = sibling_key(self.out_key, name)
            state[name] = value.expand(len(rows.done), *value.shape)
            stored = None if self.start_state == "initial" else rows.steps.get(key, None)
            if stored is None:
                self._check_may_start_afresh(rows, key)
            elif rows.valid is None:
                state[name] = stored[:, 0].detach()
            else:
                state[name] = select(rows.valid[:, 0], stored[:, 0].detach(), state[name])
        return state

    def _check_may_start_afresh(self, rows: Rows, missing: NestedKey) -> None:
        if self.start_state != "initial":
            check_begin_episodes(
                rows,
                f"{type(self).__name__} needs its state {missing!r} to score a batch that may "
                "begin in mid-episode. Collect with the bonus on the env, or pass each rollout to "
                "`follow`, and keep its `state_keys` and `step_keys`. Or pass "
                "start_state='initial' to begin each row afresh.",
            )

    def _restarted(self, rows: Rows) -> Tensor:
        """Return which rows of a followed rollout begin an episode."""
        is_init, ended = optional_flag(rows.steps, "is_init"), self.carried.get("ended")
        if rows.valid is not None:
            raise ValueError("`follow` takes unbroken rollouts. Collect with split_trajs=False.")
        if ended is not None and len(ended) == len(rows.done):
            return ended if is_init is None else ended | is_init[:, 0]
        message = (
            "These rows do not continue what `follow` saw last, and do not all begin episodes. "
            "Pass it every rollout of the same envs, in order, from their reset on."
        )
        if is_init is not None and torch.compiler.is_compiling():
            assert_on_device(is_init[:, 0].all(), message)
        elif not (ended is None if is_init is None else is_init[:, 0].all()):
            raise ValueError(message)
        return torch.ones_like(rows.done[:, 0])

    def _follow(self, rollout: TensorDictBase, rows: Rows, restarted: Tensor) -> None:
        """Advance any state that does not travel in the TensorDict."""
