"""Bonuses on their own. Arguments: device, names.

Each scores 32 steps of 64 social rooms, and takes one update on 256 of those steps.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.contenders.meter import Meter
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.common.bonuses import bonus_losses_and_rates, make_bonuses
from trl_explore.runs import Accelerator, Optimizer
from trl_explore.runs.resources import keep_freed_memory, one_thread
from trl_explore.transforms import SocialInfluenceReward
from trl_explore.transforms.trackers import EpisodeStarts


def prepare(name: str, device: torch.device) -> tuple[dict[str, Callable], float]:
    """Return the calls to time, each made often enough to be compiled and captured."""
    cfg = load_config("ppo_bonus", ["env=social", "env.num_envs=64", f"bonus={name}"])
    with one_thread():  # Others may be starting too.
        env = cfg.env.build(cfg, device, "learner")
        (bonus,) = make_bonuses(cfg.bonus, env, cfg.encoder).values()
        rollout = env.append_transform(EpisodeStarts()).rollout(32, break_when_any_done=False)
        if isinstance(bonus, SocialInfluenceReward):  # It reads logits. This policy is uniform.
            rollout["logits"] = torch.zeros(*rollout.shape, bonus.heads.in_features, device=device)
        calls: dict[str, Callable] = {"score": functools.partial(bonus.clone().follow, rollout)}
        batch, (losses, rates) = calls["score"]()[:8], bonus_losses_and_rates([bonus], 1e-4)
    modes: dict[str, Any] = {"eager": {"compile": False}, "compiled": {"cuda_graphs": False}}
    modes |= {"graphed": {}} if device.type == "cuda" else {}
    compile_seconds = 0.0
    for mode, options in modes.items() if rates else ():
        accelerator = Accelerator(device, **options)
        update = accelerator.update(losses[0], Optimizer(rates, eps=1e-8, max_grad_norm=40))
        calls[mode] = functools.partial(update, batch)
        for _ in range(4 if accelerator.cuda_graphs else 1):
            calls[mode]()
        compile_seconds = accelerator.compile_seconds if mode == "compiled" else compile_seconds
    return calls, compile_seconds


def main() -> None:
    keep_freed_memory()
    device, *names = sys.argv[1:]
    meter, calls, seconds = Meter(3, untimed_turns=1), [], {}
    for name in names:
        own, seconds[name] = prepare(name, torch.device(device))
        calls += [meter.timed(f"{name} {mode}", call) for mode, call in own.items()]
    while True:
        meter.turn_done(**seconds)
        for call in calls:
            call()


if __name__ == "__main__":
    main()
