"""The keys of the planning recipe."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from trl_explore.recipes.configs.shared.envs import OWN_ENVS, MuJoCoConfig
from trl_explore.recipes.configs.shared.ode import MODELS, ModelConfig, TimedConfig
from trl_explore.recipes.configs.shared.run import EvalConfig, RunConfig
from trl_explore.recipes.configs.shared.settings import Count, count, free_setting, setting
from trl_explore.runs import SettingError


@dataclass
class PlannerConfig:
    horizon: int = setting(10, "decisions in a plan", low=1)
    candidates: int = setting(1000, "plans tried at each step", low=1)
    elites: int = setting(50, "number of best plans whose first actions are averaged", low=1)
    noise: float = setting(
        0.1, "hybrid: standard deviation of plans around the actor", low=0, only="mode=hybrid"
    )
    iterations: int = setting(1, "rounds of planning, each around the last one's best plans", low=1)
    same_gaps: bool = setting(False, "compare an env's plans on the same sampled time gaps")
    explores: bool = setting(False, "add policy.noise to planned actions in training")
    refit_every: Count = count(5000, "frames between fits of the model")
    compile: bool | None = setting(
        None, "compile the planner with the env's rules; null: only on CUDA"
    )


@dataclass
class PlanEvalConfig(EvalConfig):
    plan: bool = free_setting(
        True, "hybrid: plan in evaluation; false scores the actor alone", only="mode=hybrid"
    )


@dataclass
class MPCConfig(TimedConfig):
    GROUPS: ClassVar[dict[str, dict[str, Any]]] = RunConfig.GROUPS | {
        "env": {"mujoco": MuJoCoConfig(), **OWN_ENVS},
        "model": {name: ModelConfig(name) for name in MODELS},
    }

    mode: str = setting(
        "hybrid",
        "how actions are chosen",
        choices=("random", "model_free", "model_based", "hybrid"),
    )
    eval: PlanEvalConfig = field(default_factory=PlanEvalConfig)
    planner: PlannerConfig = field(default_factory=PlannerConfig)

    @property
    def has_model(self) -> bool:
        return self.model.name != "none" and self.mode != "model_free"

    @property
    def has_policy(self) -> bool:
        return self.mode in ("model_free", "hybrid")

    def compiles_behaviour(self, device_type: str) -> bool:
        """On a CPU, most of a plan's time is in its products, so compiling gains little."""
        if self.mode in ("random", "model_free"):
            return self.mode == "model_free"
        wanted = device_type == "cuda" if self.planner.compile is None else self.planner.compile
        return wanted and self.model.solver == "fixed"

    def check_together(self) -> None:
        if self.model.name == "none" and self.mode == "hybrid":
            self.mode = "model_free"  # All that is left of it.
        super().check_together()
        self.replay.check_holds(self.policy.n_step, "policy.n_step", self.env.num_envs)
        self.replay.check_warms_up(self.total_frames)
        if self.mode == "model_based" and not self.has_model:
            raise SettingError("mode=model_based needs a model.")
        if self.planner.elites > self.planner.candidates:
            raise SettingError("planner.elites cannot be more than planner.candidates.")
