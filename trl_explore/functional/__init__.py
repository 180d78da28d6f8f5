"""Pure functions of tensors. Sequences are laid out as ``[batch, time, ...]``."""

from trl_explore.functional.images import (
    center_crop,
    random_crop,
    random_intensity,
    random_overlay,
    random_shift,
)
from trl_explore.functional.returns import running_returns

__all__ = [
    "center_crop",
    "random_crop",
    "random_intensity",
    "random_overlay",
    "random_shift",
    "running_returns",
]
