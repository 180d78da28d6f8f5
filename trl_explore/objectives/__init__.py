"""Losses. Each returns a TensorDict whose ``loss_*`` entries are to be minimised."""

from trl_explore.objectives.advantages import RewardStream, StreamGAE
from trl_explore.objectives.intrinsic import IntrinsicLoss
from trl_explore.objectives.ppo import MultiHeadPPOLoss
from trl_explore.objectives.r2d2 import R2D2Loss
from trl_explore.objectives.wmse import WMSELoss

__all__ = ["IntrinsicLoss", "MultiHeadPPOLoss", "R2D2Loss", "RewardStream", "StreamGAE", "WMSELoss"]
