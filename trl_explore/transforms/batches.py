"""Reading a batch as rows of consecutive steps."""

from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_explore.functional.masks import episode_starts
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
    """Return a batch's ``[B, T]``. One dimension is time only if it is one env's rollout."""
    if batch.ndim >= 2:
        return torch.Size([batch.batch_size[:-1].numel(), batch.batch_size[-1]])
    # Slices from a buffer, and shuffled minibatches, keep a rollout's "time" name.
    is_rollout = batch.names == ["time"] and not is_from_a_buffer(batch)
    if is_rollout and not torch.compiler.is_compiling():
        goes_on = ~require(batch, next_key(done_key), reader).flatten()[:-1]
        after = require(batch, next_key(observation_key), reader)[:-1]
        is_rollout = after[goes_on].equal(require(batch, observation_key, reader)[1:][goes_on])
    count = batch.batch_size.numel()
    return torch.Size([1, count] if is_rollout else [count, 1])


def as_rows(batch: TensorDictBase, shape: torch.Size, done_key: NestedKey, reader: object) -> Rows:
    steps = batch if batch.batch_size == shape else batch.reshape(shape)
    valid = optional_flag(steps, MASK_KEY)
    done = require(steps, next_key(done_key), reader).reshape(shape)
    return Rows(steps, valid, episode_starts(done, optional_flag(steps, "is_init"), valid), done)


def is_from_a_buffer(batch: TensorDictBase) -> bool:
    return batch.get("index", None) is not None


def begins_with_episodes(rows: TensorDictBase) -> bool:
    """In a buffer's sample, ``is_init`` may only mean that a slice begins."""
    is_init = optional_flag(rows, "is_init")
    if is_init is None or is_from_a_buffer(rows) or torch.compiler.is_compiling():
        return False
    return bool(is_init[:, 0].all())
