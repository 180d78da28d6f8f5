"""The PPO recipe, with a stopwatch around its stages. Arguments: turns a burst, overrides."""

import sys
import tempfile

from torchrl.collectors import Collector
from trl_explore.recipes import ppo_bonus
from trl_explore.recipes.launch import load_config

from benchmarks.contenders.meter import Meter
from trl_explore.runs import Accelerator
from trl_explore.transforms import IntrinsicReward


def main() -> None:
    meter = Meter(int(sys.argv[1]), untimed_turns=2)
    meter.time_method(Collector, "rollout", "collect")
    meter.time_method(IntrinsicReward, "follow", "bonus")
    meter.time_product(Accelerator, "update", "update")
    meter.count_turns_of_runs()
    with tempfile.TemporaryDirectory() as folder:
        ppo_bonus.train(load_config("ppo_bonus", [f"out={folder}", *sys.argv[2:]]))


if __name__ == "__main__":
    main()
