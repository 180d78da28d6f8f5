"""How much a bonus depends on the gap, on familiar states: the latent ODE against a time-blind GRU.

python benchmarks/gap_bonus.py --seed 3 4 5

Both learn from the same random play, for the same updates, and then score fresh random play.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records
from trl_explore.envs import TimedAcrobot, WindyGrid
from trl_explore.objectives import IntrinsicLoss
from trl_explore.runs import Optimizer
from trl_explore.transforms import LatentODEReward, LatentWorldModelReward

_UPDATES, _LENGTH = 1500, 8


def dependence(bonus: Tensor, gap: Tensor) -> dict[str, Any]:
    """Return the mean at each gap, and the share of the bonus's variance that the gap explains."""
    groups = [bonus[gap == value] for value in gap.unique()]
    between = sum(len(group) * (group.mean() - bonus.mean()) ** 2 for group in groups) / len(bonus)
    explained = float(between / bonus.var(correction=0))
    return {"by_gap": [group.mean().item() for group in groups], "explained": explained}


def measure(task: Any, kind: Any, seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    env = task(512)
    seen, fresh = (
        torch.cat(env.rollout(4 * _LENGTH, break_when_any_done=False).split(_LENGTH, dim=1))
        for _ in range(2)
    )
    bonus = kind.from_env(env, start_state="initial")
    loss, optimizer = IntrinsicLoss(bonus), Optimizer({bonus: 5e-3}, eps=1e-8, max_grad_norm=1.0)
    for update in range(_UPDATES):
        optimizer.decay(1 - update / _UPDATES)
        (error,) = loss(seen[torch.randint(len(seen), (32,))]).values()
        optimizer.minimize(error)
    after = bonus(fresh)["next"]
    return dependence(after["intrinsic_reward_raw"].flatten(), after["elapsed"].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, nargs="+", default=[3, 4, 5])
    for seed in parser.parse_args().seed:
        figures = {
            name: {
                "ode": measure(task, LatentODEReward, seed),
                "lwm": measure(task, LatentWorldModelReward, seed),
            }
            for name, task in (("windy", WindyGrid), ("acrobot", TimedAcrobot))
        }
        records.save(f"learning/gap_bonus_seed{seed}", figures)
        print(figures)


if __name__ == "__main__":
    main()
