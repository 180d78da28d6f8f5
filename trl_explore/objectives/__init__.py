"""Losses. Each returns a TensorDict whose ``loss_*`` entries are to be minimised."""

from trl_explore.objectives.intrinsic import IntrinsicLoss
from trl_explore.objectives.r2d2 import R2D2Loss
from trl_explore.objectives.wmse import WMSELoss

__all__ = ["IntrinsicLoss", "R2D2Loss", "WMSELoss"]
