"""Every recipe's default run, and every bonus: eager, compiled and, on CUDA, graphed."""

from typing import Any

import torch

from benchmarks.racing import our_modes, race
from trl_explore.transforms.bonuses import BONUSES

# The turns in a burst, and overrides that only shorten the way to the first update.
RECIPES = {
    "r2d2_curiosity": (8, "bonus.pretrain_updates=0"),
    "ppo_bonus": (2, ""),
    "sac_bonus": (6, ""),
    "representations": (4, "replay.warmup_frames=1000"),
    "dqn": (16, ""),
    "curl_dqn": (6, ""),
    "multitask_dqn": (16, ""),
    "latent_ode": (4, "imagine.schedule=after total_frames=3000 env.num_envs=60"),
    "latent_ode_mpc": (2, "replay.warmup_frames=1000 fit.updates=2"),
    "curious_dreamer": (2, ""),
}


# A group is in memory together. The slowest to compile begin, so that no core idles at the end.
_GROUPS = (
    ("curious_dreamer", "r2d2_curiosity", "curl_dqn", "dqn", "representations"),
    ("latent_ode_mpc", "latent_ode", "sac_bonus", "ppo_bonus", "multitask_dqn"),
)


def _at_once(quick: bool) -> int:
    """Most compiling takes one core, so ``quick`` has several processes compile at once."""
    return max(2, torch.get_num_threads() // 2) if quick else 1


def recipes(device: str, quick: bool = False) -> dict[str, Any]:
    """Each recipe's default run, in each mode. An env inside the graph is not a simulator."""
    figures: dict[str, dict[str, Any]] = {name: {} for name in RECIPES}
    for group in _GROUPS:
        contenders: dict[str, list[str]] = {}
        for name in group:
            turns, keys = RECIPES[name]
            modes = our_modes(turns, device, name, keys.split())
            contenders |= {f"{name} {mode}": command for mode, command in modes.items()}
        compiled = [label for label in contenders if label.endswith("compiled")]
        for label, measured in race(
            contenders, 3 if quick else 7, compiled, _at_once(quick)
        ).items():
            name, mode = label.split()
            figures[name][mode] = measured
    return {"quick": quick, "recipes": figures}


def every_bonus(device: str, quick: bool = False) -> dict[str, Any]:
    """Score 32 steps of 64 social rooms, and make one update on 256 of those steps."""
    count = min(_at_once(quick), len(BONUSES))
    shares = {str(i): ["bonuses", device, *list(BONUSES)[i::count]] for i in range(count)}
    figures: dict[str, Any] = {name: {"ms": {}} for name in BONUSES}
    for measured in race(shares, 3 if quick else 9, at_once=count).values():
        del measured["ms"]["turn"]
        for label, ms in measured["ms"].items():
            name, mode = label.split()
            figures[name]["ms"][mode], figures[name]["compile_seconds"] = ms, measured[name]
    return {"bonuses": figures}
