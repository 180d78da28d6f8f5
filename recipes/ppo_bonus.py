"""Recurrent PPO with any exploration bonus (Schulman et al. 2017; Kovač et al. 2023).

python recipes/ppo_bonus.py                                      # MiniGrid's DoorKey-8x8
python recipes/ppo_bonus.py env.id=MiniGrid-KeyCorridorS3R3-v0
python recipes/ppo_bonus.py bonus=none                           # the control
python recipes/ppo_bonus.py env=social bonus=influence
python recipes/ppo_bonus.py env=gym env.id=MountainCarContinuous-v0 bonus=rnd
"""

from trl_explore.recipes.cli import before_torch  # noqa: F401  # isort: skip

import functools
import math
import time
from dataclasses import asdict
from typing import Any

from tensordict import TensorDictBase
from torch import nn

from trl_explore.modules import PolicyActor
from trl_explore.objectives import MultiHeadPPOLoss, StreamGAE
from trl_explore.recipes.cli.launch import launch
from trl_explore.recipes.configs.ppo_bonus.schema import PPOConfig as Config
from trl_explore.recipes.configs.shared.network import optimizer_keys
from trl_explore.recipes.parts.actors import make_actors, with_envs_here
from trl_explore.recipes.parts.bonuses import (
    bonus_losses_and_rates,
    bonuses_in,
    reinitialize,
)
from trl_explore.recipes.parts.captures import captured_in_place, captured_updates, following
from trl_explore.recipes.parts.envs import make_env
from trl_explore.recipes.parts.ppo import (
    make_acting,
    make_agent,
    make_networks,
    make_rewards,
    minibatches,
    with_memory,
)
from trl_explore.recipes.parts.setup import set_up
from trl_explore.recipes.parts.units import Units
from trl_explore.recipes.parts.warm_start import init_networks
from trl_explore.runs import Acting, Optimizer, Run, ramp

NAME = "ppo_bonus"


def train(cfg: Config) -> dict[str, Any]:
    started, accelerator = time.perf_counter(), set_up(cfg)
    learner, device = cfg.learner, accelerator.device

    # The env and the networks.
    env = make_env(with_envs_here(cfg), device, joint_actions=False)
    networks = make_networks(cfg, env, standardize=cfg.network.standardize)
    init_networks(cfg, networks)
    network, bonuses = networks.actor_critic, bonuses_in(networks)
    # Clones share the weights, and keep the envs' episodic memory out of `weights.pt`.
    scorers = [bonus.clone() for bonus in bonuses]

    # The losses.
    mix, streams = make_rewards(cfg, bonuses, networks)
    mix, advantages = mix.to(device), StreamGAE(network, streams, lmbda=learner.lmbda)
    ppo_loss = MultiHeadPPOLoss(
        network,
        clip_epsilon=learner.clip_epsilon,
        clip_value=learner.clip_value,
        entropy_coeff=learner.entropy_coeff,
        critic_coeff=learner.critic_coeff,
        normalize_advantage=learner.normalize_advantage,
    ).to(device)
    bonus_losses, bonus_rates = bonus_losses_and_rates(bonuses, cfg.bonus.lr)

    def objective(batch: TensorDictBase) -> TensorDictBase:
        losses, share = ppo_loss(batch), batch[: math.ceil(learner.bonus_share * len(batch))]
        for bonus_loss in bonus_losses:
            losses.update(bonus_loss(share))
        return losses

    optimizer = Optimizer({network: learner.lr}, **optimizer_keys(learner))
    optimizer.add(bonus_rates, **optimizer_keys(cfg.bonus))
    update = accelerator.update(objective, optimizer)

    # On a GPU, each of these is one CUDA graph.
    add_bonuses = following(accelerator, scorers)
    add_advantages = captured_in_place(accelerator, lambda rollout: advantages(mix(rollout)))
    learn = captured_updates(accelerator, lambda rollout: map(update, minibatches(cfg, rollout)))

    # The collector and the run's folder.
    acting = Acting(with_memory(cfg, env), PolicyActor(network), network)
    collector = make_actors(cfg, accelerator, acting, make_acting, cfg.actor.steps_per_turn)
    units = Units(cfg, networks, learner.gamma)
    state = {"optimizer": optimizer, "episodic_memory": nn.ModuleList(scorers), **units.state}
    agent = functools.partial(make_agent, cfg, device, networks)
    options: Any = {"started": started, "make_agent": agent}
    run = Run(NAME, asdict(cfg), accelerator, networks, state, collector, **options)

    # The loop.
    with run:
        for rollout in run.unless_solved(collector):
            progress = run.frames / (learner.lr_decay_frames or cfg.total_frames)
            optimizer.decay(ramp(1, learner.final_lr_factor, progress))
            run.collected(add_bonuses(rollout))
            if run.just_passed(cfg.bonus.reinit_at):
                reinitialize(bonuses, optimizer)
            units.update_rewards(rollout)
            for results in learn(add_advantages(rollout)):
                run.log(results)
                run.updates += 1
            units.update_observations(rollout)  # Last, so that each first ratio was 1.
            run.tick()
        collector.shutdown()
        return run.finish(agent())


if __name__ == "__main__":
    launch(NAME, train)
