"""Collection on Atari with one actor and with two, and what a frame costs on each side."""

import itertools
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from benchmarks.racing import race
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.common import Training, make_collector, make_learners_env
from trl_explore.recipes.r2d2_curiosity import Agent
from trl_explore.runs.actors.engines import ray_session
from trl_explore.runs.actors.worker import pack_weights

_ENVS_EACH, _TURNS, _BURSTS = 16, 30, 5
_ATARI = ["env=atari", "total_frames=1e8"]


def _burst(pool: Any, rollouts: Iterator) -> dict[str, float]:
    for _ in range(4):  # These were queued while the others ran.
        rollout = next(rollouts)
    start, cpu, busy = time.perf_counter(), time.process_time(), 0.0
    for _ in itertools.islice(rollouts, _TURNS):
        busy += pool.figures["actor_seconds"].item()
    frames = _TURNS * rollout.numel()
    return {
        "frames_per_second": frames / (time.perf_counter() - start),
        "actor_ms_a_turn": 1e3 * busy / _TURNS,
        "learner_cpu_ms_a_turn": 1e3 * (time.process_time() - cpu) / _TURNS,
        "frames_per_turn": rollout.numel(),
        "rollout_bytes": sum(x.nbytes for x in rollout.values(True, True)),
    }


def measure(device: str) -> dict[str, Any]:
    """Collection alone on Freeway, where each actor takes 4 steps of 16 games in an iteration.

    It gets new weights each time, and shares the cores with the learner. A learner keeps about `A /
    (U + R + c B)` actors busy. Those estimates ignore the network's speed, and any saving from
    larger batches of envs or from sending the same weights to many actors.
    """
    learner = ["ours", "16", "r2d2_curiosity", f"device={device}", *_ATARI]
    learner += [
        "replay.warmup_frames=2000",
        "bonus.pretrain_updates=0",
        "encoder.pretrain_updates=0",
    ]
    update = race({"learner": learner}, bursts=3)["learner"]["ms"]
    pools, figures = {}, {}
    with ray_session(None, 3), ExitStack() as stack:
        for engine, actors in itertools.product(("process", "ray"), (1, 2)):
            keys = [f"collector={engine}", f"collector.actors={actors}", "threads=1", "device=cpu"]
            keys.append(f"env.num_envs={actors * _ENVS_EACH}")
            run = Training(cfg := load_config("r2d2_curiosity", [*_ATARI, *keys]))
            agent = Agent(cfg, env := make_learners_env(Agent, cfg, run.device))
            pool = make_collector(run, agent, agent.acting(env, run.accelerator))
            stack.callback(pool.shutdown)
            pools[f"{engine}, {actors}"] = (pool, rollouts := iter(pool))
            next(rollouts)
        bursts = [{name: _burst(*x) for name, x in pools.items()} for _ in range(_BURSTS)]
    for name in pools:
        figures[name] = {
            key: statistics.median(x[name][key] for x in bursts) for key in bursts[0][name]
        }
    return {
        "pools": figures,
        "weights_bytes": len(pack_weights(pool._shared)),
        # All but collecting, for one actor's turn: its updates, and replay.
        "learner_ms_a_turn": update["turn"] - update["collect"],
        "update_ms_a_turn": update["update"],
    }
