"""The SAC of Stable-Baselines3 or of SBX, with our recipe's envs, networks, batch and update ratio.

Neither normalises anything, so they do less work. Arguments: turns a burst, `racing.sac_settings`,
the package, and the device.
"""

import importlib
import json
import sys
from typing import Any

import gymnasium
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.contenders.sb3_turns import learn_in_turns
from benchmarks.contenders.turns import Turns


def main() -> None:
    turns, settings = Turns(int(sys.argv[1]), untimed_turns=2), json.loads(sys.argv[2])
    package, device = sys.argv[3:]

    def make_env() -> gymnasium.Env:
        env: Any = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make(settings["env"]))
        env.return_queue = turns.returns
        return env

    fused = {} if package == "sbx" else {"optimizer_kwargs": {"fused": True}}
    model = importlib.import_module(package).SAC(
        "MlpPolicy",
        DummyVecEnv([make_env] * settings["envs"]),
        learning_rate=settings["lr"],
        buffer_size=settings["capacity"],
        learning_starts=settings["warmup_frames"],
        batch_size=settings["batch_size"],
        tau=settings["tau"],
        ent_coef=f"auto_{settings['temperature']}",
        train_freq=settings["steps"],
        gradient_steps=settings["updates"],
        seed=settings["seed"],
        device=device,
        policy_kwargs={"net_arch": settings["hidden_sizes"], **fused},
    )
    learn_in_turns(model, turns)


if __name__ == "__main__":
    main()
