"""Pure functions of tensors. Sequences are laid out as ``[batch, time, ...]``."""

from trl_explore.functional.nested import leaves, tensors_in
from trl_explore.functional.returns import running_returns

__all__ = [
    "leaves",
    "running_returns",
    "tensors_in",
]
