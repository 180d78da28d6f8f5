"""Every recipe's default run, and every bonus: eager, compiled and, on CUDA, graphed."""

import functools
import os
from typing import Any

import torch

from benchmarks.micro import in_turns
from benchmarks.racing import our_modes, race
from trl_explore.recipes.bonus_parts import bonus_losses_and_rates, make_bonuses
from trl_explore.recipes.configs.bonus import BONUSES
from trl_explore.recipes.env_parts import make_env
from trl_explore.recipes.launch import load_config
from trl_explore.runs import Accelerator, Optimizer
from trl_explore.transforms.starts import EpisodeStarts

# The turns in a burst, and overrides that only shorten the way to the first update.
RECIPES = {
    "r2d2_curiosity": (8, "bonus.pretrain_updates=0"),
    "ppo_bonus": (2, ""),
    "representations": (4, "replay.warmup_frames=1000"),
    "dqn": (16, ""),
    "curl_dqn": (6, ""),
    "multitask_dqn": (16, ""),
    "latent_ode": (4, "total_frames=3000 env.num_envs=60"),
    "latent_ode_mpc": (2, "replay.warmup_frames=1000 fit.updates=2"),
    "curious_dreamer": (2, ""),
}


def recipes(device: str, quick: bool = False) -> dict[str, Any]:
    """Most compiling takes one core, so ``quick`` has several recipes compile at once."""
    names, at_once = list(RECIPES), max(2, (os.cpu_count() or 1) // 3) if quick else 1
    figures: dict[str, dict[str, Any]] = {name: {} for name in names}
    for first in range(0, len(names), at_once):
        contenders: dict[str, list[str]] = {}
        for name in names[first : first + at_once]:
            turns, keys = RECIPES[name]
            modes = our_modes(turns, device, name, keys.split())
            contenders |= {f"{name} {mode}": command for mode, command in modes.items()}
        compiled = [label for label in contenders if label.endswith("compiled")]
        for label, measured in race(contenders, 3 if quick else 7, compiled, quick).items():
            name, mode = label.split()
            figures[name][mode] = measured
    return {"quick": quick, "recipes": figures}


def every_bonus(device: str, quick: bool = False) -> dict[str, Any]:
    """Score 32 steps of 64 social rooms, and take one update on 256 of those steps."""
    figures: dict[str, Any] = {}
    for name in BONUSES:
        cfg = load_config("ppo_bonus", ["env=social", "env.num_envs=64", f"bonus={name}"])
        env = make_env(cfg, torch.device(device), joint_actions=False)
        (bonus,) = make_bonuses(cfg.bonus, env, cfg.encoder.layers, 32).values()
        rollout = env.append_transform(EpisodeStarts()).rollout(32, break_when_any_done=False)
        if name == "influence":  # It reads the policy's logits, and this policy is uniform.
            rollout["logits"] = torch.zeros(*rollout.shape, bonus.heads.in_features, device=device)
        calls = {"score": functools.partial(bonus.clone().follow, rollout)}
        batch, (losses, rates) = calls["score"]()[:8], bonus_losses_and_rates([bonus], 1e-4)
        modes = {"eager": (False, False), "compiled": (True, False)}
        modes |= {"graphed": (True, True)} if device == "cuda" else {}
        for mode, (compiles, graphs) in modes.items() if rates else ():
            fast = Accelerator(torch.device(device), compile=compiles, cuda_graphs=graphs)
            update = fast.update(losses[0], Optimizer(rates, eps=1e-8, max_grad_norm=40))
            calls[mode] = functools.partial(update, batch)
        figures[name] = {"ms": in_turns(dict(calls), repeats=3, bursts=3 if quick else 9)}
        figures[name] |= {"compile_seconds": fast.compile_seconds} if rates else {}
    return {"bonuses": figures}
