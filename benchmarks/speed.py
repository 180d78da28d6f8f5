"""Measure speed, alone on the machine, and write `benchmarks/results/speed_<device>/`.

python benchmarks/speed.py [--quick | --recorded] [PART ...]

Races against other libraries need `make peers`.
"""

import argparse
import functools
import inspect
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import (
    actors,
    encoder_speed,
    everything,
    fast_trainers,
    micro,
    minigrid_speed,
    ode_speed,
    records,
    saving,
    speed_tables,
)
from benchmarks.contenders import rllte_bonuses
from benchmarks.racing import our_modes, race, sac_settings
from trl_explore.runs.resources import keep_freed_memory

_SB3_SIZES = ["network.hidden_sizes=[256,256]", "replay.batch_size=256"]
_BATCHED_CARTPOLE = ["env=torchrl", "env.id=examples.batched_cartpole:CartPole"]
_BATCHED_CARTPOLE += ["env.in_graph=true", "env.max_steps=500"]
_PUBLISHED = ["preset=paper", "bonus.pretrain_updates=0", "encoder.pretrain_updates=0"]
_PUBLISHED.append("bonus.whole_windows=false")  # As in the other contenders.


def labyrinth(device: str) -> dict[str, Any]:
    """One turn is 32 frames and one update on 32 windows of 48 steps, at the published setting.

    "Plain" is a loop around `nn.GRU`, which does not reset at all, and "stock" is made of TorchRL's
    parts. Both have our env, fused Adam and our allocator setting. No contender trains the
    predictor on the burn-in. Replay is about a fifth full, which favours `SliceSampler`.
    """
    contenders = our_modes(25, device, "r2d2_curiosity", _PUBLISHED) | {
        "plain": ["plain", "25", device],
        "plain compiled": ["plain", "25", device, "loss", "act", "score"],
    }
    for backend in ("pad", "scan", *(["triton"] if device == "cuda" else [])):
        contenders[f"stock {backend}"] = ["stock", "25", device, backend]
        contenders[f"stock {backend} compiled"] = ["stock", "25", device, backend, "loss", "act"]
    return {"frames_per_turn": 32, "contenders": race(contenders, bursts=9)}


def atari(device: str) -> dict[str, Any]:
    """One turn is 128 frames of Freeway and one update with its encoder update, as published.

    Replay is smaller than published. Uniform draws keep the scoring of new windows, which comes
    only every 80 turns, out of the figures.
    """
    small = ["env=atari", "replay.capacity=3e4", "replay.warmup_frames=16000", "replay.alpha=0"]
    contenders = our_modes(2, device, "r2d2_curiosity", [*_PUBLISHED, *small])
    return {"frames_per_turn": 128, "contenders": race(contenders, bursts=3)}


def ppo(device: str) -> dict[str, Any]:
    """One turn is 128 steps of 32 DoorKey-8x8 envs, and 4 epochs of 8 minibatches.

    The peer has our encoder, widths, fused Adam and allocator setting, and steps EnvPool. While no
    episode starts inside a batch, it can use one fused LSTM call, so the last rows end episodes
    after 20 steps.
    """
    ours = ["ours", "2", "ppo_bonus", f"device={device}", "total_frames=1e8"]
    contenders = {
        "eager": [*ours, "bonus=none", "compile=false"],
        "compiled": [*ours, "bonus=none"],
        "compiled, on EnvPool": [*ours, "bonus=none", "env.backend=envpool"],  # As the peer is.
        "compiled, with the default bonus": ours,
        "sb3-contrib": ["sb3_ppo", "2", device],
        # About as long as a trained agent's.
        "compiled, 20-step episodes": [*ours, "bonus=none", "env.max_steps=20"],
        "sb3-contrib, 20-step episodes": ["sb3_ppo", "2", device, "env.max_steps=20"],
    }
    return {"frames_per_turn": 4096, "contenders": race(contenders, bursts=11)}


def dqn(device: str) -> dict[str, Any]:
    """One turn is 8 steps of 16 CartPoles, and 16 updates on 64 transitions."""
    ours = ["ours", "30", "dqn", f"device={device}", "total_frames=1e8"]
    contenders = {
        "eager, uniform": [*ours, "replay.alpha=0", "compile=false"],
        "compiled, uniform": [*ours, "replay.alpha=0"],
        "compiled, prioritized": ours,
        "compiled, uniform, env in the graph": [*ours, "replay.alpha=0", *_BATCHED_CARTPOLE],
        "stable-baselines3": ["sb3_dqn", "30", device],
    }
    if device == "cpu":  # `make peers` installs JAX without CUDA.
        contenders["rejax"] = ["rejax_dqn", "30"]
    return {"frames_per_turn": 128, "contenders": race(contenders, bursts=21)}


def sac(device: str) -> dict[str, Any]:
    """One turn is the SAC default: 64 frames of MountainCarContinuous and their updates."""
    ours, contenders = ["ours", "4", "sac_bonus", f"device={device}", "total_frames=1e8"], {}
    for suffix, sizes in (("", []), (", wide", _SB3_SIZES)):
        contenders[f"compiled{suffix}"] = [*ours, "bonus=none", *sizes]
        peer = ["sb3_sac", "4", sac_settings(sizes)]
        contenders[f"stable-baselines3{suffix}"] = [*peer, "stable_baselines3", device]
        if device == "cpu":  # `make peers` installs JAX without CUDA.
            contenders[f"SBX{suffix}"] = [*peer, "sbx", device]
    contenders["eager"] = [*ours, "bonus=none", "compile=false"]
    contenders["compiled, with maxinfo"] = ours
    return {"frames_per_turn": 64, "contenders": race(contenders, bursts=9)}


def dreamer(device: str) -> dict[str, Any]:
    """One turn is 32 frames of CartPole and their two updates, imagining from every state.

    sheeprl's compile takes minutes, so its cache is kept between runs.
    """
    # These are the sizes for any env, which CartPole's own setting would shrink.
    sizes = ["model.belief=128", "model.variables=8", "replay.batch_size=16", "replay.length=32"]
    ours = ["ours", "8", "curious_dreamer", f"device={device}", "learner.imagine_every=1", *sizes]
    contenders = {
        "eager": [*ours, "compile=false"],
        "compiled": ours,
        "sheeprl": ["sheeprl_dreamer", "8", device, "false", *sizes],
        "sheeprl, compiled": ["sheeprl_dreamer", "8", device, "true", *sizes],
    }
    return {"frames_per_turn": 32, "contenders": race(contenders, bursts=7)}


def main() -> None:
    parts: dict[str, Any] = {"recipes": everything.recipes, "every_bonus": everything.every_bonus}
    parts |= {"labyrinth": labyrinth, "atari": atari, "scan": micro.scan, "replay": micro.replay}
    parts |= {"saving": saving.measure, "ppo": ppo, "bonuses": rllte_bonuses.measure}
    parts |= {"encoders": encoder_speed.measure, "dqn": dqn, "ode": ode_speed.measure}
    parts |= {"sac": sac, "dreamer": dreamer, "actors": actors.measure}
    parts |= {"minigrid": minigrid_speed.measure}
    on_a_cpu = ("pendulum", "navix", "to_a_score", "emulator", "overlap")
    parts |= {name: getattr(fast_trainers, name) for name in on_a_cpu}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument(
        "--quick", action="store_true", help="every recipe and bonus, briefly and without peers"
    )
    modes.add_argument(
        "--recorded", action="store_true", help="print each part's method and saved table instead"
    )
    options = parser.parse_args()
    if options.quick:
        parts = {x: functools.partial(parts[x], quick=True) for x in ("recipes", "every_bonus")}
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}: choose from {', '.join(parts)}")
    keep_freed_memory()
    for name in options.parts or parts:
        result = f"speed_{options.device}/{name}"
        if not options.recorded:
            with tempfile.TemporaryDirectory() as cache:
                # Compile times are from cold.
                os.environ |= dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME"), cache)
                records.save(result, parts[name](options.device))
        elif (records.RESULTS / f"{result}.json").exists():
            print(f"{name}: {inspect.getdoc(parts[name])}\n")
        else:
            parser.error(f"{name} has no recorded result on {options.device}")
        print(getattr(speed_tables, name)(options.device), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
