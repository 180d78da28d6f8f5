"""A recipe, with a stopwatch around its stages. Arguments: turns a burst, recipe, overrides."""

import sys
import tempfile

from torchrl.collectors import Collector
from trl_explore.recipes.catalog import recipe_module
from trl_explore.recipes.launch import load_config

from benchmarks.contenders.meter import Meter
from trl_explore.data import SequenceReplayBuffer
from trl_explore.data.window_sampler import CuriousWindowSampler
from trl_explore.runs import Accelerator
from trl_explore.transforms import IntrinsicReward


def main() -> None:
    turns, recipe, *overrides = sys.argv[1:]
    meter = Meter(int(turns), untimed_turns=2)
    meter.time_method(Collector, "rollout", "collect")
    meter.time_method(IntrinsicReward, "follow", "bonus")
    for method in ("extend", "sample", "update_priority"):
        meter.time_method(SequenceReplayBuffer, method, "replay")
    for method in ("sample", "update_priority", "follow"):
        meter.time_method(CuriousWindowSampler, method, "sampler")
    meter.time_product(Accelerator, "update", "update")
    meter.count_turns_of_runs()
    with tempfile.TemporaryDirectory() as folder:
        recipe_module(recipe).train(load_config(recipe, [f"out={folder}", *overrides]))


if __name__ == "__main__":
    main()
