"""How fast ``ppo_bonus`` trains on outside benchmarks, beside each one's simulator.

python benchmarks/outside.py                # all of them, in about a quarter of an hour
python benchmarks/outside.py minihack craftax

Each runs on one thread with its defaults. The figures are from the second half of the run, when
compiling is over. The simulator's time is that of its own ``step`` and ``reset`` in that half.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records
from benchmarks.learning_tables import runs_of, scores

# Each has a title, the frames that are run, and its overrides.
BENCHMARKS = {
    "minihack": ("MiniHack Room-Random-15x15", 150_000, "env=minihack"),
    "craftax": ("Craftax-Classic, symbolic", 100_000, "env=craftax"),
    "minatar": ("MinAtar Breakout", 300_000, "env=gym env.id=MinAtar/Breakout-v1"),
    "popgym": ("POPGym RepeatPreviousEasy", 300_000, "env=gym env.id=popgym-RepeatPreviousEasy-v0"),
    "procgen": ("Procgen maze", 40_000, "env=envpool env.id=MazeEasy-v0"),
    "vizdoom": (
        "ViZDoom MyWayHome",
        30_000,
        "env=gym env.id=VizdoomMyWayHome-v1 env.resize=60x80",
    ),
}
LEARNED = ("minatar", "popgym")  # Experiments of `learning.py`.
_RANDOM_EPISODES = 512


def measure(name: str) -> dict[str, Any]:
    from trl_explore.recipes.cli.launch import load_config
    from trl_explore.recipes.cli.scripts import recipe_named
    from trl_explore.runs import Run, evaluate

    marks: list[tuple[int, float, float, int]] = []
    simulating = 0.0

    def timed(method: Callable) -> Callable:
        @functools.wraps(method)
        def call(*arguments: Any, **options: Any) -> Any:
            nonlocal simulating
            start = time.perf_counter()
            result = method(*arguments, **options)
            simulating += time.perf_counter() - start
            return result

        return call

    def tick(run: Any, tick: Callable = Run.tick) -> None:
        if not marks:
            copies = run._collector.env.simulators
            own = [x.unwrapped for x in getattr(copies, "copies", ())] or [copies.vector_env]
            for env in own:
                env.step, env.reset = timed(env.step), timed(env.reset)
        marks.append((run.frames, time.perf_counter(), simulating, run.accelerator.graphs))
        tick(run)

    _, frames, overrides = BENCHMARKS[name]
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Run, "tick", tick):
        os.chdir(folder)
        keys = [f"total_frames={frames}", "threads=1", "device=cpu", "eval.episodes=1", "out=run"]
        recipe, config = (
            recipe_named("ppo_bonus"),
            load_config("ppo_bonus", [*overrides.split(), *keys]),
        )
        with mock.patch("trl_explore.runs.episodes._MOST_STEPS_DRAWN", 1):
            recipe.train(config)
        os.chdir(records.ROOT)
    halves = zip(marks[len(marks) // 2], marks[-1], strict=True)
    counted, seconds, in_simulator, graphs = (last - first for first, last in halves)
    if graphs:
        sys.exit(f"{name} was still compiling in its second half. Run it again, with a warm cache.")
    figures = {
        "frames_per_second": counted / seconds,
        "simulator_per_second": counted / in_simulator,
    }
    if name in LEARNED:
        config.eval.episodes = _RANDOM_EPISODES
        env = recipe.agent.make_env(config, torch.device("cpu"), "evaluation")
        played = evaluate(env, env.rand_action, _RANDOM_EPISODES, record=False)
        figures["random_return"] = played.returns.mean().item()
    return figures


def outside_speed() -> str:
    rows = []
    for name, (title, _, _) in BENCHMARKS.items():
        result = records.load(f"outside/{name}")
        ours, its = result["frames_per_second"], result["simulator_per_second"]
        rows.append(
            [
                title,
                f"{float(f'{ours:.2g}'):,.0f}",
                f"{float(f'{its:.2g}'):,.0f}",
                f"{ours / its:.0%}",
            ]
        )
    header = ["benchmark", "training, frames/s", "its simulator, frames/s", "the simulator's share"]
    return records.markdown(header, rows)


def outside_returns() -> str:
    rows = [
        [
            BENCHMARKS[name][0],
            ", ".join({f"{x['summary']['frames'] / 1e6:.1f}M" for x in runs_of(name)}),
            scores(runs_of(name), "eval_return_mean", 2),
            f"{records.load(f'outside/{name}')['random_return']:.2f}",
        ]
        for name in LEARNED
    ]
    return records.markdown(["benchmark", "frames", "return", "random play"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}")
    names = parser.parse_args().names or list(BENCHMARKS)
    if len(names) == 1:
        if hasattr(os, "sched_setaffinity"):  # JAX and ViZDoom would use the other cores.
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        records.save(f"outside/{names[0]}", figures := measure(names[0]))
        print(names[0], {key: round(value, 2) for key, value in figures.items()})
    for name in names if len(names) > 1 else ():
        subprocess.run([sys.executable, __file__, name], check=True)
