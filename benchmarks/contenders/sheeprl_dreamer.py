"""sheeprl's DreamerV3, run by its own command, with our recipe's env, sizes, batch and ratio.

Arguments: turns a burst, the device, whether it compiles, and keys of our recipe.
"""

import os
import sys
import tempfile
from typing import Any

from sheeprl.algos.dreamer_v3 import dreamer_v3
from sheeprl.cli import run

from benchmarks.contenders.meter import Meter
from trl_explore.recipes.cli.launch import load_config
from trl_explore.runs.resources import keep_freed_memory


def main() -> None:
    keep_freed_memory()
    # Its unrolled loops take a quarter of an hour to compile, so it keeps the usual cache.
    os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
    turns, device, compiles, *keys = sys.argv[1:]
    cfg = load_config("curious_dreamer", keys)
    meter, sizes, learner = Meter(int(turns), untimed_turns=2), cfg.model, cfg.learner
    train, updates = meter.timed("update", dreamer_v3.train), 0
    per_turn = round(cfg.env.num_envs * cfg.actor.steps_per_turn / cfg.frames_per_update)

    def counted(*arguments: Any, **options: Any) -> None:
        nonlocal updates
        train(*arguments, **options)
        updates += 1
        if updates % per_turn == 0:
            meter.turn_done()

    world = {
        "recurrent_model.recurrent_state_size": sizes.belief,
        "transition_model.hidden_size": sizes.units,
        "representation_model.hidden_size": sizes.units,
        "stochastic_size": sizes.variables,
        "discrete_size": sizes.classes,
        "reward_model.bins": sizes.bins,
    }
    algorithm = {f"world_model.{key}": value for key, value in world.items()} | {
        "dense_units": sizes.units,
        "mlp_layers": sizes.layers,
        "critic.bins": sizes.bins,
        "horizon": learner.horizon,
        "per_rank_batch_size": cfg.replay.batch_size,
        "per_rank_sequence_length": cfg.replay.length,
        "replay_ratio": 1 / cfg.frames_per_update,
        "learning_starts": cfg.replay.warmup_frames,
        "compile.enabled": compiles,
        "compile.mode": "reduce-overhead" if device == "cuda" else "null",
        **{f"cnn_keys.{part}": "[]" for part in ("encoder", "decoder")},
        **{f"mlp_keys.{part}": "[state]" for part in ("encoder", "decoder")},
    }
    sys.argv[1:] = [
        *("exp=dreamer_v3", "env=gym", f"env.id={cfg.env.id}", f"env.num_envs={cfg.env.num_envs}"),
        *(
            "env.sync_env=true",
            "env.capture_video=false",
            "metric.log_level=0",
            "buffer.memmap=false",
        ),
        *(f"fabric.accelerator={device}", f"num_threads={os.cpu_count()}"),
        *(f"algo.{key}={value}" for key, value in algorithm.items()),
    ]
    dreamer_v3.train = counted
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        run()


if __name__ == "__main__":
    main()
