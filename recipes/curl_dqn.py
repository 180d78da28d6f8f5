"""DQN from pixels, with CURL's contrastive loss (Srinivas et al. 2020, arXiv:2004.04136).

python recipes/curl_dqn.py                         # catching a falling ball
python recipes/curl_dqn.py variant=augment_only    # the two controls
python recipes/curl_dqn.py variant=plain
python recipes/curl_dqn.py variant=reference       # CURL, and a Q-loss on plain frames
python recipes/curl_dqn.py preset=paper env.id=Pong
"""

from trl_explore.recipes.cli import before_torch  # noqa: F401  # isort: skip

import functools
import time
from dataclasses import asdict
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import Compose, EnvBase

from trl_explore.modules import QActor
from trl_explore.objectives import CURLLoss, shift_and_brighten
from trl_explore.recipes.cli.launch import launch
from trl_explore.recipes.configs.curl_dqn.schema import VARIANTS
from trl_explore.recipes.configs.curl_dqn.schema import CURLConfig as Config
from trl_explore.recipes.configs.shared.network import optimizer_keys
from trl_explore.recipes.parts import dqn as parts
from trl_explore.recipes.parts.bonuses import make_mix
from trl_explore.recipes.parts.dqn import DQNNetworks
from trl_explore.recipes.parts.encoders import has_large_image
from trl_explore.recipes.parts.envs import make_env
from trl_explore.recipes.parts.setup import set_up
from trl_explore.recipes.parts.units import Units
from trl_explore.recipes.parts.warm_start import init_networks
from trl_explore.runs import Agent, GraphCollector, Optimizer, Pace, Polyak, Run, SettingError
from trl_explore.transforms import EpisodeStarts, RandomIntensity, RandomOverlay, RandomShift

NAME = "curl_dqn"


def train(cfg: Config) -> dict[str, Any]:
    started, accelerator = time.perf_counter(), set_up(cfg)
    learner, device = cfg.learner, accelerator.device

    # The env and the networks.
    env = make_env(cfg, device)
    networks, curl_loss = make_networks(cfg, env, standardize=cfg.network.standardize)
    loaded, network = init_networks(cfg, networks), networks.q_network

    # The losses. Each has an optimiser of its own, so neither one's scale drowns the other.
    augment = make_augmentation(cfg).forward if VARIANTS[cfg.variant][1] else None
    q_loss, mix = (
        parts.make_q_loss(cfg, network, augment=augment),
        make_mix(cfg, [], networks).to(device),
    )

    def objective(batch: TensorDictBase) -> TensorDictBase:
        return q_loss(mix(batch)).set("td_error", batch["td_error"][:, 0])

    optimizer, target = (
        parts.make_optimizer(cfg, {network: learner.lr}),
        Polyak(q_loss, learner.tau),
    )
    update = accelerator.update(objective, optimizer)
    state = {"optimizer": optimizer, "target_network": q_loss.target_value_network_params}
    if curl_loss is not None:
        if "curl" not in loaded:
            curl_loss.restart()  # The encoder may have been loaded without its key encoder.
        state["curl_optimizer"] = Optimizer(
            {curl_loss: cfg.curl.lr}, kind=learner.optimizer, **optimizer_keys(cfg.curl)
        )
        update_encoder = accelerator.update(
            lambda batch: curl_loss(batch.select("observation")[:, 0]),
            state["curl_optimizer"],
            curl_loss.after_update,
        )

    # Replay, the collector and the run's folder.
    env = env.append_transform(EpisodeStarts())
    buffer, actor = parts.make_buffer(cfg, env), parts.make_actor(cfg, network, env)
    collector = GraphCollector(env, actor, accelerator, cfg.actor.steps_per_turn, cfg.total_frames)
    pace = Pace(cfg.replay.warmup_frames, learner.frames_per_update)
    units = Units(cfg, networks, learner.gamma)
    state |= {"replay": buffer, "loaded": loaded, **units.state}
    agent = functools.partial(make_agent, cfg, device, networks)
    options: Any = {"started": started, "make_agent": agent}
    run = Run(NAME, asdict(cfg), accelerator, networks, state, collector, **options)

    def learn(batch: TensorDictBase) -> Tensor:
        if curl_loss is not None:
            run.log(update_encoder(batch))
        results = update(batch)
        run.log(results)
        run.updates += 1
        if run.updates % learner.target_every == 0:
            target.step()
        return results["td_error"]

    # The loop.
    with run:
        parts.explore(cfg, actor, run.frames, is_trained="q_network" in loaded)
        for rollout in run.unless_solved(collector):
            run.collected(rollout)
            units.update(rollout)
            parts.remember(cfg, run, [buffer], rollout, objective)
            optimizer.decay(parts.lr_factor(cfg, run.frames))
            due = pace.updates_due(buffer.write_count, rollout.numel())
            parts.replay_batches(cfg, [buffer], due, learn)
            parts.explore(cfg, actor, run.frames, is_trained="q_network" in loaded)
            run.tick()
        collector.shutdown()
        return run.finish(agent())


def make_augmentation(cfg: Config) -> Compose:
    """Return what the Q-loss's frames go through. An observation and its successor differ."""
    steps = [
        RandomShift(cfg.augment.max_shift, share_across_keys=False),
        RandomIntensity(cfg.augment.intensity, share_across_keys=False),
    ]
    if cfg.augment.overlay:
        steps.append(RandomOverlay(cfg.augment.overlay, share_across_keys=False))
    return Compose(*steps)


def make_networks(
    cfg: Config, env: EnvBase, *, standardize: bool
) -> tuple[DQNNetworks, CURLLoss | None]:
    """Return the networks, and the contrastive loss if the variant has one."""
    if not has_large_image(env):
        raise SettingError(
            f"{cfg.env.as_typed} has no image of 36 pixels a side or more for curl_dqn to augment: "
            "use the dqn recipe."
        )
    network = parts.make_q_network(cfg, env, standardize=standardize)
    if not VARIANTS[cfg.variant][0]:
        return DQNNetworks({"q_network": network}), None
    loss = CURLLoss(
        network.encoder,
        cast(int, network.encoder.out_features),
        temperature=cfg.curl.temperature,
        key_update_rate=cfg.curl.key_update_rate,
        augment=functools.partial(shift_and_brighten, **asdict(cfg.augment)),
    ).to(env.device)
    return DQNNetworks({"q_network": network, "curl": loss.heads}), loss


def make_agent(cfg: Config, device: torch.device, networks: DQNNetworks | None = None) -> Agent:
    """Return the agent that evaluation plays, on plain frames."""
    env = make_env(cfg, device, for_eval=True)
    networks = networks or make_networks(cfg, env, standardize=False)[0]
    return Agent(QActor(networks.q_network, cfg.eval.epsilon), env, networks, lambda x: x)


if __name__ == "__main__":
    launch(NAME, train)
