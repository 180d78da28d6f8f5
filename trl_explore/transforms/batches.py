"""Reading a batch as rows of consecutive steps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_explore.functional.masks import episode_starts
from trl_explore.functional.nested import Observation, tensors_in
from trl_explore.functional.private_ops import assert_on_device
from trl_explore.transforms.keys import (
    EPISODE_KEY,
    MASK_KEY,
    Keys,
    next_key,
    optional_flag,
    require,
)


class Rows(NamedTuple):
    """A batch as ``[B, T]`` steps, with its masks."""

    steps: TensorDictBase
    valid: Tensor | None
    """False in padding. None if there is no padding."""
    starts: Tensor
    """The steps, after a row's first, that begin an episode."""
    done: Tensor


def sequence_shape(
    batch: TensorDictBase, observation_key: NestedKey, done_key: NestedKey, reader: object
) -> torch.Size:
    """Return a batch's ``[B, T]``. One dimension is time only if it is one env's rollout.

    A compiled graph cannot look, so for it a batch that may be a rollout is ``[1, T]``.
    """
    if batch.ndim >= 2:
        return torch.Size([batch.batch_size[:-1].numel(), batch.batch_size[-1]])
    is_rollout = _may_be_a_rollout(batch) and (
        torch.compiler.is_compiling()
        or bool(_is_unbroken(batch, observation_key, done_key, reader))
    )
    count = batch.batch_size.numel()
    return torch.Size([1, count] if is_rollout else [count, 1])


def _may_be_a_rollout(batch: TensorDictBase) -> bool:
    """Slices from a buffer, and shuffled minibatches, keep a rollout's "time" name."""
    return batch.ndim == 1 and batch.names == ["time"] and not is_from_a_buffer(batch)


def _equal(after: Observation, following: Observation) -> Tensor:
    """Whether each of ``[N]`` steps' ``after`` is the next step's ``following``, as ``[N - 1]``."""
    pairs = zip(tensors_in(after), tensors_in(following), strict=True)
    return torch.stack([(x[:-1] == y[1:]).reshape(len(x) - 1, -1).all(1) for x, y in pairs]).all(0)


def _carried_keys(batch: TensorDictBase, reader: object) -> list[NestedKey]:
    """The parts of the reader's state that the batch holds both before and after each step."""
    keys = getattr(reader, "state_keys", [])
    return [x for x in keys if all(batch.get(y, None) is not None for y in (x, next_key(x)))]


def _follow_on(batch: TensorDictBase, observation_key: Keys, reader: object) -> Tensor:
    """Whether nothing in a flat batch speaks against each step following the one before it."""
    keys = [observation_key, *_carried_keys(batch, reader)]
    agree = [_equal(require(batch, next_key(x), reader), require(batch, x, reader)) for x in keys]
    if (episode := batch.get(EPISODE_KEY, None)) is not None:
        agree.append(_equal(episode, episode))
    return torch.stack(agree).all(0)


def _is_unbroken(
    batch: TensorDictBase, observation_key: Keys, done_key: NestedKey, reader: object
) -> Tensor:
    """Whether each step begins where the one before it ended, unless an episode ended there."""
    ended = require(batch, next_key(done_key), reader).flatten()[:-1]
    return (
        (ended | _follow_on(batch, observation_key, reader)).all()
        if len(batch) > 1
        else ended.all()
    )


def links(
    batch: TensorDictBase, observation_key: Keys, done_key: NestedKey, reader: object
) -> Tensor | None:
    """Mark the steps of a flat batch that go on from the step before, as in a sampler's slices.

    Equal observations may be chance, so it takes a stored state or a buffer's index to show it.
    Without either, the result is None.
    """
    index, has_states = batch.get("index", None), len(_carried_keys(batch, reader)) > 0
    if len(batch) < 2 or (index is None and not has_states):
        return None
    linked = _follow_on(batch, observation_key, reader)
    if not has_states:
        moves = index.reshape(len(batch), -1).diff(dim=0)
        linked = linked & (moves.sum(1) == 1) & (moves >= 0).all(1)
    done = require(batch, next_key(done_key), reader).reshape(1, -1)
    flags = [optional_flag(batch, key) for key in ("is_init", MASK_KEY)]
    starts = episode_starts(done, *(None if x is None else x.unsqueeze(0) for x in flags))[0]
    return torch.cat([torch.zeros_like(linked[:1]), linked]) & ~starts


def _check_rows_are_sequences(rows: Rows, reader: Any) -> None:
    """Refuse ``[B, T]`` steps whose stored states or episode numbers show that they are not."""
    steps, later = rows.steps, rows.starts[:, 1:]
    if steps.shape[1] < 2:
        return
    agree = []
    if (episode := optional_flag(steps, EPISODE_KEY)) is not None:
        agree.append(later | (episode[:, 1:] == episode[:, :-1]))
    initial: dict[Any, Tensor] = getattr(reader, "initial_entries", dict)()
    for key in _carried_keys(steps, reader):
        stored, expected = steps.get(key)[:, 1:], steps.get(next_key(key))[:, :-1]
        is_same = (stored == expected).reshape(*later.shape, -1).all(2)
        is_first = (
            (stored == initial[key]).reshape(*later.shape, -1).all(2) if key in initial else later
        )
        agree.append(torch.where(later, is_first, is_same))
    if agree:
        is_fine = torch.stack(agree).all(0)
        check(
            (
                is_fine
                if rows.valid is None
                else is_fine | ~(rows.valid[:, 1:] & rows.valid[:, :-1])
            ).all(),
            "The steps along this batch's last dimension do not follow one another. Pass "
            "batch.reshape(-1), in which each step is scored from its own stored state.",
        )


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


def on_rows(
    work: Callable[[TensorDictBase, Rows], dict[str, Tensor]],
    batch: TensorDictBase,
    reader: Any,
    *,
    writes: Sequence[NestedKey],
    order_matters: bool = True,
    must_be_a_rollout: bool = False,
) -> dict[str, Tensor]:
    """Return ``work(batch, rows)``, with the same values whether or not it is compiled.

    Only its values tell one env's rollout from a shuffled minibatch of it, and a graph cannot
    branch on those. It therefore works on both readings, masks the wrong one, and keeps the other.

    Args:
        work: returns ``[B, T]`` terms, and may write to the batch.
        batch: the steps.
        reader: has an ``observation_key`` and a ``done_key``.
        writes: the keys that ``work`` writes.
        order_matters: whether the two readings can give different values.
        must_be_a_rollout: whether a graph refuses the second reading, whose shape it cannot give.
    """
    keys = (reader.observation_key, reader.done_key)
    check_single_steps(batch, reader)
    if order_matters:
        check_time_is_last(batch)
    shape = sequence_shape(batch, *keys, reader)
    if torch.compiler.is_compiling() and _may_be_a_rollout(batch) and len(batch) > 1:
        is_rollout = _is_unbroken(batch, *keys, reader)
        if must_be_a_rollout:
            assert_on_device(
                is_rollout,
                "This batch's dimension is named 'time', but its steps are not consecutive. "
                "Pass batch.unsqueeze(-1) to score each step on its own.",
            )
        elif order_matters:
            whole, apart = batch.copy(), batch.copy()
            terms = work(whole, as_rows(whole, shape, keys[1], reader, is_rollout))
            others = work(
                apart, as_rows(apart, torch.Size(shape[::-1]), keys[1], reader, ~is_rollout)
            )
            for key in writes:
                batch.set(key, torch.where(is_rollout, whole.get(key), apart.get(key)))
            return {name: torch.where(is_rollout, x, others[name].T) for name, x in terms.items()}
    rows = as_rows(batch, shape, keys[1], reader)
    if order_matters and batch.ndim > 1:
        _check_rows_are_sequences(rows, reader)
    return work(batch, rows)


def as_rows(
    batch: TensorDictBase,
    shape: torch.Size,
    done_key: NestedKey,
    reader: object,
    counts: Tensor | None = None,
) -> Rows:
    """Where ``counts`` is given and false, every step is padding."""
    steps = batch if batch.batch_size == shape else batch.reshape(shape)
    valid = optional_flag(steps, MASK_KEY)
    if counts is not None:
        valid = counts.expand(shape) if valid is None else valid & counts
    done = require(steps, next_key(done_key), reader).reshape(shape)
    return Rows(steps, valid, episode_starts(done, optional_flag(steps, "is_init"), valid), done)


def is_from_a_buffer(batch: TensorDictBase) -> bool:
    return batch.get("index", None) is not None


def begins_with_episodes(steps: TensorDictBase) -> bool:
    """Whether each row of ``[B, T]`` steps is known to begin an episode. A graph cannot know."""
    is_init = optional_flag(steps, "is_init")
    is_known = not (is_from_a_buffer(steps) or torch.compiler.is_compiling())
    return is_init is not None and is_known and bool(is_init[:, 0].all())


def check_begin_episodes(rows: Rows, message: str) -> None:
    """Refuse rows that may begin in mid-episode.

    In a buffer's sample, ``is_init`` may only mean that a slice begins.
    """
    is_init = optional_flag(rows.steps, "is_init")
    if is_init is None or is_from_a_buffer(rows.steps):
        raise KeyError(message)
    begin = is_init[:, 0] if rows.valid is None else is_init[:, 0] | ~rows.valid.any(1)
    if torch.compiler.is_compiling():
        assert_on_device(begin.all(), message)
    elif not begin.all():
        raise KeyError(message)
