"""Reading a batch as rows of consecutive steps."""

from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_explore.transforms.keys import optional_flag


class Rows(NamedTuple):
    """A batch as ``[B, T]`` steps, with its masks."""

    steps: TensorDictBase
    valid: Tensor | None
    """False in padding. None if there is no padding."""
    starts: Tensor
    """The steps, after a row's first, that begin an episode."""
    done: Tensor


def is_from_a_buffer(batch: TensorDictBase) -> bool:
    return batch.get("index", None) is not None


def begins_with_episodes(rows: TensorDictBase) -> bool:
    """In a buffer's sample, ``is_init`` may only mean that a slice begins."""
    is_init = optional_flag(rows, "is_init")
    if is_init is None or is_from_a_buffer(rows) or torch.compiler.is_compiling():
        return False
    return bool(is_init[:, 0].all())
