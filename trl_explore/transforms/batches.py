"""Reading a batch as rows of consecutive steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from trl_explore.functional.masks import episode_starts, select
from trl_explore.functional.nested import Observation, leaves, tensors_in
from trl_explore.functional.private_ops import assert_on_device
from trl_explore.transforms.keys import (
    EPISODE_KEY,
    LOST_KEY,
    MASK_KEY,
    Keys,
    is_in_group_of,
    key_parts,
    next_key,
    optional_flag,
    require,
)

# What says where a step stands in its episode or its buffer.
_MARKS = ("is_init", "index", "priority_weight", MASK_KEY, EPISODE_KEY, ("next", "original_reward"))


class Rows(NamedTuple):
    """A batch as ``[B, T]`` steps, with its masks."""

    steps: TensorDictBase
    valid: Tensor | None
    """False in padding, and where the next observation is lost. None if there is neither."""
    starts: Tensor
    """The steps, after a row's first, that begin an episode."""
    done: Tensor


class RowReader:
    """Finds the sequences in a batch, for a transform or a loss.

    Args:
        owner: who is named in errors.
        observation_key: the observation, which shows whether steps follow one another.
        done_key: the flag that ends an episode.
        initial: the owner's recurrent state at an episode's start, by the keys that store it.
        start_state: whether a row begins from its ``"stored"`` state, or the ``"initial"`` one.
    """

    def __init__(
        self,
        owner: object,
        observation_key: Keys,
        done_key: NestedKey = "done",
        initial: Mapping[NestedKey, Tensor] | None = None,
        start_state: str = "stored",
    ) -> None:
        self.owner, self.observation_key, self.done_key = owner, observation_key, done_key
        self.initial, self.start_state = initial or {}, start_state

    def shape(self, batch: TensorDictBase) -> torch.Size:
        """Return a batch's ``[B, T]``. One dimension is time only if it is one env's rollout.

        A compiled graph cannot look, so for it a batch that may be a rollout is ``[1, T]``.
        """
        if batch.ndim >= 2:
            return torch.Size([batch.batch_size[:-1].numel(), batch.batch_size[-1]])
        is_rollout = _may_be_a_rollout(batch) and (
            torch.compiler.is_compiling() or bool(self._is_unbroken(batch))
        )
        count = batch.batch_size.numel()
        return torch.Size([1, count] if is_rollout else [count, 1])

    def rows(self, batch: TensorDictBase, shape: torch.Size, counts: Tensor | None = None) -> Rows:
        """Where ``counts`` is given and false, every step is padding."""
        steps = batch if batch.batch_size == shape else batch.reshape(shape)
        valid = optional_flag(steps, MASK_KEY)
        if counts is not None:
            valid = counts.expand(shape) if valid is None else valid & counts
        done = self._done(steps).reshape(shape)
        starts = episode_starts(done, optional_flag(steps, "is_init"), valid)
        if (lost := optional_flag(steps, next_key(LOST_KEY))) is not None:
            valid = ~lost if valid is None else valid & ~lost
        return Rows(steps, valid, starts, done)

    def on_rows(
        self,
        work: Callable[[TensorDictBase, Rows], dict[str, Tensor]],
        batch: TensorDictBase,
        *,
        writes: Sequence[NestedKey],
        order_matters: bool = True,
        must_be_a_rollout: bool = False,
    ) -> dict[str, Tensor]:
        """Return ``work(batch, rows)``, with the same values whether or not it is compiled.

        Only its values tell one env's rollout from a shuffled minibatch of it, and a graph cannot
        branch on those. It therefore works on both readings, and masks the wrong one.

        Args:
            work: returns ``[B, T]`` terms, and may write to the batch.
            batch: the steps.
            writes: the keys that ``work`` writes.
            order_matters: whether the two readings can give different values.
            must_be_a_rollout: whether a graph refuses the second reading, whose shape differs.
        """
        check_single_steps(batch, self.owner)
        if order_matters:
            check_time_is_last(batch)
        shape = self.shape(batch)
        if torch.compiler.is_compiling() and _may_be_a_rollout(batch) and len(batch) > 1:
            is_rollout = self._is_unbroken(batch)
            if must_be_a_rollout:
                assert_on_device(
                    is_rollout,
                    "This batch's dimension is named 'time', but its steps are not consecutive. "
                    "Pass batch.unsqueeze(-1) to score each step on its own.",
                )
            elif order_matters:
                whole, apart = batch.copy(), batch.copy()
                terms = work(whole, self.rows(whole, shape, is_rollout))
                others = work(apart, self.rows(apart, torch.Size(shape[::-1]), ~is_rollout))
                for key in writes:
                    batch.set(key, torch.where(is_rollout, whole.get(key), apart.get(key)))
                return {x: torch.where(is_rollout, terms[x], others[x].T) for x in terms}
        rows = self.rows(batch, shape)
        if order_matters and batch.ndim > 1 and shape[1] > 1:
            self._check_are_sequences(rows)
        return work(batch, rows)

    def links(self, batch: TensorDictBase) -> Tensor | None:
        """Mark the steps of a flat batch that go on from the step before, as in a sampler's slices.

        Equal observations may be chance, so it takes a stored state or a buffer's index to show it.
        Without either, the result is None.
        """
        index, has_states = batch.get("index", None), len(self._stored_twice(batch)) > 0
        if len(batch) < 2 or (index is None and not has_states):
            return None
        linked = self._follow_on(batch)
        if not has_states:
            moves = index.reshape(len(batch), -1).diff(dim=0)
            linked = linked & (moves.sum(1) == 1) & (moves >= 0).all(1)
        flags = [optional_flag(batch, key) for key in ("is_init", MASK_KEY)]
        is_init, valid = (None if x is None else x.unsqueeze(0) for x in flags)
        starts = episode_starts(self._done(batch).reshape(1, -1), is_init, valid)[0]
        return torch.cat([torch.zeros_like(linked[:1]), linked]) & ~starts

    def first_state(self, rows: Rows, key: NestedKey) -> Tensor:
        """Return one entry of the state before each row's first step."""
        initial = self.initial[key].expand(len(rows.done), *self.initial[key].shape)
        stored = None if self.start_state == "initial" else rows.steps.get(key, None)
        if stored is None:
            self.check_may_start_afresh(rows, key)
            return initial
        first = stored[:, 0].detach()
        return first if rows.valid is None else select(rows.valid[:, 0], first, initial)

    def check_may_start_afresh(self, rows: Rows, missing: NestedKey) -> None:
        """Refuse rows that may begin in mid-episode, unless ``start_state`` allows them."""
        if self.start_state == "initial":
            return
        message = (
            f"{type(self.owner).__name__} needs its state {missing!r} for a batch that may begin "
            "in mid-episode. Collect with it on the env, or pass each rollout to a bonus's "
            "`follow`, and keep its `state_keys` and any `step_keys`. Or pass "
            "start_state='initial' to begin each row from the initial state."
        )
        is_init = optional_flag(rows.steps, "is_init")
        # In a buffer's sample, `is_init` may only mean that a slice begins.
        if is_init is None or _is_from_a_buffer(rows.steps):
            raise KeyError(message)
        begin = is_init[:, 0] if rows.valid is None else is_init[:, 0] | ~rows.valid.any(1)
        if torch.compiler.is_compiling():
            assert_on_device(begin.all(), message)
        elif not begin.all():
            raise KeyError(message)

    def _done(self, batch: TensorDictBase) -> Tensor:
        return require(batch, next_key(self.done_key), self.owner)

    def _stored_twice(self, batch: TensorDictBase) -> list[NestedKey]:
        """The parts of the state that the batch holds both before and after each step."""
        return [
            x for x in self.initial if all(batch.get(y, None) is not None for y in (x, next_key(x)))
        ]

    def _follow_on(self, batch: TensorDictBase) -> Tensor:
        """Whether nothing in a flat batch speaks against each step following the one before it."""
        agree = [
            _equal(require(batch, next_key(key), self.owner), require(batch, key, self.owner))
            for key in (self.observation_key, *self._stored_twice(batch))
        ]
        if (episode := batch.get(EPISODE_KEY, None)) is not None:
            agree.append(_equal(episode, episode))
        return torch.stack(agree).all(0)

    def _is_unbroken(self, batch: TensorDictBase) -> Tensor:
        """Whether each step begins where the one before it ended, unless an episode ended there."""
        ended = self._done(batch).flatten()[:-1]
        return (ended | self._follow_on(batch)).all() if len(batch) > 1 else ended.all()

    def _check_are_sequences(self, rows: Rows) -> None:
        """Refuse ``[B, T]`` steps whose stored states or episode numbers show that they are not."""
        steps, later, agree = rows.steps, rows.starts[:, 1:], []
        if (episode := optional_flag(steps, EPISODE_KEY)) is not None:
            agree.append(later | (episode[:, 1:] == episode[:, :-1]))
        for key in self._stored_twice(steps):
            stored, expected = steps.get(key)[:, 1:], steps.get(next_key(key))[:, :-1]
            is_same = (stored == expected).reshape(*later.shape, -1).all(2)
            is_first = (stored == self.initial[key]).reshape(*later.shape, -1).all(2)
            agree.append(torch.where(later, is_first, is_same))
        if agree:
            is_fine = torch.stack(agree).all(0)
            if rows.valid is not None:
                is_fine = is_fine | ~(rows.valid[:, 1:] & rows.valid[:, :-1])
            check(
                is_fine.all(),
                "The steps along this batch's last dimension do not follow one another. Pass "
                "batch.reshape(-1), in which each step is scored from its own stored state.",
            )


def _is_from_a_buffer(batch: TensorDictBase) -> bool:
    return batch.get("index", None) is not None


def _may_be_a_rollout(batch: TensorDictBase) -> bool:
    """Slices from a buffer, and shuffled minibatches, keep a rollout's "time" name."""
    return batch.ndim == 1 and batch.names == ["time"] and not _is_from_a_buffer(batch)


def _equal(after: Observation, following: Observation) -> Tensor:
    """Whether each of ``[N]`` steps' ``after`` is the next step's ``following``, as ``[N - 1]``."""
    pairs = zip(tensors_in(after), tensors_in(following), strict=True)
    return torch.stack([(x[:-1] == y[1:]).reshape(len(x) - 1, -1).all(1) for x, y in pairs]).all(0)


def agents_as_envs(
    batch: TensorDictBase, keys: Sequence[NestedKey], member: NestedKey, agents: int
) -> TensorDictBase:
    """Return ``keys`` as ``[..., agents, T]`` steps, for the group that holds the key ``member``.

    A flat batch stays flat, one agent after another. Entries outside the group are repeated.
    """
    check_time_is_last(batch)
    wanted, dims, columns = [key_parts(key) for key in (*keys, *_MARKS)], batch.ndim, {}
    for key, value in leaves(batch).items():
        if any(key_parts(key)[: len(x)] == x for x in wanted):
            if not is_in_group_of(key, member):
                value = value.unsqueeze(dims).expand(*batch.shape, agents, *value.shape[dims:])
            if key == EPISODE_KEY:
                value = value * agents + torch.arange(agents, device=value.device)
            value = value.movedim(dims, max(0, dims - 1))
            columns[key] = value.flatten(0, 1) if dims == 1 else value
    shape = [*batch.shape[:-1], agents, batch.shape[-1]] if dims > 1 else [agents * batch.numel()]
    return TensorDict(columns, shape)


def write_to_agents(
    batch: TensorDictBase, steps: TensorDictBase, keys: Sequence[NestedKey], agents: int
) -> None:
    """Copy entries of :func:`agents_as_envs`'s result into the group that it came from."""
    for key in keys:
        if (value := steps.get(key, None)) is not None:
            value = value.unflatten(0, (agents, -1)) if batch.ndim == 1 else value
            batch.set(key, value.movedim(max(0, batch.ndim - 1), batch.ndim))


def check(condition: Tensor, message: str) -> None:
    """Raise ``ValueError`` unless a condition holds, or in a graph fail on the device."""
    if is_in_a_graph():
        assert_on_device(condition, message)
    elif not condition:
        raise ValueError(message)


def is_in_a_graph() -> bool:
    """Whether values cannot be read, since this is being compiled or captured."""
    return torch.compiler.is_compiling() or (
        torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )


def check_are_finite(values: list[Observation], reader: object) -> None:
    """Call it before any statistic takes them in."""
    floats = [x for value in values for x in tensors_in(value) if x.is_floating_point()]
    if floats:
        check(
            torch.stack([x.isfinite().all() for x in floats]).all(),
            f"{type(reader).__name__} got NaN or infinity. NextStateReconstructor leaves NaN after "
            "each slice and episode, so collect with compact_obs=False.",
        )


def check_single_steps(batch: TensorDictBase, reader: object) -> None:
    """Refuse a batch in which ``"next"`` is several steps ahead."""
    if batch.get(("next", "original_reward"), None) is not None:
        raise ValueError(
            f"{type(reader).__name__} reads single steps, but MultiStep has merged these. Store "
            "them unmerged, sample with a SliceSampler, and pass each sample through the bonus, "
            "MixRewards and then trl_explore.transforms.NStepReturns."
        )


def check_time_is_last(batch: TensorDictBase) -> None:
    if batch.ndim > 1 and "time" in batch.names[:-1]:
        raise ValueError(
            f"Time must be a batch's last dimension, but these are {batch.names}. Transpose it."
        )


def check_is_a_rollout(batch: TensorDictBase, reader: object) -> None:
    check_single_steps(batch, reader)
    check_time_is_last(batch)
    if batch.get(MASK_KEY, None) is not None:
        raise ValueError("`follow` takes unbroken rollouts. Collect with split_trajs=False.")


def check_start_state(start_state: str) -> None:
    if start_state not in ("stored", "initial"):
        raise ValueError(f"start_state must be 'stored' or 'initial', got {start_state!r}.")
