"""The recipe itself, with a stopwatch around its stages. Arguments: turns a burst, overrides."""

import sys
import tempfile
from typing import Any

from torchrl.collectors import Collector
from trl_explore.recipes import r2d2_curiosity
from trl_explore.recipes.launch import load_config

from benchmarks.contenders.meter import Meter
from trl_explore.data import SequenceReplayBuffer
from trl_explore.runs import Accelerator, Run
from trl_explore.transforms import IntrinsicReward


def main() -> None:
    meter = Meter(int(sys.argv[1]))

    def time_method(owner: type, name: str, stage: str) -> None:
        setattr(owner, name, meter.timed(stage, getattr(owner, name)))

    def time_product(owner: type, name: str, stage: str) -> None:
        make = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: meter.timed(stage, make(*args, **kwargs)))

    def end_turn(run: Any) -> None:
        tick(run)
        if run.updates:
            meter.turn_done(compile_seconds=run.accelerator.compile_seconds)

    time_method(Collector, "rollout", "collect")
    time_product(Accelerator, "policy", "policy")
    time_method(IntrinsicReward, "_step", "bonus")
    time_product(Accelerator, "update", "update")
    for name in ("extend", "sample", "sample_pairs", "update_priority", "__getitem__"):
        time_method(SequenceReplayBuffer, name, "replay")
    tick, Run.tick = Run.tick, end_turn  # type: ignore[method-assign,assignment]

    with tempfile.TemporaryDirectory() as folder:
        untrained = ["bonus.pretrain_updates=0", "encoder.pretrain_updates=0", f"out={folder}"]
        r2d2_curiosity.train(load_config("r2d2_curiosity", [*untrained, *sys.argv[2:]]))


if __name__ == "__main__":
    main()
