"""Run folders, checkpoints, compilation and evaluation, for any algorithm."""

from trl_explore.runs.actors.worker import Acting
from trl_explore.runs.agent import Agent
from trl_explore.runs.collecting import LeanCollector
from trl_explore.runs.compile.accelerator import Accelerator
from trl_explore.runs.deploy.export import export_agent
from trl_explore.runs.episodes import Evaluation, evaluate
from trl_explore.runs.errors import Interrupted, RunError, SettingError
from trl_explore.runs.files import as_path
from trl_explore.runs.fitting import Fitting, load_model, save_model
from trl_explore.runs.graph_collector import GraphCollector
from trl_explore.runs.graph_replay import GraphReplay
from trl_explore.runs.optimizer import OPTIMIZERS, Optimizer, Pace, Polyak, ramp
from trl_explore.runs.plots import save_embedding_path, save_predictions_gif
from trl_explore.runs.probe import linear_probe, regression_probe
from trl_explore.runs.progress import say
from trl_explore.runs.resources import check_replay_fits
from trl_explore.runs.run import Run, RunOptions
from trl_explore.runs.states import randomness_set_aside, seed_everything
from trl_explore.runs.weights import load_weights, read_weights, renamed

__all__ = [
    "OPTIMIZERS",
    "Accelerator",
    "Acting",
    "Agent",
    "Evaluation",
    "Fitting",
    "GraphCollector",
    "GraphReplay",
    "Interrupted",
    "LeanCollector",
    "Optimizer",
    "Pace",
    "Polyak",
    "Run",
    "RunError",
    "RunOptions",
    "SettingError",
    "as_path",
    "check_replay_fits",
    "evaluate",
    "export_agent",
    "linear_probe",
    "load_model",
    "load_weights",
    "ramp",
    "randomness_set_aside",
    "read_weights",
    "regression_probe",
    "renamed",
    "save_embedding_path",
    "save_model",
    "save_predictions_gif",
    "say",
    "seed_everything",
]
