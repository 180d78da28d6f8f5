"""A run as the recipes set it up from their shared keys."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, fields
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import EnvBase

from trl_explore.functional.nested import leaves
from trl_explore.modules.specs import entries_of, grid_classes, index_classes
from trl_explore.recipes.common.agent import BaseAgent
from trl_explore.recipes.common.announcing import announce
from trl_explore.recipes.common.balance import Balance
from trl_explore.recipes.common.bonus_config import BonusConfig
from trl_explore.recipes.common.config import OverlapConfig, RunConfig
from trl_explore.recipes.common.settings import (
    as_setting_error,
    names_in,
    value_at,
)
from trl_explore.recipes.common.units import Units, observation_spec, reward_scales
from trl_explore.runs import Accelerator, Agent, Run, RunOptions, SettingError, say
from trl_explore.runs.actors.pool import ActorPool
from trl_explore.runs.checkpoints import Checkpoints
from trl_explore.runs.compile.accelerator import Step
from trl_explore.runs.compile.compilers import Outputs
from trl_explore.runs.files import as_path
from trl_explore.runs.folder import read_config
from trl_explore.runs.measures.base import Measure
from trl_explore.runs.measures.bonus_watch import BonusWatch
from trl_explore.runs.measures.coverage import Coverage
from trl_explore.runs.measures.evaluations import Evaluations
from trl_explore.runs.measures.info import EpisodeInfo, keys_to_log
from trl_explore.runs.overlap import Overlap
from trl_explore.runs.resources import allow_tf32, choose_device, keep_freed_memory, one_thread
from trl_explore.runs.states import randomness_set_aside, seed_everything
from trl_explore.runs.weights import warm_start
from trl_explore.transforms import IntrinsicReward, MixRewards

Updates = Callable[[TensorDictBase], Iterable[TensorDictBase]]


def set_up(cfg: RunConfig) -> Accelerator:
    """Seed the run, and choose its device and its compiler."""
    seed_everything(cfg.seed)
    keep_freed_memory()
    if cfg.threads is not None:
        torch.set_num_threads(cfg.threads)
    device = choose_device(cfg.device, slower_on_a_gpu=cfg.SLOWER_ON_A_GPU)
    if device.type == "cuda":
        allow_tf32(cfg.tf32)
    if cfg.compiler != "auto" and not cfg.compile:
        say(f"compiler={cfg.compiler} has no effect, since compile=false. Add compile=true.")
    accelerator = Accelerator(
        device,
        compile=cfg.compile,
        compiler=cfg.compiler,
        cuda_graphs=cfg.cuda_graphs,
        bf16=cfg.bf16,
        warm_up=True,
    )
    if accelerator.cuda_graphs and (
        prefetch := getattr(getattr(cfg, "replay", None), "prefetch", 0)
    ):
        raise SettingError(
            f"replay.prefetch={prefetch} cannot be used with CUDA graphs, since a thread that "
            "calls CUDA during a capture breaks it: set replay.prefetch=0, or cuda_graphs=false."
        )
    return accelerator


def _layout(env: EnvBase) -> list[Any]:
    specs = [*entries_of(observation_spec(env)).values(), env.action_spec_unbatched]
    return [(x.shape, x.dtype, index_classes(x), grid_classes(x)) for x in specs]


class Loaded(list[str]):
    """The names of the networks that a run began with. In its state, they outlast a resume."""

    def state_dict(self) -> dict[str, list[str]]:
        return {"names": list(self)}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self[:] = state["names"]


class Training(Run):
    """A :class:`~trl_explore.runs.Run` of an agent. Making one seeds everything.

    Attributes:
        loaded: the names of the networks that came from ``init_from``.
    """

    agent: BaseAgent

    def __init__(self, cfg: RunConfig) -> None:
        started, values = time.perf_counter(), asdict(cfg)
        shared = {x.name: values[x.name] for x in fields(RunOptions) if x.name in values}
        options = RunOptions(eval_episodes=cfg.eval.episodes, info_keys=cfg.env.info_keys, **shared)
        super().__init__(options, values.pop("origin") | values, set_up(cfg), started)
        self.cfg, self.device, self.loaded = cfg, self.accelerator.device, Loaded()
        self.track(loaded=self.loaded)

    @property
    def has_checkpoint(self) -> bool:
        """Whether it resumes from a checkpoint, and so needs no other run's weights."""
        return bool(self.cfg.resume and Checkpoints(as_path(self.cfg.resume)).paths())

    def adopt(self, agent: BaseAgent) -> None:
        """Train this agent, from the networks that ``init_from`` offers.

        Call it before making a loss, which copies its target network from these.
        """
        self.agent, source = agent, self.cfg.init_from
        if source is None or self.has_checkpoint:
            return
        names = names_in("init_networks", self.cfg.init_networks)
        with as_setting_error(f"init_from={source}"):
            theirs = read_config(as_path(source))[1].get("bonus", {}).get("name")
            unrelated = ["bonus"] * (theirs != value_at(self.cfg, "bonus"))
            self.loaded += warm_start(agent, as_path(source), names, unrelated=unrelated)

    def units(self, gamma: float, tasks: int = 1) -> Units:
        """Return what moves the agent's statistics. Returns with this discount scale rewards."""
        units = Units(self.agent, gamma, self.cfg.env.clip_reward, tasks, self.accelerator)
        if reward_scales(self.agent):
            self.track(units=units)
        return units

    def balance(
        self, keys: BonusConfig, mixes: list[MixRewards], policy: str, **options: Any
    ) -> Balance:
        """Return what weighs the bonuses against the task's costs, in ``mixes``.

        ``policy`` is the name of the network that acts.
        """
        # A task without weight must not steer the run through the balance either.
        is_wanted = bool(keys.scales) and self._extrinsic_weight != 0
        settings = (keys.first_cost_weight, keys.fade_steps) if is_wanted else (1.0, 0.0)
        balance = Balance(mixes, *settings, is_trained=policy in self.loaded, **options)
        if balance.is_on:
            self.track(balance=balance)
        return balance

    @property
    def _extrinsic_weight(self) -> float:
        return getattr(getattr(self.cfg, "learner", None), "extrinsic_weight", 1.0)

    def overlapping(
        self, take: Callable[[int], None], env: EnvBase, actor: OverlapConfig
    ) -> Callable[[int], None]:
        """Return ``take``, or with ``actor.overlap`` what calls it during the next rollout."""
        if not actor.overlap:
            return take
        self.track(overlap=(overlap := Overlap(env, actor.steps_per_turn, take, self.accelerator)))
        return overlap

    def __enter__(self) -> Self:
        super().__enter__()
        if "overlap" in self._parts:
            # The policy's idle threads would spin on the learner's cores.
            self._held.enter_context(one_thread())
        return self

    def agent_to_evaluate(self) -> Agent:
        return self.agent.to_evaluate(self.agent.make_env(self.cfg, self.device, "evaluation"))

    def collecting(self, collector: Collector | ActorPool, *, has_stages: bool = False) -> Run:
        """Return the context to train in. Call it once all that changes is tracked."""
        cfg, scoring = self.cfg, self.cfg.eval
        env = collector.example_env if isinstance(collector, ActorPool) else collector.env
        announce(self.agent, env)
        self._check_the_evaluations_env(env)
        measures: dict[str, Measure | None] = {
            "info": EpisodeInfo(keys_to_log(env, cfg.env.info_keys)),
            "coverage": Coverage.of(env, **vars(cfg.coverage)),
            "watch": BonusWatch(
                self.agent,
                self._extrinsic_weight,
                is_a_product=getattr(getattr(cfg, "bonus", None), "times", None) is not None,
            ),
            "evaluations": Evaluations(
                self.agent,
                self.agent_to_evaluate,
                every=scoring.every,
                episodes=scoring.episodes,
                stop_at=scoring.stop_at,
                seed=cfg.seed,
                info_keys=cfg.env.info_keys,
            ),
        }
        chosen = {name: measure for name, measure in measures.items() if measure is not None}
        return self.open(self.agent, collector, self.agent_to_evaluate, chosen, has_stages)

    def _check_the_evaluations_env(self, env: EnvBase) -> None:
        """Find out now, and not after training, whether the agent can play there."""
        if not (changes := self.cfg.eval.env_kwargs):
            return
        with randomness_set_aside(), as_setting_error(f"eval.env_kwargs={changes}"):
            other = self.agent.make_env(self.cfg, self.device, "evaluation")
            other.close()
            if _layout(other) != _layout(env):
                raise ValueError("That env has other observations or actions than in training.")

    def collected(self, rollout: TensorDictBase) -> None:
        """Also move each bonus's scale along its schedule."""
        super().collected(rollout)
        for bonus in self.agent.bonuses:
            bonus.anneal(self.frames)

    # Work on each rollout that is captured as a CUDA graph, without being compiled.

    def captured(self, step: Step) -> Step:
        """Return ``step``, which adds entries to a rollout, as one CUDA graph if there are such."""
        if not self.accelerator.cuda_graphs:
            return step

        def added(rollout: TensorDictBase) -> Outputs:
            before = leaves(rollout)
            return {key: x for key, x in leaves(step(rollout)).items() if x is not before.get(key)}

        captured = self.accelerator.captured_on_batches(added)
        return lambda rollout: rollout.update(captured(rollout))

    def captured_updates(self, updates: Updates) -> Updates:
        """Likewise for a function that takes updates on a rollout, and yields their results."""
        if not self.accelerator.cuda_graphs:
            return updates

        def numbered(rollout: TensorDictBase) -> Outputs:
            return leaves(TensorDict({str(i): x for i, x in enumerate(updates(rollout))}))

        captured = self.accelerator.captured_on_batches(numbered)
        return lambda rollout: list(TensorDict(captured(rollout)).values())

    def following(self, scorers: Sequence[IntrinsicReward]) -> Step:
        """Return what has each scorer follow a rollout, and save their memory with the run."""

        def follow(rollout: TensorDictBase) -> TensorDictBase:
            for scorer in scorers:
                scorer.follow(rollout)
            return rollout

        self.track(episodic_memory=nn.ModuleList(scorers))
        for scorer in scorers:
            self.accelerator.watch(scorer)
        return self.captured(follow) if scorers else follow
