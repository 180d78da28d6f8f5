"""Reading a batch as rows of consecutive steps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_explore.functional.masks import blank, episode_starts
from trl_explore.functional.nested import tensors_in
from trl_explore.functional.private_ops import assert_on_device
from trl_explore.transforms.keys import MASK_KEY, next_key, optional_flag, require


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


def _is_unbroken(
    batch: TensorDictBase, observation_key: NestedKey, done_key: NestedKey, reader: object
) -> Tensor:
    """Whether each step begins where the one before it ended, unless an episode ended there."""
    ended = require(batch, next_key(done_key), reader).flatten()[:-1]
    after = require(batch, next_key(observation_key), reader)[:-1]
    following = require(batch, observation_key, reader)[1:]
    pairs = zip(tensors_in(after), tensors_in(following), strict=True)
    return ~torch.stack([blank(x != y, ~ended).any() for x, y in pairs]).any()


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
    return work(batch, as_rows(batch, shape, keys[1], reader))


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
