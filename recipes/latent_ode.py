"""A latent-ODE world model, and a policy learned inside it (Du et al. 2020, arXiv:2006.16210).

python recipes/latent_ode.py                       # HIV treatment
python recipes/latent_ode.py env=windy model=rnn   # the time-blind model
python recipes/latent_ode.py model=none            # the model-free control
python recipes/latent_ode.py env.partial=true policy.use_latent=true
python recipes/latent_ode.py imagine.frames=0 model.solver=adaptive   # only fit, on torchode
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torchrl.envs import EnvBase

from trl_explore.envs import ImaginedEnv, TimedEnv
from trl_explore.modules import GapChooser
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
    fraction,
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
class ImagineConfig:
    schedule: str = setting(
        "after",
        "after random play and one fit, or during training, with refits",
        choices=("after", "during"),
    )
    frames: int = count(
        75_000, "imagined steps to learn from; 0: only fit the model", low=0, main=True
    )
    num_envs: int = dimension(16, "episodes imagined at once", main=True)
    horizon: int = dimension(50, "decisions imagined from a start", main=True)
    starts: str = setting(
        "reset",
        "where imagination starts: an episode's first state, or any state",
        choices=("reset", "stored"),
    )
    refit_every: int = count(2000, "during: frames between fits of the model")
    real_share: float = setting(
        0.0,
        "share of real steps in the policy's batches",
        low=0,
        high=0.9,
        only="imagine.schedule=during",
    )


@dataclass
class GapEvalConfig(EvalConfig):
    epsilon: float = fraction(0.05, "DQN: probability of a random action", resumable=True)
    gaps: str = setting(
        "env",
        "who chooses the time until the next observation",
        choices=("env", "model", "oracle"),
        resumable=True,
    )


@dataclass
class Config(TimedConfig):
    TUNED = "latent_ode"

    env: EnvConfig = env_choice("hiv", "hiv", "windy", "acrobot", "mujoco", *OWN_ENVS)
    eval: GapEvalConfig = section(GapEvalConfig)
    imagine: ImagineConfig = section(ImagineConfig)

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


class Agent(timed_model.TimedAgent):
    cfg: Config

    def __init__(self, cfg: Config, env: EnvBase) -> None:
        super().__init__(cfg, env)
        if cfg.has_model:
            self.model = timed_model.make_model(cfg, env)
        self.update(make_policy_networks(cfg, env))
        self.to(env.device)

    def evaluation_policy(self, env: EnvBase) -> TensorDictModuleBase:
        cfg, model = self.cfg, getattr(self, "model", None)
        policy = make_actor(cfg, self, cfg.eval.epsilon, 0.0)
        if cfg.eval.gaps == "env":
            return policy
        with as_setting_error(f"eval.gaps={cfg.eval.gaps}"):
            if not isinstance(env, TimedEnv) or cfg.policy.use_latent:
                raise ValueError("It needs hiv, windy or acrobot, and policy.use_latent=false.")
            value = functools.partial(state_value, cfg, self)
            oracle = env.foresee if cfg.eval.gaps == "oracle" else None
            chooser = GapChooser(
                model, env.rules, value, gamma=cfg.policy.gamma, oracle=oracle, per_tick=False
            )
        return TensorDictSequential(policy, chooser)

    def discount(self, env: EnvBase) -> float:
        return self.cfg.policy.gamma


def train(cfg: Config) -> dict[str, Any]:
    run, imagine = Training(cfg), cfg.imagine

    # The real env, the networks, and the imagined env. `model=none` learns in the real one.
    env = Agent.make_env(cfg, run.device)
    run.adopt(agent := Agent(cfg, env))
    run.agent_to_evaluate().env.close()  # So that `eval.gaps` is refused now, if at all.
    model, actions = getattr(agent, "model", None), env.action_spec_unbatched
    run.track(steps=(log := timed_model.make_log(cfg, run, env)))
    if model is not None:
        run.track(fitting=(fitting := timed_model.make_fitting(cfg, model, run.accelerator)))
    if cfg.imagines:
        rules = timed_model.rules_of(cfg, env, "imagine.frames=0 or model=none", model)
        sizes = {"num_envs": imagine.num_envs, "max_steps": imagine.horizon}
        starts = torch.zeros(1, agent.model.observation_size)  # Real ones replace it.
        dream = ImaginedEnv(agent.model, rules, actions, starts, **sizes)
        rounds = math.ceil(imagine.frames / (imagine.num_envs * imagine.horizon))
    if cfg.alternates and cfg.policy.use_latent:
        env = agent.attach(env)
    env = env.append_transform(EpisodeStarts())
    if has_policy := cfg.imagines or model is None:
        real = (env, imagine.real_share) if cfg.alternates else ()
        policy = PolicyLearning(run, dream if cfg.imagines else env, *real)

    # The collector.
    is_online, warmup = cfg.alternates or model is None, cfg.replay.warmup_frames
    actor = run.accelerator.policy(policy.actor) if is_online else random_policy(env)
    collector = LeanCollector(env, actor, cfg.actor.steps_per_turn, cfg.total_frames)

    def standardize() -> None:
        timed_model.standardize(cfg, agent, run.loaded, log)
        if has_policy:
            policy.copy_to_targets()

    def imagine_a_round() -> None:
        with torch.no_grad():
            steps = dream.rollout(imagine.horizon, policy.actor, break_when_any_done=False)
        episodes = steps["is_init"].sum()
        run.log(TensorDict(imagined_return=steps["next", "reward"].sum() / episodes))
        policy.learn_from(steps)

    def rounds_due(frames: int) -> int:
        return math.ceil(rounds * max(frames - warmup, 0) / max(cfg.total_frames - warmup, 1))

    with run.collecting(collector, has_stages=not cfg.alternates):
        # Collect, and by default refit the model and learn in it meanwhile.
        if is_online:
            policy.schedule(run.fraction_done)
        for rollout in run.rollouts():
            log.extend(rollout)
            if is_online and run.just_passed(warmup):
                standardize()
            if cfg.alternates:
                timed_model.refit(cfg, run, fitting, log, imagine.refit_every)
                policy.keep_real(rollout)
                dream.starts = log.observations()
                for _ in range(rounds_due(run.frames - rollout.numel()), rounds_due(run.frames)):
                    imagine_a_round()
            elif model is None:
                policy.learn_from(rollout)
            else:
                fitting.restart()
            if is_online:
                policy.schedule(run.fraction_done)

        # Or, as published, fit once to random play, and then learn in imagination.
        if not is_online:
            if run.updates == 0:
                standardize()
            training, every = timed_model.begin_fit(cfg, fitting, log), fitting.validation_period
            for _ in run.stage("model updates", cfg.fit.updates, every, lambda: fitting.is_over):
                run.log(fitting.step())
                run.updates += 1
            fitting.end()
        if cfg.imagines and not is_online:
            stored = training.steps["observation"]
            dream.starts = training.first_observations() if imagine.starts == "reset" else stored
            every = math.ceil(rounds / 20)
            for done in run.stage("imagined rounds", rounds, every, trains_the_policy=True):
                policy.schedule(done / rounds)
                imagine_a_round()

        # Evaluate for real.
        return run.finish(functools.partial(timed_model.assess, cfg, model, log, cfg.fit.length))


if __name__ == "__main__":
    launch(__name__)
