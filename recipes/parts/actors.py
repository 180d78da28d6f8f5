"""The collector that ``collector=`` names."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

from torchrl.collectors import Collector

from trl_explore.recipes.configs.ppo_bonus.schema import PPOConfig
from trl_explore.recipes.configs.r2d2_curiosity.schema import R2D2Config
from trl_explore.recipes.parts.setup import set_up
from trl_explore.runs import Accelerator
from trl_explore.runs.actors.engines import ProcessEngine, RayEngine
from trl_explore.runs.actors.pool import ActorPool
from trl_explore.runs.actors.worker import Acting
from trl_explore.runs.graph_collector import GraphCollector

Config = TypeVar("Config", PPOConfig, R2D2Config)


def with_envs_here(cfg: Config) -> Config:
    """Return the config of the learner's own env. With actors, it serves only to size things."""
    actors = 1 if cfg.collector.name == "local" else cfg.collector.actors
    return _with_envs(cfg, cfg.env.num_envs // actors)


def make_actors(
    cfg: Config,
    accelerator: Accelerator,
    acting: Acting,
    make_acting: Callable[[Config, Accelerator], Acting],
    steps: int,
) -> Collector | ActorPool:
    """Return what collects with ``acting``, or with the twins that ``make_acting`` builds."""
    options = dataclasses.asdict(cfg.collector)
    name, address = options.pop("name"), options.pop("address")
    if name == "local":
        return GraphCollector(acting.env, acting.policy, accelerator, steps, cfg.total_frames)
    acting.env.close()
    if not accelerator.compiles:  # Or each actor would find out why, and say so again.
        cfg = dataclasses.replace(cfg, compile=False, compiler="auto")
    pool = ActorPool(
        RayEngine(address) if name == "ray" else ProcessEngine(),
        functools.partial(_build, make_acting, cfg),
        acting.shared,
        num_envs=cfg.env.num_envs,
        steps=steps,
        total_frames=cfg.total_frames,
        seed=cfg.seed,
        device=accelerator.device,
        frames_per_step=getattr(acting.env, "frames_per_step", 1),
        **options,
    )
    pool.example_env = acting.env
    return pool


def _build(
    make_acting: Callable[[Config, Accelerator], Acting], cfg: Config, envs: int, seed: int
) -> Acting:
    cfg = dataclasses.replace(_with_envs(cfg, envs), seed=seed, device="cpu", threads=1)
    acting = make_acting(cfg, accelerator := set_up(cfg))
    accelerator.watch(acting.shared)
    accelerator.end_warm_up()  # An actor has no update to wait for.
    return acting._replace(policy=accelerator.policy(acting.policy))


def _with_envs(cfg: Config, envs: int) -> Config:
    return dataclasses.replace(cfg, env=dataclasses.replace(cfg.env, num_envs=envs))
