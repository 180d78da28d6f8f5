"""Planning with a latent-ODE world model, refitted as data comes in (Du et al. 2020).

python recipes/latent_ode_mpc.py                    # Hopper: plans around DDPG's actor
python recipes/latent_ode_mpc.py mode=model_based   # random shooting
python recipes/latent_ode_mpc.py mode=model_free    # the two controls
python recipes/latent_ode_mpc.py mode=random
python recipes/latent_ode_mpc.py env.id=HalfCheetah preset=paper
"""

from trl_explore.recipes.cli import before_torch  # noqa: F401  # isort: skip

import functools
import time
from dataclasses import asdict
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from trl_explore.modules import ShootingPlanner, TimedModel, check_bounded
from trl_explore.recipes.cli.launch import launch
from trl_explore.recipes.configs.latent_ode_mpc.schema import MPCConfig as Config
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

NAME = "latent_ode_mpc"


def train(cfg: Config) -> dict[str, Any]:
    started, accelerator = time.perf_counter(), set_up(cfg)
    warmup, device = cfg.replay.warmup_frames, accelerator.device

    # The env, the networks, and what trains them.
    env = parts.make_timed_env(cfg, device)
    networks = make_networks(cfg, env)
    loaded, model = init_networks(cfg, networks), getattr(networks, "model", None)
    log = parts.make_log(cfg, env)
    state: dict[str, Any] = {"steps": log, "loaded": loaded}
    behaviour = make_behaviour(cfg, env, networks, noise=cfg.policy.noise, plan=True)
    behaviour = accelerator.policy(behaviour) if cfg.compiles_behaviour(device.type) else behaviour
    env = with_latent(model, env).append_transform(EpisodeStarts())
    if model is not None:
        state["fitting"] = fitting = parts.make_fitting(cfg, model, accelerator)
    if cfg.has_policy:
        policy = PolicyLearning(cfg, env, networks, accelerator)
        state |= policy.state

    # The collector and the run's folder.
    def act(step: TensorDictBase) -> TensorDictBase:
        return behaviour(step) if log.frames >= warmup or loaded else env.rand_action(step)

    collector = LeanCollector(env, act, cfg.actor.steps_per_turn, cfg.total_frames)
    agent = functools.partial(make_agent, cfg, device, networks)
    options: Any = {"started": started, "make_agent": agent}
    run = Run(NAME, asdict(cfg), accelerator, networks, state, collector, **options)

    # The loop.
    with run:
        for rollout in run.unless_solved(collector):
            run.collected(rollout)
            log.extend(rollout)
            if run.just_passed(warmup):
                parts.standardize(cfg, networks, loaded, log)
                if cfg.has_policy:
                    policy.copy_to_targets()
            if model is not None:
                parts.refit(cfg, run, fitting, log, cfg.planner.refit_every)
            if cfg.has_policy:
                policy.schedule(run.fraction_done)
                policy.learn_from(run, rollout)
            run.tick()
        collector.shutdown()
        assess = functools.partial(parts.assess, cfg, model, log)
        return run.finish(agent(), assess)


def make_networks(cfg: Config, env: EnvBase) -> ODENetworks:
    with as_setting_error(cfg.env.as_typed):
        check_bounded(env.action_spec_unbatched)
    model = {"model": parts.make_model(cfg, env)} if cfg.has_model else {}
    policy = make_policy_networks(cfg, env) if cfg.has_policy else {}
    return ODENetworks(model | policy).to(env.device)


def with_latent(model: TimedModel | None, env: EnvBase) -> EnvBase:
    return env if model is None else env.append_transform(LatentTracker(model))


def make_behaviour(
    cfg: Config, env: EnvBase, networks: ODENetworks, *, noise: float, plan: bool
) -> TensorDictModuleBase:
    """Return the policy of ``mode``."""
    if cfg.mode == "random":
        return random_policy(env)
    if cfg.mode == "model_free" or (cfg.mode == "hybrid" and not plan):
        return make_actor(cfg, networks, 0.0, noise)
    keys = ("horizon", "candidates", "elites", "iterations", "same_gaps")
    options = {key: getattr(cfg.planner, key) for key in keys}
    options["acting_noise"] = noise * cfg.planner.explores
    if cfg.mode == "hybrid":
        options |= {"actor": networks.actor, "noise": cfg.planner.noise}
        options["value"] = functools.partial(state_value, cfg, networks)
    rules = parts.rules_of(cfg, env, "or mode=model_free", networks.model)
    actions = env.action_spec_unbatched
    return ShootingPlanner(networks.model, rules, actions, gamma=cfg.policy.gamma, **options)


def make_agent(cfg: Config, device: torch.device, networks: ODENetworks | None = None) -> Agent:
    """Return the agent that evaluation plays, with no exploring noise."""
    env = parts.make_timed_env(cfg, device, for_eval=True)
    networks = make_networks(cfg, env) if networks is None else networks
    attach = functools.partial(with_latent, getattr(networks, "model", None))
    policy = make_behaviour(cfg, env, networks, noise=0.0, plan=cfg.eval.plan)
    return Agent(policy, attach(env), networks, attach)


if __name__ == "__main__":
    launch(NAME, train)
