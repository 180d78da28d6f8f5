"""Run one learning experiment, and write its result file.

python benchmarks/learning.py labyrinth --seed 10 --alone
python benchmarks/learning.py labyrinth --seed 11 12 --bonus none
python benchmarks/learning.py pong --encoder cpc random

The 4x4 labyrinth was tuned on seeds 0 to 9, and the rest on 0 to 2. Report on others.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import yaml

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records
from benchmarks.outside import BENCHMARKS
from benchmarks.racing import CACHES
from trl_explore.runs.folder import read_config
from trl_explore.runs.metrics import read_rows

_ACROBOT = "multitask_dqn env.id=Acrobot-v1 total_frames=2.5e4 score.every=5000"
_TIMED_TASKS = {"hiv": 3000, "windy": 1000, "acrobot": 1000}  # The frames between evaluations.
# Each is a recipe and its overrides. {source} is the newest run of "source" with the same seed.
EXPERIMENTS = {
    "labyrinth": "r2d2_curiosity",
    "labyrinth_5x5": "r2d2_curiosity env.size=5",
    "labyrinth_pixels": "r2d2_curiosity env.pixels=true",
    "labyrinth_encoder": "r2d2_curiosity env.pixels=true",
    "labyrinth_distractor": "r2d2_curiosity env.pixels=true env.distractor=true",
    "labyrinth_ray": "r2d2_curiosity collector=ray",
    "labyrinth_ray_killed": "r2d2_curiosity collector=ray",
    "freeway": "r2d2_curiosity env=atari env.id=Freeway",
    "cartpole": "r2d2_curiosity env=gym env.id=CartPole-v1",
    "social": "ppo_bonus env=social",
    "pong": "representations",
    "boxing": "representations env.id=Boxing",
    "narrow_boxing": "representations env.id=Boxing encoder.size=32 encoder=random",
    "minatar": f"ppo_bonus {BENCHMARKS['minatar'][2]} total_frames=4e5",
    "popgym": f"ppo_bonus {BENCHMARKS['popgym'][2]} total_frames=4e5",
    "dqn_mountaincar": "dqn env.id=MountainCar-v0 bonus=rnd",
    "tutorial": "dqn env.id=MountainCar-v0 bonus=examples.rebuild:Rebuild",
    "sac_mountaincar": "sac_bonus",
    "sac_swingup": "sac_bonus env=dmc env.id=cartpole_swingup_sparse",
    "sac_maze": "sac_bonus --config-dir examples/configs --config-name point_maze",
    "dqn": "dqn",
    "catch": "curl_dqn",
    "backgrounds": "curl_dqn env.backgrounds=2",
    "multitask": "multitask_dqn",
    "separate": "multitask_dqn network.share=false",
    "source": "multitask_dqn env.id=[CartPole-v1,MountainCar-v0] total_frames=1e5 score.every=1e4",
    "acrobot": _ACROBOT,
    "transfer": f"{_ACROBOT} shared.load={{source}}",
    "transfer_frozen": f"{_ACROBOT} shared.load={{source}} shared.frozen_until=1e4",
    **{f"refit_{x}": f"latent_ode env={x} eval.every={n}" for x, n in _TIMED_TASKS.items()},
    **{f"ode_{x}": f"latent_ode env={x} imagine.schedule=after" for x in _TIMED_TASKS},
    **{f"fit_{x}": f"latent_ode env={x} imagine.frames=0 eval.episodes=1" for x in _TIMED_TASKS},
    "cheetah": "latent_ode_mpc",
    "acrobot_swingup": "latent_ode_mpc env=dmc",
    "hopper": "latent_ode_mpc env.id=Hopper",
    "dreamer": "curious_dreamer",
    "swingup": "curious_dreamer env=dmc",
    "changing": "curious_dreamer env=changing",
    "crafter": "curious_dreamer env=crafter",
    "craftax": "curious_dreamer env=craftax",
    "craftax_short": "curious_dreamer env=craftax total_frames=3e5",
    "craftax_ppo": "ppo_bonus env=craftax",
    "plan2explore": "curious_dreamer --config-dir examples/configs --config-name mountain_car",
}
# The key that `--method` sets in a recipe or an experiment, where it is not `bonus`.
METHOD_KEYS = {"representations": "encoder", "curl_dqn": "variant"}
METHOD_KEYS |= {"latent_ode": "model", "latent_ode_mpc": "mode", "curious_dreamer": "replay"}
METHOD_KEYS |= {"labyrinth_encoder": "encoder", "labyrinth_distractor": "encoder"}
METHOD_KEYS |= {"plan2explore": "behaviour"}
_KEPT_COLUMNS = ("score_", "new_object_error", "weights_age", "eval_return", "eval_discounted")
_RUNS = records.ROOT / "runs" / "benchmarks"


def method_key(name: str) -> str:
    return METHOD_KEYS.get(name) or METHOD_KEYS.get(EXPERIMENTS[name].split()[0], "bonus")


def training_curve(folder: Path) -> dict[str, float]:
    """Return the mean return by frame, with reports merged until each has an episode an env.

    Envs reach their time limits together, so a short report may hold only the early successes.
    """
    envs = yaml.safe_load((folder / "config.yaml").read_text())["env"]["num_envs"]
    curve, episodes, total = {}, 0, 0.0
    with (folder / "metrics.csv").open() as file:
        for row in csv.DictReader(file):
            episodes += int(row["episodes"])
            total += int(row["episodes"]) * float(row["episode_return"] or 0)
            if episodes >= envs:
                curve[row["frames"]], episodes, total = total / episodes, 0, 0.0
    return curve


def logged(folder: Path, prefixes: tuple[str, ...]) -> dict[str, dict[str, float]]:
    """Return the columns of ``metrics.csv`` whose names begin so, by frame."""
    columns: dict[str, dict[str, float]] = {}
    with (folder / "metrics.csv").open() as file:
        for row in csv.DictReader(file):
            for name, value in row.items():
                if value and name.startswith(prefixes):
                    columns.setdefault(name, {})[row["frames"]] = float(value)
    return columns


def kill_an_actor(run: subprocess.Popen, folder: Path) -> float:
    """Once half of the frames are reported, kill one of the run's actors. Return that frame."""
    while run.poll() is None:
        time.sleep(1)
        if rows := read_rows(folder / "metrics.csv"):
            frames = rows[-1]["frames"] or 0
            if 2 * frames >= read_config(folder)[1]["total_frames"]:
                children = psutil.Process(run.pid).children(recursive=True)
                next(x for x in children if x.name().startswith("ray::Actor")).kill()
                return frames
    sys.exit("The run ended before an actor could be killed.")


def _with_source(override: str, seed: int) -> str:
    if "{source}" not in override:
        return override
    if not (sources := sorted(_RUNS.glob(f"source_seed{seed}_*"))):
        sys.exit(f"Run `benchmarks/learning.py source --seed {seed}` first.")
    return override.format(source=f"'{sources[-1]}'")


def run(name: str, seed: int, *, method: str | None, alone: bool, cold: bool) -> None:
    recipe, *overrides = EXPERIMENTS[name].split()
    if method is not None:
        key = method_key(name)
        name, overrides = f"{name}_{method}", [*overrides, f"{key}={method}"]
    label = f"{name}_seed{seed}"
    folder = _RUNS / f"{label}_{time.strftime('%Y%m%d_%H%M%S')}"
    command = [sys.executable, "-m", f"trl_explore.recipes.{recipe}"]
    command += [_with_source(override, seed) for override in overrides]
    with tempfile.TemporaryDirectory() as scratch:
        settings = dict.fromkeys(CACHES, scratch) if alone or cold else {}
        settings |= {} if alone else {"OMP_NUM_THREADS": "1"}
        start = time.perf_counter()
        process = subprocess.Popen(
            [*command, f"seed={seed}", f"out='{folder}'"],
            env={**os.environ, **settings},
            cwd=records.ROOT,
        )
        killed_at = kill_an_actor(process, folder) if name.endswith("_killed") else None
        if process.wait():
            sys.exit(f"{label} ended with status {process.returncode}.")
        seconds = time.perf_counter() - start
    figures = {
        "overrides": overrides,
        "seed": seed,
        "process_seconds": seconds if alone or cold else None,
        "shared_machine": not alone,
        **({} if killed_at is None else {"killed_at": killed_at}),
        "summary": json.loads((folder / "summary.json").read_text()),
        "training_return": training_curve(folder),
        **logged(folder, _KEPT_COLUMNS),
    }
    records.save(f"learning/{label}", figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--seed", type=int, nargs="+", default=[3])
    parser.add_argument(
        "--method",
        "--bonus",
        "--encoder",
        nargs="+",
        default=[None],
        help="a bonus, encoder or variant, in place of the default",
    )
    parser.add_argument(
        "--alone",
        action="store_true",
        help="nothing else is running: use all cores, compile from cold, and record the time",
    )
    parser.add_argument(
        "--cold",
        action="store_true",
        help="compile from cold, and record the time on one thread as an upper bound",
    )
    options = parser.parse_args()
    for method in options.method:
        for seed in options.seed:
            run(options.experiment, seed, method=method, alone=options.alone, cold=options.cold)


if __name__ == "__main__":
    main()
