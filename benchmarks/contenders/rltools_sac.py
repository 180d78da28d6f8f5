"""RLtools' SAC on Pendulum, which updates once after each step of its one env.

Arguments: turns a burst, `racing.sac_settings`, and `python` or `c++` for the env.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from benchmarks.contenders.turns import Turns

_OWN_PENDULUM = """
#include <rl_tools/rl/environments/pendulum/operations_cpu.h>
namespace envs = rl_tools::rl::environments;
template <typename T, typename TI>
using ENVIRONMENT_FACTORY = envs::Pendulum<envs::pendulum::Specification<T, TI>>;
"""


def main() -> None:
    from rltools import SAC

    turns, settings = Turns(int(sys.argv[1]), untimed_turns=2), json.loads(sys.argv[2])

    def make_env() -> gymnasium.Env:
        one = np.float32(1)
        env: Any = gymnasium.wrappers.RescaleAction(gymnasium.make(settings["env"]), -one, one)
        env = gymnasium.wrappers.RecordEpisodeStatistics(env)
        env.return_queue = turns.returns
        env.reset(seed=settings["seed"])
        return env

    (folder := Path(tempfile.gettempdir(), "rltools_pendulum")).mkdir(exist_ok=True)
    (folder / "environment.h").write_text(_OWN_PENDULUM)
    own: Any = {"path": str(folder), "action_dim": 1, "observation_dim": 3}
    is_in_python, (width, _) = sys.argv[3] == "python", settings["hidden_sizes"]
    state = SAC(
        make_env if is_in_python else own,
        interface_name="python" if is_in_python else "own",
        enable_evaluation=False,
        STEP_LIMIT=10**8,
        EPISODE_STEP_LIMIT=200,
        REPLAY_BUFFER_CAP=settings["capacity"],
        N_WARMUP_STEPS=settings["warmup_frames"],
        ACTOR_BATCH_SIZE=settings["batch_size"],
        CRITIC_BATCH_SIZE=settings["batch_size"],
        ACTOR_HIDDEN_DIM=width,
        CRITIC_HIDDEN_DIM=width,
        ALPHA=settings["temperature"],
        OPTIMIZER_ALPHA=settings["lr"],
    ).State(settings["seed"])
    while True:
        for _ in range(settings["envs"] * settings["steps"]):
            state.step()
        turns.turn_done()


if __name__ == "__main__":
    main()
