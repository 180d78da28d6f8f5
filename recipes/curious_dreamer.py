"""DreamerV3 with Curious Replay and Plan2Explore (Hafner et al. 2023; Kauvar et al. 2023).

python recipes/curious_dreamer.py                                  # CartPole-v1
python recipes/curious_dreamer.py replay=uniform                   # its control
python recipes/curious_dreamer.py env=changing                     # a new object appears
python recipes/curious_dreamer.py env=dmc behaviour=plan2explore explore.until=2e4
python recipes/curious_dreamer.py preset=paper                     # Crafter, for a GPU
"""

from trl_explore.recipes.cli import before_torch  # noqa: F401  # isort: skip

import functools
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tensordict import TensorDict, TensorDictBase

from trl_explore.envs import CrafterScore
from trl_explore.modules import DreamerActor
from trl_explore.objectives import EnsembleLoss
from trl_explore.recipes.cli.launch import launch
from trl_explore.recipes.configs.curious_dreamer.schema import DreamerConfig as Config
from trl_explore.recipes.parts import dreamer as parts
from trl_explore.recipes.parts.bonuses import make_mix
from trl_explore.recipes.parts.dreamer import make_agent
from trl_explore.recipes.parts.setup import set_up
from trl_explore.recipes.parts.units import Units
from trl_explore.recipes.parts.warm_start import init_networks
from trl_explore.runs import LeanCollector, Optimizer, Pace, Run, ramp
from trl_explore.transforms import AgentMemory

NAME = "curious_dreamer"


def train(cfg: Config) -> dict[str, Any]:
    started, accelerator = time.perf_counter(), set_up(cfg)
    learner, device = cfg.learner, accelerator.device

    # The env and the networks.
    env, keys = parts.make_dreamer_env(cfg, device)
    networks = parts.make_networks(cfg, env, keys)
    if cfg.model.standardize:
        parts.standardize_vectors(networks.world, env)
    loaded, world = init_networks(cfg, networks), networks.world
    env = env.append_transform(AgentMemory(world.sizes.state))

    # The losses: the model's on replay, and then each behaviour's in imagination.
    model_loss, mix = parts.make_model_loss(cfg, networks), make_mix(cfg, [], networks).to(device)
    behaviour_losses = parts.make_behaviour_losses(cfg, networks)
    ensemble_loss = EnsembleLoss(networks.ensemble) if "ensemble" in networks else None

    def model_objective(batch: TensorDictBase) -> TensorDictBase:
        return model_loss(mix(batch)).update(batch.select("step_loss", "is_trained", "posterior"))

    def behaviour_objective(batch: TensorDictBase) -> TensorDictBase:
        results = TensorDict() if ensemble_loss is None else ensemble_loss(batch)
        for suffix, loss in behaviour_losses.items():
            results.update({name + suffix: value for name, value in loss(batch).items()})
        return results

    def move_slow_critics() -> None:
        for loss in behaviour_losses.values():
            loss.after_update()

    optimizers = {
        "model_optimizer": Optimizer({world: learner.model_lr}, eps=1e-8, max_grad_norm=1000),
        "behaviour_optimizer": Optimizer(
            parts.behaviour_rates(cfg, networks), eps=1e-5, max_grad_norm=100
        ),
    }
    update_model = accelerator.update(model_objective, optimizers["model_optimizer"])
    update_behaviours = accelerator.update(
        behaviour_objective, optimizers["behaviour_optimizer"], move_slow_critics
    )

    # Acting. Even a random step goes through an actor, which keeps the state up to date.
    actors = {
        x: accelerator.policy(DreamerActor(world, getattr(networks, x)))
        for x in ("task", "explorer")
        if x in networks
    }
    acting, at_random = actors["task"], True

    def choose_actor() -> None:
        nonlocal acting, at_random
        explores = cfg.behaviour != "greedy" and not 0 < cfg.explore.until <= run.frames
        is_warming_up = run.frames < cfg.replay.warmup_frames and "task" not in loaded
        acting = actors["explorer" if explores and "explorer" in actors else "task"]
        at_random = is_warming_up or (explores and cfg.behaviour == "random")

    def act(step: TensorDictBase) -> TensorDictBase:
        step = acting(step)
        return env.rand_action(step) if at_random else step

    # Replay, the collector and the run's folder.
    buffer, pace = (
        parts.make_buffer(cfg, env, keys),
        Pace(cfg.replay.warmup_frames, cfg.frames_per_update),
    )
    collector = LeanCollector(env, act, cfg.actor.steps_per_turn, cfg.total_frames)
    units = Units(cfg, networks, gamma=0)  # The critic has its own scale for returns.
    state: dict[str, Any] = {**optimizers, "replay": buffer, "loaded": loaded, **units.state}
    if cfg.env.name == "crafter":
        state["achievements"] = CrafterScore(env.achievement_names)
    agent = functools.partial(make_agent, cfg, device, networks)
    options: Any = {"started": started, "make_agent": agent}
    run = Run(NAME, asdict(cfg), accelerator, networks, state, collector, **options)

    def learn() -> None:
        batch = buffer.sample()
        run.log(results := update_model(batch))
        buffer.visit_steps(batch, results["step_loss"], results["is_trained"])
        run.log(update_behaviours(results.select("posterior")))
        run.updates += 1

    def assess(folder: Path) -> dict[str, Any]:
        parts.save_open_loop(world, buffer, folder)
        return state["achievements"].figures() if "achievements" in state else {}

    # The loop.
    with run:
        choose_actor()
        for rollout in run.unless_solved(collector):
            run.collected(rollout)
            units.update(rollout)
            buffer.extend(rollout)
            for optimizer in optimizers.values():
                optimizer.decay(ramp(1, learner.final_lr_factor, run.fraction_done))
            for _ in range(pace.updates_due(buffer.write_count, rollout.numel())):
                learn()
            if "achievements" in state:
                state["achievements"].add(rollout)
            if cfg.env.name == "changing" and run.just_passed_every(cfg.report_every):
                run.log(parts.new_object_error(world))
            choose_actor()
            run.tick()
        collector.shutdown()
        return run.finish(agent(), assess)


if __name__ == "__main__":
    launch(NAME, train)
