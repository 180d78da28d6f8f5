"""Train a self-supervised encoder on random play, and probe it (Anand et al. 2019).

python recipes/representations.py                                 # ST-DIM on Pong
python recipes/representations.py encoder=random                  # its control
python recipes/representations.py env.id=Boxing encoder=cpc
python recipes/representations.py env.full_size=true              # 210x160 frames
"""

from trl_explore.recipes.cli import before_torch  # noqa: F401  # isort: skip

import functools
import time
from dataclasses import asdict
from typing import Any, cast

import torch
from torch import nn
from torchrl.envs import EnvBase

from trl_explore.modules import CPCPredictor
from trl_explore.recipes.cli.launch import launch
from trl_explore.recipes.configs.representations.schema import RepresentationsConfig as Config
from trl_explore.recipes.configs.shared.network import optimizer_keys
from trl_explore.recipes.parts.encoders import (
    heads_by_name,
    make_encoder,
    make_encoder_loss,
    own_encoder,
    sample_encoder_batch,
)
from trl_explore.recipes.parts.envs import make_env
from trl_explore.recipes.parts.probing import assess, label_sources
from trl_explore.recipes.parts.random_play import random_policy, standardize_on_random_play
from trl_explore.recipes.parts.replay import make_replay
from trl_explore.recipes.parts.setup import set_up
from trl_explore.recipes.parts.units import Units
from trl_explore.recipes.parts.warm_start import init_networks
from trl_explore.runs import Agent, LeanCollector, Optimizer, Pace, Run, ramp
from trl_explore.transforms import CPCTransform, EmbeddingTransform, EpisodeStarts

NAME = "representations"


class EncoderNetworks(nn.ModuleDict):
    """The encoder, and its loss's heads under the method's name."""

    encoder: nn.Module
    cpc: nn.ModuleDict


def train(cfg: Config) -> dict[str, Any]:
    started, accelerator = time.perf_counter(), set_up(cfg)
    learner, device = cfg.learner, accelerator.device
    pace = Pace(cfg.replay.warmup_frames, learner.frames_per_update)

    # The env, the encoder and its loss.
    env = make_env(cfg, device)
    labels = label_sources(cfg, env)
    encoder = make_encoder(cfg.encoder, env, own_encoder(cfg.network, "network", env))
    if cfg.encoder.standardize:
        standardize_on_random_play(encoder, env)
    select_after = round(learner.select_at * pace.updates_due(cfg.total_frames, cfg.total_frames))
    loss = make_encoder_loss(cfg.encoder, env, encoder, select_after=select_after)
    networks = EncoderNetworks({"encoder": encoder, **heads_by_name(cfg.encoder, loss)})
    init_networks(cfg, networks)

    # The update and replay. `encoder=random` has neither.
    state: dict[str, Any] = {}
    if loss is not None:
        loss.restart()  # The encoder may have been loaded since.
        optimizer = Optimizer({loss: cfg.encoder.lr}, **optimizer_keys(learner))
        update = accelerator.update(loss, optimizer, after=loss.after_update)
        buffer = make_replay(cfg, env, unroll=1, alpha=0, step_keys=["action"])
        state = {"optimizer": optimizer, "replay": buffer}

    # The collector and the run's folder.
    env = env.append_transform(EpisodeStarts())  # Tells replay of episodes that a resume restarts.
    collector = LeanCollector(env, random_policy(env), cfg.actor.steps_per_turn, cfg.total_frames)
    agent = functools.partial(make_agent, cfg, device, networks)
    options: Any = {"started": started, "make_agent": agent}
    run = Run(NAME, asdict(cfg), accelerator, networks, state, collector, **options)

    # The loop.
    units = Units(cfg, networks, gamma=0)
    with run:
        for rollout in run.unless_solved(collector):
            run.collected(rollout)
            units.update_observations(rollout)
            if loss is not None:
                buffer.extend(rollout)
                optimizer.decay(ramp(1, learner.final_lr_factor, run.fraction_done))
                for _ in range(pace.updates_due(buffer.write_count, rollout.numel())):
                    run.log(update(sample_encoder_batch(cfg.encoder, buffer)))
                    run.updates += 1
            run.tick()
        collector.shutdown()
        probe = functools.partial(assess, cfg, labels, encoder, device)
        return run.finish(agent(), probe)


def make_agent(cfg: Config, device: torch.device, networks: EncoderNetworks | None = None) -> Agent:
    """Return random play, in an env that writes the embedding, and for CPC its context."""
    env = make_env(cfg, device, for_eval=True)
    if networks is None:
        encoder = make_encoder(cfg.encoder, env, own_encoder(cfg.network, "network", env))
        heads = heads_by_name(cfg.encoder, make_encoder_loss(cfg.encoder, env, encoder))
        networks = EncoderNetworks({"encoder": encoder, **heads})

    def attach(other: EnvBase) -> EnvBase:
        if "cpc" in networks:
            return other.append_transform(
                CPCTransform(networks.encoder, cast(CPCPredictor, networks.cpc["predictor"]))
            )
        return other.append_transform(EmbeddingTransform(networks.encoder))

    return Agent(random_policy(env), attach(env), networks, attach)


if __name__ == "__main__":
    launch(NAME, train)
