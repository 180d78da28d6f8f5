"""Prioritized double DQN (Mnih et al. 2015; van Hasselt et al. 2016; Schaul et al. 2016).

python recipes/dqn.py                                             # CartPole-v1
python recipes/dqn.py replay.alpha=0 learner.double=false learner.n_step=1
python recipes/dqn.py actor.exploration=boltzmann learner.target_every=1 learner.tau=0.01
python recipes/dqn.py env.id=MountainCar-v0 bonus=rnd
python recipes/dqn.py env=atari env.id=Pong
"""

from trl_explore.recipes.cli import before_torch  # noqa: F401  # isort: skip

import functools
import time
from dataclasses import asdict
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase

from trl_explore.modules import QActor
from trl_explore.recipes.cli.launch import launch
from trl_explore.recipes.configs.dqn.schema import DQNConfig as Config
from trl_explore.recipes.configs.shared.network import optimizer_keys
from trl_explore.recipes.parts import dqn as parts
from trl_explore.recipes.parts.bonuses import (
    bonus_losses_and_rates,
    bonuses_in,
    make_bonuses,
    make_mix,
    reinitialize,
)
from trl_explore.recipes.parts.captures import following
from trl_explore.recipes.parts.dqn import DQNNetworks
from trl_explore.recipes.parts.envs import make_env
from trl_explore.recipes.parts.setup import set_up
from trl_explore.recipes.parts.units import Units
from trl_explore.recipes.parts.warm_start import init_networks
from trl_explore.runs import Agent, GraphCollector, GraphReplay, Optimizer, Pace, Polyak, Run, ramp
from trl_explore.transforms import EpisodeStarts

NAME = "dqn"


def train(cfg: Config) -> dict[str, Any]:
    started, accelerator = time.perf_counter(), set_up(cfg)
    learner, device = cfg.learner, accelerator.device

    # The env and the networks.
    env = make_env(cfg, device)
    networks = make_networks(cfg, env, standardize=cfg.network.standardize)
    loaded = init_networks(cfg, networks)
    network, bonuses = networks.q_network, bonuses_in(networks)
    scorers = parts.make_scorers(bonuses)
    add_bonuses = following(accelerator, bonuses_in(scorers))

    # The losses.
    q_loss, mix = parts.make_q_loss(cfg, network), make_mix(cfg, bonuses, networks).to(device)
    bonus_losses, bonus_rates = bonus_losses_and_rates(bonuses, cfg.bonus.lr)

    def objective(batch: TensorDictBase) -> TensorDictBase:
        for bonus in bonuses:
            bonus(batch)
        return q_loss(mix(batch)).set("priority", batch["td_error"][:, 0])

    def bonus_objective(sequences: TensorDictBase) -> TensorDictBase:
        return TensorDict({k: x for loss in bonus_losses for k, x in loss(sequences).items()})

    optimizer, target = (
        parts.make_optimizer(cfg, {network: learner.lr}),
        Polyak(q_loss, learner.tau),
    )
    state = {"optimizer": optimizer, "target_network": q_loss.target_value_network_params}
    if bonus_rates:
        state["bonus_optimizer"] = Optimizer(bonus_rates, **optimizer_keys(cfg.bonus))
        update_bonuses = accelerator.update(bonus_objective, state["bonus_optimizer"])

    # Replay, the collector and the run's folder.
    env = env.append_transform(EpisodeStarts())
    buffer, actor = parts.make_buffer(cfg, env, bonuses), parts.make_actor(cfg, network, env)
    sizes: Any = {
        "batch_size": cfg.replay.batch_size,
        "together": parts.draw_together(cfg, env.fake_tensordict()),
    }
    learning = GraphReplay(buffer, accelerator, objective, optimizer, **sizes)
    collector = GraphCollector(env, actor, accelerator, cfg.actor.steps_per_turn, cfg.total_frames)
    pace = Pace(cfg.replay.warmup_frames, learner.frames_per_update)
    units = Units(cfg, networks, learner.gamma)
    state |= {"replay": buffer, "episodic_memory": scorers, "loaded": loaded, **units.state}
    agent = functools.partial(make_agent, cfg, device, networks)
    options: Any = {"started": started, "make_agent": agent}
    run = Run(NAME, asdict(cfg), accelerator, networks, state, collector, **options)

    def train_bonuses() -> None:
        if bonus_rates and run.updates % cfg.bonus.update_every == 0:
            run.log(update_bonuses(buffer.sample_sequences(cfg.bonus.batch_size, cfg.bonus.length)))

    # The loop.
    with run:
        parts.explore(cfg, actor, run.frames, is_trained="q_network" in loaded)
        for rollout in run.unless_solved(collector):
            run.collected(add_bonuses(rollout))
            units.update(rollout)
            if bonus_rates and run.just_passed(cfg.bonus.reinit_at):
                reinitialize(bonuses, state["bonus_optimizer"])
            new_windows = learning.extend(rollout)
            buffer.sampler.beta = ramp(cfg.replay.beta, cfg.replay.final_beta, run.fraction_done)
            if cfg.replay.alpha and cfg.replay.new_priority == "td_error":
                for scores in learning.prioritize(new_windows):
                    run.checked(scores)
            optimizer.decay(parts.lr_factor(cfg, run.frames))
            for update in learning.updates(pace.updates_due(buffer.write_count, rollout.numel())):
                train_bonuses()
                run.log(update())
                run.updates += 1
                if run.updates % learner.target_every == 0:
                    target.step()
            parts.explore(cfg, actor, run.frames, is_trained="q_network" in loaded)
            run.tick()
        collector.shutdown()
        return run.finish(agent())


def make_networks(cfg: Config, env: EnvBase, *, standardize: bool) -> DQNNetworks:
    network = parts.make_q_network(cfg, env, standardize=standardize)
    bonuses = make_bonuses(cfg.bonus, env, cfg.encoder.layers, cfg.encoder.size)
    return DQNNetworks({"q_network": network, **bonuses})


def make_agent(cfg: Config, device: torch.device, networks: DQNNetworks | None = None) -> Agent:
    """Return the agent that evaluation plays. Without ``networks`` it gets untrained ones."""
    env = make_env(cfg, device, for_eval=True)
    networks = networks or make_networks(cfg, env, standardize=False)
    return Agent(QActor(networks.q_network, cfg.eval.epsilon), env, networks, lambda x: x)


if __name__ == "__main__":
    launch(NAME, train)
