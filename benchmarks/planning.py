"""Find which part of the Hopper planner helps, by changing one part at a time after training.

python benchmarks/learning.py hopper_short_sighted --seed 3
python benchmarks/planning.py runs/benchmarks/hopper_short_sighted_seed3_*
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import gymnasium
import mujoco.rollout
import numpy as np
import torch
from torch import Tensor

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records
from trl_explore.recipes import load_agent
from trl_explore.runs import evaluate
from trl_explore.runs.folder import read_config

_EPISODES = 10


class TrueHopper(torch.nn.Module):
    """The simulator, in the place of a planner's model. Only the gaps come from the learned one."""

    def __init__(self, learned: Any) -> None:
        super().__init__()
        self.sample_gap = learned.sample_gap
        self.robot: Any = gymnasium.make("Hopper-v5").unwrapped

    def step(
        self, observation: Tensor, action: Tensor, latent: Tensor, gap: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        gap = self.sample_gap(observation, action, latent) if gap is None else gap
        # MuJoCo's state is the time, the positions and the velocities. We observe the x last.
        states = torch.nn.functional.pad(observation.roll(1, 1), (1, 0)).double().numpy()
        for ticks in gap.unique().long().tolist():
            rows = (gap == ticks).numpy()
            held = np.repeat(action.double().numpy()[rows, None], ticks, axis=1)
            paths, _ = mujoco.rollout.rollout(self.robot.model, self.robot.data, states[rows], held)
            states[rows] = paths[:, -1]
        states[:, 7:] = states[:, 7:].clip(-10, 10)
        return torch.from_numpy(states[:, 1:]).float().roll(-1, 1), latent, gap


def score(folder: Path, change: str) -> float:
    torch.manual_seed(0)
    agent = load_agent(folder, f"eval.plan={change != 'actor'}")
    planner: Any = agent.policy
    if change == "simulator":
        planner.model = TrueHopper(planner.model)
    elif change == "own_gaps":
        planner.same_gaps = False
    return evaluate(agent.env, planner, _EPISODES, record=False).returns.mean().item()


def main() -> None:
    changes = ("actor", "planner", "own_gaps", "simulator")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="folders of latent_ode_mpc on Hopper")
    for folder in parser.parse_args().runs:
        seed = read_config(folder)[1]["seed"]
        returns = {change: score(folder, change) for change in changes}
        records.save(f"planning/seed{seed}", {"seed": seed, "returns": returns})
        print(folder.name, returns, flush=True)


if __name__ == "__main__":
    main()
