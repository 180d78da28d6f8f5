"""A latent-ODE world model, and a policy learned inside it (Du et al. 2020, arXiv:2006.16210).

python recipes/latent_ode.py                       # HIV treatment
python recipes/latent_ode.py env=windy model=rnn   # the time-blind model
python recipes/latent_ode.py model=none            # the model-free control
python recipes/latent_ode.py env.partial=true policy.use_latent=true
python recipes/latent_ode.py imagine.frames=0 model.solver=adaptive   # only fit, on torchode
"""

from trl_explore.recipes.cli import before_torch  # noqa: F401  # isort: skip

import functools
import math
import time
from dataclasses import asdict
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torchrl.envs import EnvBase

from trl_explore.envs import ImaginedEnv, TimedEnv
from trl_explore.modules import GapChooser
from trl_explore.recipes.cli.launch import launch
from trl_explore.recipes.configs.latent_ode.schema import LatentODEConfig as Config
from trl_explore.recipes.parts import ode_model as parts
from trl_explore.recipes.parts.errors import as_setting_error
from trl_explore.recipes.parts.ode_policy import (
    ODENetworks,
    PolicyLearning,
    make_actor,
    make_policy_networks,
    state_value,
)
from trl_explore.recipes.parts.random_play import random_policy
from trl_explore.recipes.parts.setup import set_up
from trl_explore.recipes.parts.warm_start import init_networks
from trl_explore.runs import Agent, LeanCollector, Run
from trl_explore.transforms import EpisodeStarts, LatentTracker

NAME = "latent_ode"


def train(cfg: Config) -> dict[str, Any]:
    started, accelerator = time.perf_counter(), set_up(cfg)
    imagine, device = cfg.imagine, accelerator.device

    # The real env, the networks, and the imagined env. `model=none` learns in the real one.
    env = parts.make_timed_env(cfg, device)
    networks = make_networks(cfg, env)
    make_agent(cfg, device, networks).env.close()  # So that `eval.gaps` is refused now, if at all.
    loaded, model = init_networks(cfg, networks), getattr(networks, "model", None)
    actions, log = env.action_spec_unbatched, parts.make_log(cfg, env)
    state: dict[str, Any] = {"steps": log, "loaded": loaded}
    if model is not None:
        state["fitting"] = fitting = parts.make_fitting(cfg, model, accelerator)
    if cfg.imagines:
        rules = parts.rules_of(cfg, env, "imagine.frames=0 or model=none", model)
        sizes = {"num_envs": imagine.num_envs, "max_steps": imagine.horizon}
        starts = torch.zeros(1, networks.model.observation_size)  # Real ones replace it.
        dream = ImaginedEnv(networks.model, rules, actions, starts, **sizes)
        rounds = math.ceil(imagine.frames / (imagine.num_envs * imagine.horizon))
    if cfg.alternates and cfg.policy.use_latent:
        env = env.append_transform(LatentTracker(networks.model))
    env = env.append_transform(EpisodeStarts())
    if cfg.imagines or model is None:
        real = (env, imagine.real_share) if cfg.alternates else ()
        policy = PolicyLearning(cfg, dream if cfg.imagines else env, networks, accelerator, *real)
        state |= policy.state

    # The collector and the run's folder.
    is_online, warmup = cfg.alternates or model is None, cfg.replay.warmup_frames
    actor = accelerator.policy(policy.actor) if is_online else random_policy(env)
    collector = LeanCollector(env, actor, cfg.actor.steps_per_turn, cfg.total_frames)
    agent = functools.partial(make_agent, cfg, device, networks)
    options: Any = {"started": started, "make_agent": agent, "has_stages": not cfg.alternates}
    run = Run(NAME, asdict(cfg), accelerator, networks, state, collector, **options)

    def standardize() -> None:
        parts.standardize(cfg, networks, loaded, log)
        if "replay" in state:
            policy.copy_to_targets()

    def imagine_a_round() -> None:
        with torch.no_grad():
            steps = dream.rollout(imagine.horizon, policy.actor, break_when_any_done=False)
        episodes = steps["is_init"].sum()
        run.log(TensorDict(imagined_return=steps["next", "reward"].sum() / episodes))
        policy.learn_from(run, steps)

    def rounds_due(frames: int) -> int:
        return math.ceil(rounds * max(frames - warmup, 0) / max(cfg.total_frames - warmup, 1))

    with run:
        # Collect, and by default refit the model and learn in it meanwhile.
        if is_online:
            policy.schedule(run.fraction_done)
        for rollout in run.unless_solved(collector):
            run.collected(rollout)
            log.extend(rollout)
            if is_online and run.just_passed(warmup):
                standardize()
            if cfg.alternates:
                parts.refit(cfg, run, fitting, log, imagine.refit_every)
                policy.keep_real(rollout)
                dream.starts = log.observations()
                for _ in range(rounds_due(run.frames - rollout.numel()), rounds_due(run.frames)):
                    imagine_a_round()
            elif model is None:
                policy.learn_from(run, rollout)
            else:
                fitting.restart()
            if is_online:
                policy.schedule(run.fraction_done)
            run.tick()

        # Or, as published, fit once to random play, and then learn in imagination.
        if not is_online:
            if run.updates == 0:
                standardize()
            training, every = parts.begin_fit(cfg, fitting, log), fitting.validation_period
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
        collector.shutdown()
        assess = functools.partial(parts.assess, cfg, model, log)
        return run.finish(agent(), assess)


def make_networks(cfg: Config, env: EnvBase) -> ODENetworks:
    model = {"model": parts.make_model(cfg, env)} if cfg.has_model else {}
    return ODENetworks(model | make_policy_networks(cfg, env)).to(env.device)


def make_agent(cfg: Config, device: torch.device, networks: ODENetworks | None = None) -> Agent:
    """Return the agent that evaluation plays, in the real env."""
    env = parts.make_timed_env(cfg, device, for_eval=True)
    networks = networks or make_networks(cfg, env)
    policy, model = (
        make_actor(cfg, networks, cfg.eval.epsilon, 0.0),
        getattr(networks, "model", None),
    )
    if cfg.eval.gaps != "env":
        with as_setting_error(f"eval.gaps={cfg.eval.gaps}"):
            if not isinstance(env, TimedEnv) or cfg.policy.use_latent:
                raise ValueError("It needs hiv, windy or acrobot, and policy.use_latent=false.")
            value = functools.partial(state_value, cfg, networks)
            oracle = env.foresee if cfg.eval.gaps == "oracle" else None
            chooser = GapChooser(
                model, env.rules, value, gamma=cfg.policy.gamma, oracle=oracle, per_tick=False
            )
        policy = TensorDictSequential(policy, chooser)

    def attach(other: EnvBase) -> EnvBase:
        return other if model is None else other.append_transform(LatentTracker(model))

    return Agent(policy, attach(env), networks, attach, cfg.policy.gamma)


if __name__ == "__main__":
    launch(NAME, train)
