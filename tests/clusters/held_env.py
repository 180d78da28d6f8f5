"""An env that keeps a run going, at little cost, until a test lets it finish."""

import itertools
import os
import time

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

_STEPS = itertools.count()


class Held(CartPoleEnv):
    """After a process's first steps, it is slow while the file that `HOLD` names exists."""

    def step(self, action):
        if next(_STEPS) > 2000 and os.path.exists(os.environ.get("HOLD", "")):
            time.sleep(0.2)
        return super().step(action)


gymnasium.register("Held-v0", Held, max_episode_steps=200)
