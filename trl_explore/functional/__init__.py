"""The maths: tensors in, tensors out. Sequences are laid out as ``[batch, time, ...]``."""

from trl_explore.functional.images import random_shift
from trl_explore.functional.priorities import importance_weights, sequence_priority
from trl_explore.functional.returns import n_step_returns, running_returns
from trl_explore.functional.whitening import whiten

__all__ = [
    "importance_weights",
    "n_step_returns",
    "random_shift",
    "running_returns",
    "sequence_priority",
    "whiten",
]
