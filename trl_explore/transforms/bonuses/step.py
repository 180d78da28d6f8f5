"""What a bonus computes."""

from typing import NamedTuple

from torch import Tensor

from trl_explore.transforms.normalizers import State


class BonusStep(NamedTuple):
    """What a bonus computes: ``[B, ...]`` entries from a step, ``[B, T, ...]`` from a scan."""

    reward: Tensor
    """The raw bonus, one number a transition."""
    losses: dict[str, Tensor]
    """Unreduced terms shaped like ``reward``. Those named ``loss_*`` train the bonus."""
    state: State
    """The state after the transition."""
