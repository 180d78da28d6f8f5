"""A recipe, with a stopwatch around its stages. Arguments: turns a burst, recipe, overrides.

With the word `returns` or `successes` among the overrides, it also reports a score.
"""

import ctypes
import sys
import tempfile
from typing import Any

import torch
from torchrl.data import ReplayBuffer

from benchmarks.contenders.meter import Meter
from trl_explore.data import SequenceReplayBuffer
from trl_explore.data.window_sampler import CuriousWindowSampler
from trl_explore.modules._kernels import cpp
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.cli.scripts import recipe_named
from trl_explore.runs import Accelerator, GraphReplay, Run
from trl_explore.runs.collecting import LeanCollector
from trl_explore.runs.compile._traced import program
from trl_explore.runs.metrics import EpisodeTally, reward_and_end
from trl_explore.transforms import IntrinsicReward

_STAGES = {
    "bonus": (IntrinsicReward, ["follow", "_step"]),
    "replay": (
        SequenceReplayBuffer,
        ["extend", "sample", "sample_pairs", "update_priority", "__getitem__"],
    ),
    "sampler": (CuriousWindowSampler, ["sample", "update_priority", "follow"]),
}

_STOPWATCH = """
#include <chrono>
#include <cstdint>
using I = int64_t;
extern "C" {
double seconds;
void (*multiply)(int, I, I, I, I, I, I, I, I, I, I, void*, void*, void*);
void timed(int threads, I a, I b, I c, I d, I e, I f, I g, I h, I i, I j,
           void* x, void* y, void* z) {
  const auto start = std::chrono::steady_clock::now();
  multiply(threads, a, b, c, d, e, f, g, h, i, j, x, y, z);
  seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}
}
"""


def time_kernels(meter: Meter) -> ctypes.c_double:
    """Time our C++ loops. Return the seconds in the tracer's products, which C++ itself calls."""
    meter.time_method(cpp, "call", "kernels")
    watch = cpp.load("stopwatch", _STOPWATCH, [], ["-O2"])
    product = ctypes.cast(program._product(), ctypes.c_void_p)
    ctypes.c_void_p.in_dll(watch, "multiply").value = product.value
    program._product = lambda: watch.timed  # type: ignore[assignment]
    return ctypes.c_double.in_dll(watch, "seconds")


def keep_score(meter: Meter, *, counts_successes: bool) -> None:
    def collected(run: Run, rollout: Any) -> None:
        stock(run, rollout)
        returns = tally.add(*reward_and_end(rollout))[0]
        meter.returns.extend((returns > 0 if counts_successes else returns).tolist())

    tally, stock, Run.collected = EpisodeTally(), Run.collected, collected  # type: ignore[method-assign,assignment]


def time_collectors(meter: Meter) -> None:
    """An env that steps inside the graph is no simulator: all of its time counts as overhead."""

    def make(collector: Any, env: Any, *arguments: Any) -> None:
        simulators = getattr(env, "base_env", env)
        for method in () if getattr(simulators, "steps_in_a_graph", False) else ("_step", "_reset"):
            meter.time_method(simulators, method, "simulator")
        stock(collector, env, *arguments)
        meter.time_method(collector, "rollout", "collect")

    stock, LeanCollector.__init__ = LeanCollector.__init__, make  # type: ignore[method-assign,assignment]


def count_turns(meter: Meter, products: ctypes.c_double) -> None:
    """End a turn at each tick, and each step of a stage, of a recipe that has begun to learn."""

    def end_turn(run: Run) -> None:
        if run.updates:
            accelerator = run.accelerator
            meter.stages["kernels"] += products.value
            products.value = 0
            meter.turn_done(
                compile_seconds=accelerator.compile_seconds, recompiles=accelerator.recompiles
            )

    def tick(run: Run) -> None:
        stock_tick(run)
        end_turn(run)

    def stage(run: Run, *arguments: Any) -> Any:
        for step in stock_stage(run, *arguments):
            yield step
            end_turn(run)

    stock_tick, stock_stage = Run.tick, Run.stage
    Run.tick, Run.stage = tick, stage  # type: ignore[method-assign,assignment]


def warm_up_on_one_thread() -> None:
    """Others may be starting too, and threads that share a core spin while they wait."""

    def make_update(*arguments: Any, **options: Any) -> Any:
        update = stock(*arguments, **options)

        def with_all_threads(batch: Any) -> Any:
            if torch.get_num_threads() < threads:
                torch.set_num_threads(threads)
            return update(batch)

        return with_all_threads

    threads, stock, Accelerator.update = torch.get_num_threads(), Accelerator.update, make_update  # type: ignore[method-assign]
    torch.set_num_threads(1)


def main() -> None:
    turns, recipe, *overrides = sys.argv[1:]
    meter = Meter(int(turns), untimed_turns=2)
    for stage, (owner, methods) in _STAGES.items():
        for method in methods:
            meter.time_method(owner, method, stage)
    for method in ("extend", "prioritize"):
        meter.time_method(GraphReplay, method, "replay")
    if recipe == "sac_bonus":
        for method in ("extend", "sample"):
            meter.time_method(ReplayBuffer, method, "replay")
    meter.time_product(Accelerator, "policy", "policy")
    meter.time_product(Accelerator, "update", "update")
    time_collectors(meter)
    if scores := {"returns", "successes"}.intersection(overrides):
        overrides = [key for key in overrides if key not in scores]
        keep_score(meter, counts_successes="successes" in scores)
    count_turns(meter, ctypes.c_double() if scores else time_kernels(meter))
    if not any(key.startswith("threads=") for key in overrides):
        warm_up_on_one_thread()
    with tempfile.TemporaryDirectory() as folder:
        keys = [f"out={folder}", "checkpoint_every=1e8", *overrides]
        recipe_named(recipe).train(load_config(recipe, keys))


if __name__ == "__main__":
    main()
