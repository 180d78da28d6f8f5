"""Networks."""

from trl_explore.modules.actors import RecurrentQActor, epsilon_ladder
from trl_explore.modules.encoders import (
    ActionEncoder,
    ConvEncoder,
    FlatEncoder,
    default_encoder,
)
from trl_explore.modules.predictor import LatentPredictor
from trl_explore.modules.q_network import RecurrentQNetwork
from trl_explore.modules.scan import ResetGRU

__all__ = [
    "ActionEncoder",
    "ConvEncoder",
    "FlatEncoder",
    "LatentPredictor",
    "RecurrentQActor",
    "RecurrentQNetwork",
    "ResetGRU",
    "default_encoder",
    "epsilon_ladder",
]
