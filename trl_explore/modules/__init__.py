"""Networks and policies."""

from trl_explore.modules.actions import ActionEncoder, heads_for, limit_std
from trl_explore.modules.actor_critic import ActorCritic, PolicyActor
from trl_explore.modules.custom_encoder import CustomEncoder
from trl_explore.modules.ddpg import ActionCritic, DeterministicPolicy, NoisyActor
from trl_explore.modules.dqn import MultiTaskQNetwork, QActor, QNetwork
from trl_explore.modules.dreamer.behaviour import DreamerActor, DreamerBehaviour, LatentEnsemble
from trl_explore.modules.dreamer.tile_model import TileWorldModel
from trl_explore.modules.dreamer.world_model import (
    DreamerSizes,
    DreamerWorldModel,
    VectorModel,
    WorldModel,
)
from trl_explore.modules.dynamics import CPCPredictor
from trl_explore.modules.encoders import (
    ConvEncoder,
    JoinedEncoder,
    default_encoder,
    learned_encoder,
)
from trl_explore.modules.flat import FlatEncoder
from trl_explore.modules.gru import ResetGRU
from trl_explore.modules.head import ClusterEncoder, init_orthogonal
from trl_explore.modules.ode.base import TimedModel
from trl_explore.modules.ode.flow import Flow, SolverError, TanhField
from trl_explore.modules.ode.models import ODERNN, VAERNN, DecayRNN, GapRNN, LatentODE, TimeBlindRNN
from trl_explore.modules.ode.planning import GapChooser, ShootingPlanner, check_bounded
from trl_explore.modules.ode.rules import Rules
from trl_explore.modules.ode.timers import EmpiricalTimer
from trl_explore.modules.r2d2 import RecurrentQActor, RecurrentQNetwork, epsilon_ladder
from trl_explore.modules.sac import SoftCritic, SquashedActor, SquashedPolicy
from trl_explore.modules.scan import steps_compiled_with
from trl_explore.modules.specs import is_image_spec, is_vector
from trl_explore.modules.standardizer import StateEncoder

__all__ = [
    "ODERNN",
    "VAERNN",
    "ActionCritic",
    "ActionEncoder",
    "ActorCritic",
    "CPCPredictor",
    "ClusterEncoder",
    "ConvEncoder",
    "CustomEncoder",
    "DecayRNN",
    "DeterministicPolicy",
    "DreamerActor",
    "DreamerBehaviour",
    "DreamerSizes",
    "DreamerWorldModel",
    "EmpiricalTimer",
    "FlatEncoder",
    "Flow",
    "GapChooser",
    "GapRNN",
    "JoinedEncoder",
    "LatentEnsemble",
    "LatentODE",
    "MultiTaskQNetwork",
    "NoisyActor",
    "PolicyActor",
    "QActor",
    "QNetwork",
    "RecurrentQActor",
    "RecurrentQNetwork",
    "ResetGRU",
    "Rules",
    "ShootingPlanner",
    "SoftCritic",
    "SolverError",
    "SquashedActor",
    "SquashedPolicy",
    "StateEncoder",
    "TanhField",
    "TileWorldModel",
    "TimeBlindRNN",
    "TimedModel",
    "VectorModel",
    "WorldModel",
    "check_bounded",
    "default_encoder",
    "epsilon_ladder",
    "heads_for",
    "init_orthogonal",
    "is_image_spec",
    "is_vector",
    "learned_encoder",
    "limit_std",
    "steps_compiled_with",
]
