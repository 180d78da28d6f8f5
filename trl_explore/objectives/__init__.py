"""Losses. Each returns a TensorDict whose ``loss_*`` entries are to be minimised."""

from trl_explore.objectives.common import list_in_keys
from trl_explore.objectives.cpc import CPCLoss
from trl_explore.objectives.curl import CURLLoss, shift_and_brighten
from trl_explore.objectives.dreamer_behaviour import DreamerBehaviourLoss, EnsembleLoss
from trl_explore.objectives.dreamer_model import DreamerModelLoss, dreamer_open_loop
from trl_explore.objectives.encoder import EncoderLoss
from trl_explore.objectives.iic import IICLoss
from trl_explore.objectives.intrinsic import IntrinsicLoss
from trl_explore.objectives.inverse_dynamics import InverseDynamicsLoss
from trl_explore.objectives.maxinfo import MaxInfoSACLoss
from trl_explore.objectives.n_step import NStepDDPGLoss, NStepDQNLoss
from trl_explore.objectives.ppo import MultiHeadPPOLoss, RewardStream, StreamGAE
from trl_explore.objectives.r2d2 import R2D2Loss
from trl_explore.objectives.stdim import STDIMLoss
from trl_explore.objectives.tile_model import TileModelLoss
from trl_explore.objectives.timed_model import TimedModelLoss, timed_one_step, timed_open_loop
from trl_explore.objectives.wmse import WMSELoss

__all__ = [
    "CPCLoss",
    "CURLLoss",
    "DreamerBehaviourLoss",
    "DreamerModelLoss",
    "EncoderLoss",
    "EnsembleLoss",
    "IICLoss",
    "IntrinsicLoss",
    "InverseDynamicsLoss",
    "MaxInfoSACLoss",
    "MultiHeadPPOLoss",
    "NStepDDPGLoss",
    "NStepDQNLoss",
    "R2D2Loss",
    "RewardStream",
    "STDIMLoss",
    "StreamGAE",
    "TileModelLoss",
    "TimedModelLoss",
    "WMSELoss",
    "dreamer_open_loop",
    "list_in_keys",
    "shift_and_brighten",
    "timed_one_step",
    "timed_open_loop",
]
