"""Pure functions of tensors. Sequences are laid out as ``[batch, time, ...]``."""

from trl_explore.functional.images import (
    center_crop,
    random_crop,
    random_intensity,
    random_overlay,
    random_shift,
)
from trl_explore.functional.information import cluster_information, info_nce
from trl_explore.functional.priorities import importance_weights, sequence_priority
from trl_explore.functional.returns import n_step_returns, running_returns
from trl_explore.functional.whitening import whiten

__all__ = [
    "center_crop",
    "cluster_information",
    "importance_weights",
    "info_nce",
    "n_step_returns",
    "random_crop",
    "random_intensity",
    "random_overlay",
    "random_shift",
    "running_returns",
    "sequence_priority",
    "whiten",
]
