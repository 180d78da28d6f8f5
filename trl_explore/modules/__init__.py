"""Networks and policies."""

from trl_explore.modules.action_heads import CategoricalHeads, GaussianHead, heads_for
from trl_explore.modules.actor_critic import ActorCritic, PolicyActor
from trl_explore.modules.actors import RecurrentQActor, epsilon_ladder
from trl_explore.modules.clusters import ClusterEncoder
from trl_explore.modules.cpc import CPCPredictor
from trl_explore.modules.custom_encoder import CustomEncoder
from trl_explore.modules.ddpg import ActionCritic, DeterministicPolicy, NoisyActor
from trl_explore.modules.dqn import QActor, QNetwork
from trl_explore.modules.dreamer.behaviour import DreamerActor, DreamerBehaviour, LatentEnsemble
from trl_explore.modules.dreamer.world_model import DreamerSizes, DreamerWorldModel
from trl_explore.modules.dynamics import ForwardEnsemble, ForwardModel, InverseModel, MLPEnsemble
from trl_explore.modules.embeddings import (
    DiscreteEncoder,
    GridEncoder,
    VectorEncoder,
    learned_encoder,
)
from trl_explore.modules.encoders import (
    ActionEncoder,
    ConvEncoder,
    FlatEncoder,
    default_encoder,
)
from trl_explore.modules.gru import ResetGRU
from trl_explore.modules.joined import JoinedEncoder
from trl_explore.modules.multitask import MultiTaskQNetwork
from trl_explore.modules.ode.base import TimedModel
from trl_explore.modules.ode.flow import Flow, SolverError, TanhField
from trl_explore.modules.ode.models import (
    ODERNN,
    VAERNN,
    DecayRNN,
    GapRNN,
    LatentODE,
    TimeBlindRNN,
)
from trl_explore.modules.ode.planning import GapChooser, ShootingPlanner, check_bounded
from trl_explore.modules.ode.rules import OutcomeModel, Rules
from trl_explore.modules.ode.timers import EmpiricalTimer, LearnedTimer, UniformTimer
from trl_explore.modules.other_agent import OtherAgentModel
from trl_explore.modules.predictor import LatentPredictor
from trl_explore.modules.q_network import RecurrentQNetwork
from trl_explore.modules.sac import SoftCritic, SquashedActor, SquashedPolicy
from trl_explore.modules.scan_operator import steps_compiled_with
from trl_explore.modules.specs import ImageSpec, is_image, is_image_spec
from trl_explore.modules.standardizer import StateEncoder

__all__ = [
    "ODERNN",
    "VAERNN",
    "ActionCritic",
    "ActionEncoder",
    "ActorCritic",
    "CPCPredictor",
    "CategoricalHeads",
    "ClusterEncoder",
    "ConvEncoder",
    "CustomEncoder",
    "DecayRNN",
    "DeterministicPolicy",
    "DiscreteEncoder",
    "DreamerActor",
    "DreamerBehaviour",
    "DreamerSizes",
    "DreamerWorldModel",
    "EmpiricalTimer",
    "FlatEncoder",
    "Flow",
    "ForwardEnsemble",
    "ForwardModel",
    "GapChooser",
    "GapRNN",
    "GaussianHead",
    "GridEncoder",
    "ImageSpec",
    "InverseModel",
    "JoinedEncoder",
    "LatentEnsemble",
    "LatentODE",
    "LatentPredictor",
    "LearnedTimer",
    "MLPEnsemble",
    "MultiTaskQNetwork",
    "NoisyActor",
    "OtherAgentModel",
    "OutcomeModel",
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
    "TimeBlindRNN",
    "TimedModel",
    "UniformTimer",
    "VectorEncoder",
    "check_bounded",
    "default_encoder",
    "epsilon_ladder",
    "heads_for",
    "is_image",
    "is_image_spec",
    "learned_encoder",
    "steps_compiled_with",
]
