"""Races against the fastest trainers on a CPU: SBX, RLtools and NAVIX, and the emulator itself."""

import os
from collections.abc import Callable
from typing import Any

from benchmarks.racing import ppo_settings, race, sac_settings, time_to_score

# RLtools' own setting, with a warm-up of whole iterations.
_PENDULUM = ["env.id=Pendulum-v1", "network.hidden_sizes=[64,64]", "replay.batch_size=100"]
_PENDULUM += ["learner.frames_per_update=1", "learner.lr=1e-3", "learner.temperature_lr=1e-3"]
_PENDULUM += ["learner.tau=0.005", "learner.temperature=0.5", "replay.warmup_frames=128"]
_ONE_ENV = ["env.num_envs=1", "actor.steps_per_turn=64"]
# As NAVIX's PPO, which has no memory and no bonus.
_PLAIN_PPO = ["bonus=none", "network.recurrent=false", "learner.final_lr_factor=1"]
_AS_LARGE_AS_NAVIX = ["network.encoder=benchmarks.contenders.flat:Flat"]
_ATARI = ["env=atari", "env.id=Pong", "bonus=none", "env.num_envs=16", "actor.steps_per_turn=64"]
_ATARI += ["network.input_size=128", "network.head_size=64", "network.layer_norm=false"]
_ATARI += ["learner.epochs=4", "learner.minibatches=4"]
_SMALL_ATARI = ["env.resize=[42,42]", "network.layers=[[16,3,3],[16,2,2]]", "learner.epochs=2"]
_SMALL_ATARI += ["network.input_size=64", "network.recurrent=false", "env.num_envs=64"]
_SEEDS = (10, 11, 12)


def _ours(turns: int, recipe: str, *overrides: str) -> list[str]:
    return ["ours", str(turns), recipe, "device=cpu", "total_frames=1e8", *overrides]


def _on_pendulum(turns: int, seed: int, *ours: str) -> dict[str, list[str]]:
    keys = [*_PENDULUM, "bonus=none", f"seed={seed}"]
    shared = [str(turns), sac_settings(keys)]
    return {
        "compiled": _ours(turns, "sac_bonus", *keys, *ours),
        "SBX": ["sb3_sac", *shared, "sbx", "cpu"],
        "RLtools": ["rltools_sac", *shared, "python"],
    }


def _on_doorkey(turns: int, seed: int, size: int, *ours: str) -> dict[str, list[str]]:
    keys = [*_PLAIN_PPO, f"env.id=MiniGrid-DoorKey-{size}x{size}-v0", f"seed={seed}"]
    return {
        "compiled": _ours(turns, "ppo_bonus", *keys, *_AS_LARGE_AS_NAVIX, *ours),
        "NAVIX": ["navix_ppo", str(turns), ppo_settings(keys)],
    }


def pendulum(_: str) -> dict[str, Any]:
    """One turn is 64 frames and 64 updates on 100 transitions. RLtools is built with MKL."""
    contenders = _on_pendulum(8, _SEEDS[0])
    contenders["compiled, one env"] = contenders["compiled"] + _ONE_ENV
    contenders["RLtools, its C++ env"] = [*contenders["RLtools"][:-1], "c++"]
    return {"frames_per_turn": 64, "contenders": race(contenders, bursts=15)}


def navix(_: str) -> dict[str, Any]:
    """One turn is 128 steps of 32 DoorKey-8x8 envs, and 4 epochs of 8 minibatches.

    Our first row has an MLP of NAVIX's size, no GRU and no bonus.
    """
    contenders = _on_doorkey(2, _SEEDS[0], 8)
    contenders["compiled, our grid encoder"] = _ours(2, "ppo_bonus", *_PLAIN_PPO)
    return {"frames_per_turn": 4096, "contenders": race(contenders, bursts=15)}


def to_a_score(_: str) -> dict[str, Any]:
    """Each run has at most 50,000 frames of Pendulum, or 500,000 of DoorKey."""
    tasks: dict[str, tuple[Callable[[int], dict], float, int]] = {
        "Pendulum": (lambda seed: _on_pendulum(1, seed, "returns"), -250, 50_000 // 64),
        "DoorKey-5x5": (lambda seed: _on_doorkey(1, seed, 5, "successes"), 1, 500_000 // 4096),
    }
    figures: dict[str, dict[str, list]] = {task: {} for task in tasks}
    for task, (contenders, goal, most_bursts) in tasks.items():
        for seed in _SEEDS:
            for name, contender in contenders(seed).items():
                run = time_to_score(contender, goal, most_bursts)
                figures[task].setdefault(name, []).append(run)
    return {"tasks": figures}


def emulator(_: str) -> dict[str, Any]:
    """One turn is 1,024 steps of Pong, by PPO without a bonus or by the emulator alone.

    The small network has two convolutions on 42x42 frames, no GRU, and two epochs. The recurrent
    one reads 84x84 frames, and takes four. "Less spinning" sets `GOMP_SPINCOUNT=10000`, so that
    torch's idle threads give the cores back to the emulator sooner.
    """
    ours = _ours(1, "ppo_bonus", *_ATARI, f"threads={os.cpu_count()}")
    small = [*ours, *_SMALL_ATARI, "actor.steps_per_turn=16"]
    contenders = {
        "the emulator alone": ["emulator", "1", "pong", "64", "16"],
        "compiled, a small network": small,
        "compiled, a small network, less spinning": ["GOMP_SPINCOUNT=10000", *small],
        "compiled, a recurrent network": ours,
    }
    return {"frames_per_turn": 1024, "contenders": race(contenders, bursts=11)}


def overlap(_: str) -> dict[str, Any]:
    """One turn is the SAC default on three MuJoCo tasks, without a bonus."""
    keys = ["bonus=none", f"threads={os.cpu_count()}"]
    contenders = {
        f"{task}{suffix}": _ours(8, "sac_bonus", f"env.id={task}-v5", *keys, *more)
        for task in ("Hopper", "Ant", "Humanoid")
        for suffix, more in (("", []), (", overlapped", ["actor.overlap=true"]))
    }
    return {"frames_per_turn": 64, "contenders": race(contenders, bursts=11)}
