"""Small Gymnasium envs whose every step is known. `tests.toy_envs:Name-v0` loads one."""

import random
import threading

import gymnasium
import numpy as np
from gymnasium import spaces

from trl_explore.modules import Rules


class Counter(gymnasium.Env):
    """Observes (episode, step), pays 1 a step, and terminates after `length` steps."""

    observation_space = spaces.Box(0, 1000, (2,), np.float32)

    def __init__(self, length=10**9, action_space=None):
        self.length, self.episode = length, -1
        self.action_space = action_space or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return np.array([self.episode, 0], np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t, self.last_action = self.t + 1, action
        return np.array([self.episode, self.t], np.float32), 1.0, self.t == self.length, False, {}


class Noise(gymnasium.Env):
    """Random observations from any space, in episodes of random length."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated, truncated = self.np_random.random(2) < 0.12
        return self.observation_space.sample(), 1.0, bool(terminated), bool(truncated), {}


class Recall(gymnasium.Env):
    """Shows a cue, then nothing for three steps, and pays 1 if the last action names the cue."""

    observation_space = spaces.Box(0, 1, (3,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return np.eye(3, dtype=np.float32)[self.cue], {}

    def step(self, action):
        self.t += 1
        reward = float(self.t == 4 and action == self.cue)
        return np.array([0, 0, self.t == 3], np.float32), reward, self.t == 4, False, {}


class Pixels(gymnasium.Env):
    """Noise images and rewards from the global generators, as careless envs draw them."""

    observation_space = spaces.Box(0, 255, (40, 40, 3), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.random.randint(256, size=(40, 40, 3), dtype=np.uint8), {}

    def step(self, action):
        return self.reset()[0], random.random() * action, random.random() < 0.1, False, {}


class Both(gymnasium.Env):
    """Shows the step's number in a picture, and in a vector on each side of it."""

    action_space = spaces.Discrete(2)

    def __init__(self):
        number, picture = spaces.Box(0, 255, (1,)), spaces.Box(0, 255, (48, 40, 1), np.uint8)
        self.observation_space = spaces.Dict({"arm": number, "camera": picture, "leg": number})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = -1
        return self.step(0)[0], {}

    def step(self, action):
        self.t += 1
        number, picture = np.float32([self.t]), np.zeros((48, 40, 1), np.uint8)
        picture[5, 7] = self.t
        return {"arm": 2 * number, "camera": picture, "leg": number}, 1.0, self.t == 9, False, {}


class Dial(gymnasium.Env):
    """Jumps to one of four places at each step, shows it, and names it in `info`."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        at = int(self.np_random.integers(4))
        return at, 0.0, self.np_random.random() < 0.2, False, {"at": at}


class Steady(gymnasium.Env):
    """Pays 1 a step for ever, and always looks the same."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 1.0, False, False, {}


class Aim(gymnasium.Env):
    """Shows a number, and charges the action's distance from it."""

    observation_space = action_space = spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.target, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.target.copy(), -abs(action - self.target).item(), True, False, {}


class Drift(gymnasium.Env):
    """Moves at the action's speed for a random time, and charges its distance from zero."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-1, 1, (1,), np.float32)
    rules = Rules(lambda seen, action, after, elapsed: -after[:, 0].abs(), gaps=(0.0, 1.0))
    longest = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, 1)
        return self.place, {}

    def step(self, action):
        elapsed = self.longest * self.np_random.random()
        self.place = self.place + elapsed * action
        return self.place, -abs(self.place).item(), False, False, {"elapsed": elapsed}


class Forgetful(Counter, gymnasium.utils.EzPickle):
    """Its pickle loads and steps, but as a new env, like MuJoCo's."""

    def __init__(self):
        Counter.__init__(self)
        gymnasium.utils.EzPickle.__init__(self)
        self.t = 0


class Locked(Counter):
    """Cannot be pickled."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


if "Recall-v0" not in gymnasium.registry:
    gymnasium.register("Recall-v0", Recall)
    gymnasium.register("Dial-v0", Dial)
    gymnasium.register("Steady-v0", Steady)
    gymnasium.register("Drift-v0", Drift)
    gymnasium.register("Both-v0", Both)
    gymnasium.register("Aim-v0", Aim)
    gymnasium.register("Pixels-v0", Pixels)
    gymnasium.register("Forgetful-v0", Forgetful)
    gymnasium.register("Locked-v0", Locked)
    gymnasium.register("Endless-v0", Counter)
