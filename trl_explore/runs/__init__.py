"""What every training run needs, and no algorithm."""

from trl_explore.runs.agent import Agent
from trl_explore.runs.compile.accelerator import Accelerator
from trl_explore.runs.episodes import Evaluation, evaluate
from trl_explore.runs.errors import Interrupted, RunError, SettingError
from trl_explore.runs.fitting import Fitting
from trl_explore.runs.optimizer import Optimizer
from trl_explore.runs.pacing import Pace
from trl_explore.runs.probe import ProbeResult, linear_probe
from trl_explore.runs.progress import say
from trl_explore.runs.run import Run

__all__ = [
    "Accelerator",
    "Agent",
    "Evaluation",
    "Fitting",
    "Interrupted",
    "Optimizer",
    "Pace",
    "ProbeResult",
    "Run",
    "RunError",
    "SettingError",
    "evaluate",
    "linear_probe",
    "say",
]
