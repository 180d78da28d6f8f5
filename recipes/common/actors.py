"""The keys of ``collector=``: stepping the envs here, or in other processes."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torchrl.collectors import Collector
from torchrl.envs import EnvBase

from trl_explore.recipes.common.agent import BaseAgent
from trl_explore.recipes.common.classes import imported_own_code
from trl_explore.recipes.common.settings import (
    setting,
)
from trl_explore.recipes.common.training import Training, set_up
from trl_explore.runs import SettingError
from trl_explore.runs.actors.engines import ProcessEngine, RayEngine
from trl_explore.runs.actors.pool import ActorPool
from trl_explore.runs.actors.worker import Acting
from trl_explore.runs.graph_collector import GraphCollector

COLLECTORS = ("local", "process", "ray")


@dataclass
class CollectorConfig:
    """Every choice has the same keys, so one sweep can compare them. ``local`` reads none."""

    name: str = "local"
    actors: int = setting(
        2,
        "number of processes that env.num_envs is divided among",
        low=1,
        only="collector=process,ray",
        resumable=True,
    )
    address: str | None = setting(
        None, "ray: a cluster's host:port, or auto; null: start one", resumable=True
    )
    max_restarts: int = setting(
        3,
        "total number of failed actors to replace",
        low=0,
        only="collector=process,ray",
        resumable=True,
    )
    timeout: float = setting(
        600,
        "seconds before a silent actor is taken for dead",
        above=0,
        high=1e6,
        only="collector=process,ray",
        resumable=True,
    )

    def check_with(self, num_envs: int) -> None:
        if self.address is not None and self.name != "ray":
            raise SettingError(f"collector.address={self.address} needs collector=ray.")
        if self.name != "local" and self.actors > num_envs:
            raise SettingError(
                f"collector.actors={self.actors} cannot share env.num_envs={num_envs}, which "
                "counts the envs of all actors: raise that."
            )


@dataclass
class OffPolicyCollectorConfig(CollectorConfig):
    queue: int = setting(
        2,
        "iterations that actors collect ahead of the learner",
        low=0,
        high=1000,
        only="collector=process,ray",
        resumable=True,
    )
    sync_every: int = setting(
        1,
        "send the weights to the actors once in this many iterations",
        low=1,
        only="collector=process,ray",
        resumable=True,
    )


def make_learners_env(agent: type[BaseAgent], cfg: Any, device: torch.device) -> EnvBase:
    """With remote actors it has only one actor's share of the envs, and serves to size things."""
    actors = 1 if cfg.collector.name == "local" else cfg.collector.actors
    return agent.make_env(_with_envs(cfg, cfg.env.num_envs // actors), device)


def make_collector(run: Training, agent: BaseAgent, acting: Acting) -> Collector | ActorPool:
    """Return what collects with ``acting``, or with twins of it that remote actors build."""
    cfg, accelerator = agent.cfg, run.accelerator
    options, steps = dataclasses.asdict(cfg.collector), cfg.actor.steps_per_turn
    name, address = options.pop("name"), options.pop("address")
    if name == "local":
        return GraphCollector(acting.env, acting.policy, accelerator, steps, cfg.total_frames)
    acting.env.close()
    if not accelerator.compiles:  # Or each actor would find out why, and say so again.
        cfg = dataclasses.replace(cfg, compile=False, compiler="auto")
    pool = ActorPool(
        RayEngine(address, imported_own_code()) if name == "ray" else ProcessEngine(),
        functools.partial(_build, type(agent), cfg),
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


def _build(kind: type[BaseAgent], cfg: Any, envs: int, seed: int) -> Acting:
    """The learner then sends the weights and the statistics."""
    cfg = dataclasses.replace(_with_envs(cfg, envs), seed=seed, device="cpu", threads=1)
    accelerator = set_up(cfg)
    env = kind.make_env(cfg, accelerator.device, "actor")
    acting = kind(cfg, env).acting(env, accelerator)
    accelerator.watch(acting.shared)
    accelerator.end_warm_up()  # An actor has no update to wait for.
    return acting._replace(policy=accelerator.policy(acting.policy))


def _with_envs(cfg: Any, envs: int) -> Any:
    return dataclasses.replace(cfg, env=dataclasses.replace(cfg.env, num_envs=envs))
