"""A recipe, with a stopwatch around its stages. Arguments: turns a burst, recipe, overrides."""

import sys
import tempfile
from typing import Any

import torch
from torchrl.data import ReplayBuffer

from benchmarks.contenders.meter import Meter
from trl_explore.data import SequenceReplayBuffer
from trl_explore.data.window_sampler import CuriousWindowSampler
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.cli.scripts import recipe_named
from trl_explore.runs import Accelerator, GraphReplay, Run
from trl_explore.runs.collecting import LeanCollector
from trl_explore.transforms import IntrinsicReward

_STAGES = {
    "bonus": (IntrinsicReward, ["follow", "_step"]),
    "replay": (
        SequenceReplayBuffer,
        ["extend", "sample", "sample_pairs", "update_priority", "__getitem__"],
    ),
    "sampler": (CuriousWindowSampler, ["sample", "update_priority", "follow"]),
}


def time_collectors(meter: Meter) -> None:
    """An env that steps inside the graph is no simulator: all of its time counts as overhead."""

    def make(collector: Any, env: Any, *arguments: Any) -> None:
        simulators = getattr(env, "base_env", env)
        for method in () if getattr(simulators, "steps_in_a_graph", False) else ("_step", "_reset"):
            meter.time_method(simulators, method, "simulator")
        stock(collector, env, *arguments)
        meter.time_method(collector, "rollout", "collect")

    stock, LeanCollector.__init__ = LeanCollector.__init__, make  # type: ignore[method-assign,assignment]


def count_turns(meter: Meter) -> None:
    """End a turn at each tick, and each step of a stage, of a recipe that has begun to learn."""

    def end_turn(run: Run) -> None:
        if run.updates:
            accelerator = run.accelerator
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
    count_turns(meter)
    if not any(key.startswith("threads=") for key in overrides):
        warm_up_on_one_thread()
    with tempfile.TemporaryDirectory() as folder:
        keys = [f"out={folder}", "checkpoint_every=1e8", *overrides]
        recipe_named(recipe).train(load_config(recipe, keys))


if __name__ == "__main__":
    main()
