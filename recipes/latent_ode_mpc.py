"""Planning with a latent-ODE world model, refitted as data comes in (Du et al. 2020).

python recipes/latent_ode_mpc.py                    # HalfCheetah: plans around DDPG's actor
python recipes/latent_ode_mpc.py env=dmc            # the acrobot's swing-up
python recipes/latent_ode_mpc.py mode=model_based   # random shooting
python recipes/latent_ode_mpc.py mode=model_free    # the two controls
python recipes/latent_ode_mpc.py mode=random
python recipes/latent_ode_mpc.py env.id=HalfCheetah preset=paper
"""

import functools
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from trl_explore.modules import ShootingPlanner, check_bounded
from trl_explore.recipes import launch
from trl_explore.recipes.common import (
    OWN_ENVS,
    EnvConfig,
    EvalConfig,
    Training,
    as_setting_error,
    count,
    dimension,
    env_choice,
    random_policy,
    section,
    setting,
    timed_model,
)
from trl_explore.recipes.common.timed_config import TimedConfig
from trl_explore.recipes.common.timed_policy import (
    PolicyLearning,
    make_actor,
    make_policy_networks,
    state_value,
)
from trl_explore.runs import LeanCollector, SettingError
from trl_explore.transforms import EpisodeStarts


@dataclass
class PlannerConfig:
    horizon: int = dimension(10, "decisions in a plan", main=True)
    candidates: int = dimension(1000, "plans tried at each step", main=True)
    elites: int = setting(50, "number of best plans whose first actions are averaged", low=1)
    noise: float = setting(
        0.1, "hybrid: standard deviation of plans around the actor", low=0, only="mode=hybrid"
    )
    correlation: float = setting(
        0.0,
        "correlation of a plan's noise from one decision to the next",
        low=0,
        high=0.999,
        only="mode=hybrid,model_based",
    )
    iterations: int = setting(1, "rounds of planning, each around the last one's best plans", low=1)
    same_gaps: bool = setting(False, "compare an env's plans on the same sampled time gaps")
    explores: bool = setting(False, "add policy.noise to planned actions in training")
    refit_every: int = count(5000, "frames between fits of the model")
    compile: bool | None = setting(
        None, "compile the planner with the env's rules; null: only on CUDA", main=True
    )


@dataclass
class PlanEvalConfig(EvalConfig):
    plan: bool = setting(
        True,
        "hybrid: plan in evaluation; false scores the actor alone",
        only="mode=hybrid",
        resumable=True,
    )


@dataclass
class Config(TimedConfig):
    TUNED = "latent_ode_mpc"

    env: EnvConfig = env_choice("mujoco", "mujoco", "dmc", *OWN_ENVS)
    mode: str = setting(
        "hybrid",
        "how actions are chosen",
        choices=("random", "model_free", "model_based", "hybrid"),
        main=True,
    )
    eval: PlanEvalConfig = section(PlanEvalConfig)
    planner: PlannerConfig = section(PlannerConfig)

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


class Agent(timed_model.TimedAgent):
    cfg: Config

    def __init__(self, cfg: Config, env: EnvBase) -> None:
        super().__init__(cfg, env)
        with as_setting_error(cfg.env.as_typed):
            check_bounded(env.action_spec_unbatched)
        if cfg.has_model:
            self.model = timed_model.make_model(cfg, env)
        self.update(make_policy_networks(cfg, env) if cfg.has_policy else {})
        self.to(env.device)

    def behaviour(self, env: EnvBase, *, noise: float, plan: bool) -> TensorDictModuleBase:
        """Return the policy of ``mode``."""
        cfg = self.cfg
        if cfg.mode == "random":
            return random_policy(env)
        if cfg.mode == "model_free" or (cfg.mode == "hybrid" and not plan):
            return make_actor(cfg, self, 0.0, noise)
        keys = ("horizon", "candidates", "elites", "correlation", "iterations", "same_gaps")
        options = {key: getattr(cfg.planner, key) for key in keys}
        options["acting_noise"] = noise * cfg.planner.explores
        if cfg.mode == "hybrid":
            options |= {"actor": self.actor, "noise": cfg.planner.noise}
            options["value"] = functools.partial(state_value, cfg, self)
        rules = timed_model.rules_of(cfg, env, "or mode=model_free", self.model)
        actions = env.action_spec_unbatched
        return ShootingPlanner(self.model, rules, actions, gamma=cfg.policy.gamma, **options)

    def evaluation_policy(self, env: EnvBase) -> TensorDictModuleBase:
        return self.behaviour(env, noise=0.0, plan=self.cfg.eval.plan)


def train(cfg: Config) -> dict[str, Any]:
    run, warmup = Training(cfg), cfg.replay.warmup_frames

    # The env, the networks, and what trains them.
    env = Agent.make_env(cfg, run.device)
    run.adopt(agent := Agent(cfg, env))
    run.track(steps=(log := timed_model.make_log(cfg, run, env)))
    behaviour: Any = agent.behaviour(env, noise=cfg.policy.noise, plan=True)
    if cfg.compiles_behaviour(run.device.type):
        behaviour = run.accelerator.policy(behaviour)
    env = agent.attach(env).append_transform(EpisodeStarts())
    if (model := getattr(agent, "model", None)) is not None:
        run.track(fitting=(fitting := timed_model.make_fitting(cfg, model, run.accelerator)))
    if cfg.has_policy:
        policy = PolicyLearning(run, env)

    def act(step: TensorDictBase) -> TensorDictBase:
        return behaviour(step) if log.frames >= warmup or run.loaded else env.rand_action(step)

    # The loop.
    with run.collecting(LeanCollector(env, act, cfg.actor.steps_per_turn, cfg.total_frames)):
        for rollout in run.rollouts():
            log.extend(rollout)
            if run.just_passed(warmup):
                timed_model.standardize(cfg, agent, run.loaded, log)
                if cfg.has_policy:
                    policy.copy_to_targets()
            if model is not None:
                timed_model.refit(cfg, run, fitting, log, cfg.planner.refit_every)
            if cfg.has_policy:
                policy.schedule(run.fraction_done)
                policy.learn_from(rollout)
        length = max(cfg.fit.length, cfg.planner.horizon)
        return run.finish(functools.partial(timed_model.assess, cfg, model, log, length))


if __name__ == "__main__":
    launch(__name__)
