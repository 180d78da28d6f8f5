"""Soft actor-critic with any exploration bonus (Haarnoja et al. 2018; Sukhija et al. 2025).

It is TorchRL's own SACLoss on a stock flat buffer, so it also shows how to add a bonus to
off-policy code: follow each rollout, store no bonus, and rescore each sample.

python recipes/sac_bonus.py                                      # MountainCarContinuous-v0
python recipes/sac_bonus.py bonus=none                           # the control
python recipes/sac_bonus.py bonus=rnd
python recipes/sac_bonus.py env=dmc env.id=cartpole_swingup_sparse
"""

from trl_explore.recipes.cli import before_torch  # noqa: F401  # isort: skip

import functools
import time
from dataclasses import asdict
from typing import Any

from tensordict import TensorDict, TensorDictBase

from trl_explore.modules import SquashedActor
from trl_explore.recipes.cli.launch import launch
from trl_explore.recipes.configs.sac_bonus.schema import SACConfig as Config
from trl_explore.recipes.configs.shared.network import optimizer_keys
from trl_explore.recipes.parts.bonuses import (
    bonus_losses_and_rates,
    bonuses_in,
    make_mix,
    reinitialize,
)
from trl_explore.recipes.parts.dqn import make_scorers
from trl_explore.recipes.parts.envs import make_env
from trl_explore.recipes.parts.flat_replay import (
    FlatReplayState,
    batches,
    make_flat_buffer,
    stored_keys,
)
from trl_explore.recipes.parts.sac import make_agent, make_loss, make_networks, standardized
from trl_explore.recipes.parts.setup import set_up
from trl_explore.recipes.parts.units import Units
from trl_explore.recipes.parts.warm_start import init_networks
from trl_explore.runs import LeanCollector, Optimizer, Pace, Polyak, Run, ramp
from trl_explore.transforms import EpisodeStarts

NAME = "sac_bonus"


def train(cfg: Config) -> dict[str, Any]:
    started, accelerator = time.perf_counter(), set_up(cfg)
    learner, device = cfg.learner, accelerator.device

    # The env and the networks.
    env = make_env(cfg, device)
    networks = make_networks(cfg, env)
    loaded = init_networks(cfg, networks)
    bonuses = bonuses_in(networks)
    scorers = make_scorers(bonuses)

    # The losses. MaxInfoSAC's own loss scores and trains its bonus. Any other joins the reward.
    sac_loss, added = make_loss(cfg, networks), bonuses[1:] if cfg.is_maxinfo else bonuses
    mix = make_mix(cfg, added, networks).to(device)
    bonus_losses, _ = bonus_losses_and_rates(added, cfg.bonus.lr, rescore=True)

    def objective(batch: TensorDictBase) -> TensorDictBase:
        steps, losses = batch.unsqueeze(-1), TensorDict()  # Each step is a sequence of its own.
        for bonus_loss in bonus_losses:
            losses.update(bonus_loss(steps))
        return losses.update(sac_loss(standardized(networks, mix(steps).squeeze(-1))))

    rates = dict.fromkeys([networks.policy, sac_loss.qvalue_network_params], learner.lr)
    rates |= {networks.temperatures: learner.temperature_lr}
    optimizer = Optimizer(rates, eps=1e-8)
    optimizer.add(bonus_losses_and_rates(bonuses, cfg.bonus.lr)[1], **optimizer_keys(cfg.bonus))
    targets = Polyak(sac_loss, learner.tau)
    update = accelerator.update(objective, optimizer, after=targets.step)

    # Replay, the collector and the run's folder.
    env = env.append_transform(EpisodeStarts())
    buffer, stored = make_flat_buffer(cfg, env, bonuses), stored_keys(bonuses)
    actor = SquashedActor(networks.policy, networks.view)
    collector = LeanCollector(
        env, accelerator.policy(actor), cfg.actor.steps_per_turn, cfg.total_frames
    )
    pace = Pace(cfg.replay.warmup_frames, learner.frames_per_update)
    units = Units(cfg, networks, learner.gamma)
    state = {"optimizer": optimizer, "targets": targets, "replay": FlatReplayState(buffer)}
    state |= {"episodic_memory": scorers, "loaded": loaded, **units.state}
    agent = functools.partial(make_agent, cfg, device, networks)
    options: Any = {"started": started, "make_agent": agent}
    run = Run(NAME, asdict(cfg), accelerator, networks, state, collector, **options)

    def warm_up_at_random() -> None:
        actor.at_random.fill_("policy" not in loaded and run.frames < pace.warmup_frames)

    # The loop.
    with run:
        warm_up_at_random()
        for rollout in run.unless_solved(collector):
            for scorer in bonuses_in(scorers):
                scorer.follow(rollout)  # Writes any state and episodic factor that replay keeps.
            run.collected(rollout)
            units.update(rollout)
            if run.just_passed(cfg.bonus.reinit_at):
                reinitialize(bonuses, optimizer)
            buffer.extend(rollout.select(*stored).reshape(-1))
            optimizer.decay(ramp(1, learner.final_lr_factor, run.fraction_done))
            due = pace.updates_due(buffer.write_count, rollout.numel())
            for batch in batches(buffer, due, cfg.replay.batch_size):
                run.log(update(batch))
                run.updates += 1
            warm_up_at_random()
            run.tick()
        collector.shutdown()
        return run.finish(agent())


if __name__ == "__main__":
    launch(NAME, train)
