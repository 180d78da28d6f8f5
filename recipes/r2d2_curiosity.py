"""R2D2 with latent-world-model curiosity (Ermolov and Sebe 2020, arXiv:2010.02302).

python recipes/r2d2_curiosity.py                             # the 4x4 labyrinth
python recipes/r2d2_curiosity.py bonus=none                  # its control
python recipes/r2d2_curiosity.py env=atari env.id=Freeway
python recipes/r2d2_curiosity.py env=gym env.id=CartPole-v1
python recipes/r2d2_curiosity.py collector=ray collector.actors=4
"""

from trl_explore.recipes.cli import before_torch  # noqa: F401  # isort: skip

import functools
import math
import time
from dataclasses import asdict
from typing import Any, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from trl_explore.modules import RecurrentQActor
from trl_explore.objectives import IntrinsicLoss, R2D2Loss
from trl_explore.recipes.cli.launch import launch
from trl_explore.recipes.configs.r2d2_curiosity.schema import R2D2Config as Config
from trl_explore.recipes.configs.shared.network import optimizer_keys
from trl_explore.recipes.parts.actors import make_actors, with_envs_here
from trl_explore.recipes.parts.bonuses import (
    bonuses_in,
    make_mix,
    reinitialize,
    trained_parts,
)
from trl_explore.recipes.parts.encoders import sample_encoder_batch
from trl_explore.recipes.parts.envs import make_env
from trl_explore.recipes.parts.r2d2 import (
    make_acting,
    make_agent,
    make_buffer,
    make_epsilon,
    make_networks,
    with_agent_inputs,
)
from trl_explore.recipes.parts.r2d2_encoder import (
    add_encoder_loss,
    load_encoder,
    reinitialize_heads,
)
from trl_explore.recipes.parts.setup import set_up
from trl_explore.recipes.parts.units import Units
from trl_explore.recipes.parts.warm_start import init_networks
from trl_explore.runs import Acting, GraphReplay, Optimizer, Pace, Polyak, Run, ramp, say

NAME = "r2d2_curiosity"


def train(cfg: Config) -> dict[str, Any]:
    started, accelerator = time.perf_counter(), set_up(cfg)
    learner, replay, device = cfg.learner, cfg.replay, accelerator.device

    # The env and the networks.
    env = make_env(with_envs_here(cfg), device)
    networks = make_networks(cfg, env, standardize=cfg.network.standardize)
    network, bonuses = networks.q_network, bonuses_in(networks)
    encoder_loss = add_encoder_loss(cfg, env, networks)
    env = with_agent_inputs(cfg, env, bonuses, accelerator, networks)
    actor = RecurrentQActor(network, make_epsilon(cfg))
    if "q_network" not in init_networks(cfg, networks):
        actor.epsilon.fill_(1)  # An untrained agent plays at random in the warm-up.
    load_encoder(cfg, networks, encoder_loss)

    # The losses.
    q_loss = R2D2Loss(
        network,
        gamma=learner.gamma,
        n_step=learner.n_step,
        burn_in=replay.burn_in,
        start_state=cast(Any, learner.start_state),
        rescale=learner.rescale,
        max_truncations=env.max_steps and math.ceil(cfg.window / env.max_steps),
        skip_excess=True,  # A resume, or a new actor, truncates episodes too.
    )
    q_loss.set_keys(reward="total_reward")
    mix = make_mix(cfg, bonuses, networks).to(device)
    loss_of = functools.partial(IntrinsicLoss, rescore=True, sum_over_time=cfg.bonus.sum_over_time)
    burn_in = 0 if cfg.bonus.whole_windows else replay.burn_in
    bonus_losses = [loss_of(bonus, burn_in=burn_in) for bonus in bonuses]

    def objective(batch: TensorDictBase) -> TensorDictBase:
        losses = TensorDict()
        for bonus_loss in bonus_losses:  # One pass gives both its loss and the fresh bonus.
            losses.update(bonus_loss(batch))
        losses.update(q_loss(mix(batch)))
        if replay.name in ("curious", "adversarial"):  # The predictor's mean error.
            errors = batch["next", "intrinsic_reward_raw"][:, replay.burn_in :][:, : replay.unroll]
            return losses.set("priority", errors.mean((1, 2)))
        return losses.set("priority", batch["td_error"][:, 0])

    optimizer = Optimizer({network: learner.lr}, **optimizer_keys(learner))
    optimizer.add(dict.fromkeys(trained_parts(bonuses), cfg.bonus.lr), **optimizer_keys(cfg.bonus))
    if encoder_loss is not None:
        optimizer.add({encoder_loss: cfg.encoder.lr}, **optimizer_keys(cfg.encoder))
        encoder_loss.restart()
        update_encoder = accelerator.update(
            encoder_loss, optimizer, after=encoder_loss.after_update
        )

    # Replay, the collector and the run's folder.
    buffer = make_buffer(cfg, env, bonuses)
    keys: Any = {"batch_size": replay.batch_size, "is_unbroken": cfg.collector.name == "local"}
    move_target = Polyak(q_loss, learner.tau).step
    learning = GraphReplay(buffer, accelerator, objective, optimizer, move_target, **keys)
    acting = Acting(env, actor, nn.ModuleList([actor, *bonuses]))
    collector = make_actors(cfg, accelerator, acting, make_acting, cfg.actor.steps_per_turn)
    pace = Pace(replay.warmup_frames, learner.frames_per_update)
    units = Units(cfg, networks, learner.gamma)
    state = {
        "optimizer": optimizer,
        "target_network": q_loss.target_network_params,
        "epsilon": actor.epsilon,
        "replay": buffer,
        **units.state,
    }
    agent = functools.partial(make_agent, cfg, device, networks)
    options: Any = {"started": started, "make_agent": agent}
    run = Run(NAME, asdict(cfg), accelerator, networks, state, collector, **options)

    def train_encoder(updates: int) -> None:
        if encoder_loss is not None:
            encoder_loss.train()  # The bonus that shares the encoder is in eval mode.
            for _ in range(updates):
                run.log(update_encoder(sample_encoder_batch(cfg.encoder, buffer)))

    def pretrain_bonuses(updates: int) -> None:
        # Uncompiled: these few batches have a shape of their own.
        for loss in map(loss_of, bonuses):
            for _ in range(updates):
                batch = buffer.sample_sequences(
                    cfg.bonus.pretrain_batch_size, cfg.bonus.pretrain_length
                )
                results = run.checked(loss(batch.to(device)))
                if terms := [x for name, x in results.items() if name.startswith("loss_")]:
                    optimizer.minimize(torch.stack(terms).sum())

    # The loop.
    with run:
        for rollout in run.unless_solved(collector):
            run.collected(rollout)
            units.update(rollout)
            if run.just_passed(cfg.bonus.reinit_at):
                reinitialize(bonuses, optimizer)
                reinitialize_heads(encoder_loss, optimizer)
            new_windows, stored = learning.extend(rollout), buffer.write_count
            if stored >= replay.warmup_frames:
                if run.updates == 0:
                    say("The warm-up is over. Pretraining, and starting to learn.")
                    train_encoder(cfg.encoder.pretrain_updates)
                    pretrain_bonuses(cfg.bonus.pretrain_updates)
                    actor.epsilon.copy_(make_epsilon(cfg))
                if replay.name == "prioritized" and replay.alpha:  # Each gets its own TD error.
                    was_warm = stored - rollout.numel() >= replay.warmup_frames
                    for scores in learning.prioritize(
                        new_windows if was_warm else buffer.indices()
                    ):
                        run.checked(scores)
                optimizer.decay(ramp(1, learner.final_lr_factor, run.fraction_done))
                for update in learning.updates(pace.updates_due(stored, rollout.numel())):
                    run.log(update())
                    if run.updates % cfg.encoder.update_every == 0:
                        train_encoder(1)
                    run.updates += 1
            run.tick()
        collector.shutdown()
        return run.finish(agent())


if __name__ == "__main__":
    launch(NAME, train)
