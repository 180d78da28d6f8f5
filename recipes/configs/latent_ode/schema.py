"""The keys of the latent-ODE recipe."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from trl_explore.recipes.configs.shared.envs import OWN_ENVS, TIMED_ENVS, MuJoCoConfig
from trl_explore.recipes.configs.shared.ode import MODELS, ModelConfig, TimedConfig
from trl_explore.recipes.configs.shared.run import EvalConfig, RunConfig
from trl_explore.recipes.configs.shared.settings import Count, count, free_setting, setting
from trl_explore.runs import SettingError


@dataclass
class ImagineConfig:
    schedule: str = setting(
        "after",
        "after random play and one fit, or during training, with refits",
        choices=("after", "during"),
    )
    frames: Count = count(75_000, "imagined steps to learn from; 0: only fit the model", low=0)
    num_envs: int = setting(16, "episodes imagined at once", low=1)
    horizon: int = setting(50, "decisions imagined from a start", low=1)
    starts: str = setting(
        "reset",
        "where imagination starts: an episode's first state, or any state",
        choices=("reset", "stored"),
    )
    refit_every: Count = count(2000, "during: frames between fits of the model")
    real_share: float = setting(
        0.0,
        "share of real steps in the policy's batches",
        low=0,
        high=0.9,
        only="imagine.schedule=during",
    )


@dataclass
class GapEvalConfig(EvalConfig):
    epsilon: float = free_setting(0.05, "DQN: probability of a random action", low=0, high=1)
    gaps: str = free_setting(
        "env", "who chooses the time until the next observation", choices=("env", "model", "oracle")
    )


@dataclass
class LatentODEConfig(TimedConfig):
    GROUPS: ClassVar[dict[str, dict[str, Any]]] = RunConfig.GROUPS | {
        "env": {**TIMED_ENVS, "mujoco": MuJoCoConfig(), **OWN_ENVS},
        "model": {name: ModelConfig(name) for name in MODELS},
    }

    eval: GapEvalConfig = field(default_factory=GapEvalConfig)
    imagine: ImagineConfig = field(default_factory=ImagineConfig)

    @property
    def imagines(self) -> bool:
        return self.has_model and self.imagine.frames > 0

    @property
    def alternates(self) -> bool:
        """Whether the policy collects the model's data, and learns in the model meanwhile."""
        return self.imagines and self.imagine.schedule == "during"

    def check_together(self) -> None:
        super().check_together()
        envs = self.imagine.num_envs if self.has_model else self.env.num_envs
        self.replay.check_holds(self.policy.n_step, "policy.n_step", envs)
        if self.alternates or not self.has_model:
            self.replay.check_warms_up(self.total_frames)
        if self.has_model and 0 < self.imagine.frames < self.replay.warmup_frames:
            raise SettingError(
                f"imagine.frames={self.imagine.frames} would end inside the warm-up: raise it, or "
                f"lower replay.warmup_frames={self.replay.warmup_frames}."
            )
