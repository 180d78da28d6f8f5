"""The R2D2 recipe, with a stopwatch around its stages. Arguments: turns a burst, overrides."""

import sys
import tempfile

from torchrl.collectors import Collector
from trl_explore.recipes import r2d2_curiosity
from trl_explore.recipes.launch import load_config

from benchmarks.contenders.meter import Meter
from trl_explore.data import SequenceReplayBuffer
from trl_explore.runs import Accelerator
from trl_explore.transforms import IntrinsicReward


def main() -> None:
    meter = Meter(int(sys.argv[1]))
    meter.time_method(Collector, "rollout", "collect")
    meter.time_product(Accelerator, "policy", "policy")
    meter.time_method(IntrinsicReward, "_step", "bonus")
    meter.time_product(Accelerator, "update", "update")
    for name in ("extend", "sample", "sample_pairs", "update_priority", "__getitem__"):
        meter.time_method(SequenceReplayBuffer, name, "replay")
    meter.count_turns_of_runs()

    with tempfile.TemporaryDirectory() as folder:
        untrained = ["bonus.pretrain_updates=0", "encoder.pretrain_updates=0", f"out={folder}"]
        r2d2_curiosity.train(load_config("r2d2_curiosity", [*untrained, *sys.argv[2:]]))


if __name__ == "__main__":
    main()
