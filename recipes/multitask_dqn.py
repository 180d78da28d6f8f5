"""One DQN for several tasks, with shared hidden layers (D'Eramo et al., ICLR 2020).

python recipes/multitask_dqn.py                        # CartPole, Acrobot and MountainCar
python recipes/multitask_dqn.py network.share=false    # its control
python recipes/multitask_dqn.py env=atari "env.id=[Pong,Freeway]"

python recipes/multitask_dqn.py "env.id=[CartPole-v1,MountainCar-v0]" out=runs/two
python recipes/multitask_dqn.py env.id=Acrobot-v1 shared.load=runs/two shared.frozen_until=1e4
"""

from trl_explore.recipes.cli import before_torch  # noqa: F401  # isort: skip

import functools
import time
from dataclasses import asdict
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_explore.recipes.cli.launch import launch
from trl_explore.recipes.configs.multitask_dqn.schema import MultiTaskConfig as Config
from trl_explore.recipes.parts import dqn as parts
from trl_explore.recipes.parts.bonuses import make_mix
from trl_explore.recipes.parts.multitask import (
    discounts,
    load_shared,
    make_agent,
    make_networks,
    make_tasks,
    score_tasks,
)
from trl_explore.recipes.parts.setup import set_up
from trl_explore.recipes.parts.units import Units
from trl_explore.recipes.parts.warm_start import init_networks
from trl_explore.runs import LeanCollector, Pace, Polyak, Run, StateGroup
from trl_explore.transforms import EpisodeStarts

NAME = "multitask_dqn"


def train(cfg: Config) -> dict[str, Any]:
    started, accelerator = time.perf_counter(), set_up(cfg)
    learner, device, count = cfg.learner, accelerator.device, cfg.num_tasks
    tasks = [cfg.task(place) for place in range(count)]

    # The envs and the networks. In the envs and in a batch, the rows are the tasks in turn.
    env = make_tasks(cfg, device)
    networks = make_networks(cfg, env)
    loaded, network = init_networks(cfg, networks), networks.q_network
    load_shared(cfg, networks)

    # The loss.
    q_loss, mix = parts.make_q_loss(cfg, network, gamma=1.0), make_mix(cfg, [], networks).to(device)
    gamma = discounts(cfg, count, device)

    def objective(batch: TensorDictBase) -> TensorDictBase:
        batch["gamma"] = gamma.repeat(len(batch) // count).unsqueeze(1).expand(batch.shape)
        return q_loss(mix(batch)).set("td_error", batch["td_error"][:, 0])

    private = nn.ModuleList([network.inputs, network.heads])
    blocks = [private, network.shared] if cfg.network.share else [private]
    optimizer = parts.make_optimizer(cfg, dict.fromkeys(blocks, learner.lr))
    update, target = accelerator.update(objective, optimizer), Polyak(q_loss, learner.tau)

    # Each task's replay, the collector and the run's folder.
    env = env.append_transform(EpisodeStarts())
    buffers = [parts.make_buffer(cfg, env, stratified=cfg.replay.alpha > 0) for _ in tasks]
    actor = parts.make_actor(cfg, network, env)
    collector = LeanCollector(
        env, accelerator.policy(actor), cfg.actor.steps_per_turn, cfg.total_frames
    )
    pace = Pace(cfg.replay.warmup_frames, learner.frames_per_update)
    best_score = torch.tensor(-torch.inf, dtype=torch.float64)
    state = {"optimizer": optimizer, "target_network": q_loss.target_value_network_params}
    state |= {"replay": StateGroup(buffers), "best_score": best_score, "loaded": loaded}
    units = Units(cfg, networks, gamma.max().item(), count)
    state |= units.state
    agent = functools.partial(make_agent, cfg, device, networks)
    options: Any = {"started": started, "make_agent": agent}
    run = Run(NAME, asdict(cfg), accelerator, networks, state, collector, **options)

    def explore() -> None:
        for place, task in enumerate(tasks):
            own = slice(place, None, count)
            parts.explore(
                task, actor, run.frames // count, is_trained="q_network" in loaded, envs=own
            )

    def learn(batch: TensorDictBase) -> Tensor:
        results = update(batch)
        run.log(results)
        run.updates += 1
        if run.updates % learner.target_every == 0:
            target.step()
        return results["td_error"]

    def score() -> None:
        scores = score_tasks(cfg, device, networks)
        run.log(scores)
        if (total := sum(scores.values())) > best_score:
            best_score.fill_(total)
            keep_shared_block()

    def keep_shared_block() -> None:
        if cfg.network.share:
            networks.best_shared.load_state_dict(network.shared.state_dict())

    # The loop.
    with run:
        explore()
        for rollout in run.unless_solved(collector):
            is_frozen = run.frames < cfg.shared.frozen_until
            run.collected(rollout)
            units.update(rollout)
            parts.remember(cfg, run, buffers, rollout, objective)
            frozen = network.shared if is_frozen else None
            optimizer.decay(parts.lr_factor(cfg, run.frames), frozen=frozen)
            due = pace.updates_due(buffers[0].write_count, rollout.numel() // count)
            parts.replay_batches(cfg, buffers, due, learn)
            if run.just_passed_every(cfg.score.every) or run.fraction_done == 1:
                score()
            elif best_score == -torch.inf:  # Until the first score, the newest is the best.
                keep_shared_block()
            explore()
            run.tick()
        collector.shutdown()
        return run.finish(agent())


if __name__ == "__main__":
    launch(NAME, train)
