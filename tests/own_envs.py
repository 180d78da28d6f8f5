"""Envs as users write them. `env=gym env.id=tests.own_envs:Room-v0` loads one."""

import os
import string
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl import data
from torchrl.envs import EnvBase

MOVES = np.array([[0, 1], [0, -1], [1, 0], [-1, 0]])
CORNERS = np.array([[0, 0], [0, 4], [4, 0], [4, 4]])


class Room(gymnasium.Env):
    """Walk to one of a 5x5 room's corners within 12 steps. Random play succeeds once in nine.

    With `mask`, walls cannot be walked into, and the env raises if they are.
    """

    action_space = spaces.Discrete(4)

    def __init__(self, unit=1.0, prize=1.0, camera=False, mask=None):
        self.unit, self.prize, self.camera, self.mask = unit, prize, camera, mask
        space = spaces.Box(0, unit, (4,), np.float32)
        if camera:  # Only the camera shows the agent, and only the other entries show the goal.
            goal = spaces.Tuple([spaces.Discrete(2, start=1), spaces.Box(0, 1000, (1,))])
            sensors = spaces.Dict(camera=spaces.Box(0, 255, (5, 5, 3), np.uint8))
            space = spaces.Dict(sensors=sensors, goal=goal, note=spaces.Text(9))
        if mask == "entry":
            space = spaces.Dict(state=space, action_mask=spaces.MultiBinary(4))
        if mask == "method":
            self.action_masks = self.legal
        self.observation_space = space

    def legal(self):
        return (abs(self.place + MOVES - 2) <= 2).all(1)

    def seen(self):
        seen = np.float32([*self.place, *self.goal]) * self.unit / 4
        if self.camera:
            image = np.zeros((5, 5, 3), np.uint8)
            image[tuple(self.place)] = 255
            goal = (self.goal[0] // 4 + 1, np.float32([250 * self.goal[1]]))
            seen = {"sensors": {"camera": image}, "goal": goal, "note": "hurry"}
        if self.mask == "entry":
            seen = {"state": seen, "action_mask": self.legal()}
        return seen, {"action_mask": self.legal()} if self.mask == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.integers(1, 4, 2), self.np_random.choice(CORNERS)
        return self.seen()

    def step(self, action):
        assert self.mask is None or self.legal()[action], "An illegal action was taken."
        self.place = (self.place + MOVES[action]).clip(0, 4)
        arrived = bool((self.place == self.goal).all())
        seen, info = self.seen()
        return seen, self.prize * arrived, arrived, False, info


class Sampled(gymnasium.Env):
    """Samples of any space, in episodes of 7 steps. `spoil` may replace what a step returns."""

    def __init__(self, observations=None, actions=None, spoil=None):
        self.observation_space = observations or spaces.Box(-1, 1, (3,))
        self.action_space, self.spoil = actions or spaces.Discrete(3), spoil

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.last = 0, self.sample(is_first=True)
        return self.last, {}

    def sample(self, is_first):
        if is_first:
            self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t, self.last, self.action = self.t + 1, self.sample(is_first=False), action
        result = (self.last, float(self.t % 2), self.t == 7, False, {})
        return self.spoil(*result) if self.spoil and self.t == 3 else result


class Serials(Sampled):
    """Counts up by one from a number at which float32 steps by 131,072."""

    def __init__(self, continuous=False):
        actions = spaces.Box(-1, 1, (1,)) if continuous else None
        super().__init__(spaces.Box(0, 2**41, (1,), np.int64), actions)

    def sample(self, is_first):
        return np.array([2**40 + self.np_random.integers(9)]) if is_first else self.last + 1


class Dealt(Sampled):
    """As `Sampled`, from a few samples that all copies share, since a large Dict samples slowly."""

    decks = {}  # noqa: RUF012

    def __init__(self, observations, actions):
        super().__init__(observations, actions)
        self.name = repr(observations)

    def sample(self, is_first):
        if self.name not in self.decks:
            self.observation_space.seed(0)
            self.decks[self.name] = [self.observation_space.sample() for _ in range(64)]
        return self.decks[self.name][self.np_random.integers(64)]


def everything(continuous=False):
    """One entry of each kind, some under names that TorchRL and torch use themselves."""
    sensors = {
        "camera": spaces.Box(0, 255, (40, 40, 3), np.uint8),
        "depth": spaces.Box(0, 5000, (2, 6, 6), np.uint16),
        "heat": spaces.Box(-np.inf, np.inf, (6, 6, 1), np.float64),
    }
    parts = [spaces.Discrete(5, start=-2), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]
    observations = {
        "sensors": spaces.Dict(sensors),
        "shape": spaces.Tuple(parts),
        "done": spaces.Box(0, 1000, (), np.float64),
        "training": spaces.Box(0, 4, (3, 3, 2), np.int64),
        "mission": spaces.Text(5, charset=string.ascii_letters),
    }
    return Dealt(spaces.Dict(observations), spaces.Box(30, 1000, (2,)) if continuous else None)


class Breaks(Sampled):
    """Gives NaN from a copy's `at`-th step on, while the variable `ENV_IS_BROKEN` is set."""

    def __init__(self, at=40, what="reward"):
        super().__init__()
        self.left, self.what = at, what

    def step(self, action):
        seen, reward, *rest = super().step(action)
        self.left -= 1
        if self.left <= 0 and os.environ.get("ENV_IS_BROKEN"):
            reward, seen = (np.nan, seen) if self.what == "reward" else (reward, seen + np.inf)
        return seen, reward, *rest


class Talks(Sampled):
    """Tells of its progress in `info`. Every other episode succeeds, and only those say so."""

    episodes = 0

    def step(self, action):
        *result, _ = super().step(action)
        self.episodes += self.t == 7
        info = {"t": self.t, "more": {"half": self.t / 2}, "note": "text"}
        return *result, info | ({"is_success": True} if self.t == 7 and self.episodes % 2 else {})


class Stuck(Sampled):
    """Never returns from a step, and first leaves its process's number in `folder`."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def step(self, action):
        Path(self.folder, str(os.getpid())).touch()
        time.sleep(1000)


class Drawn(Sampled):
    """Renders in one of the ways that renderers go wrong."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, way, render_mode=None):
        super().__init__()
        if render_mode and way == "aborts_when_made":
            os._exit(134)
        self.way, self.render_mode, self.canvas = way, render_mode, np.zeros((8, 8, 3), np.uint8)

    def render(self):
        if self.way == "raises":
            raise RuntimeError("no screen")
        if self.way == "aborts_later" and self.t == 3:
            os._exit(134)
        self.canvas[:] = 30 * self.t  # The same array each time.
        return {
            "floats": self.canvas / 255,
            "grey": self.canvas[..., 0],
            "planes": self.canvas.transpose(2, 0, 1),
            "grows": self.canvas[: self.t + 1],
            "nothing": None,
        }.get(self.way, self.canvas)


class Line(EnvBase):
    """An unbatched TorchRL env with one-hot actions, a mask, and text. It ends 3 steps right."""

    def __init__(self, prize=1.0):
        super().__init__()
        self.prize = prize
        self.observation_spec = data.Composite(
            body=data.Composite(place=data.Unbounded(1, dtype=torch.float64)),
            action_mask=data.Binary(2, dtype=torch.bool),
            label=data.NonTensor(example_data="a"),
        )
        self.action_spec, self.reward_spec = data.OneHot(2), data.Unbounded(1)

    def seen(self, **more):
        place, mask = (
            torch.tensor([100.0 * self.place]).double(),
            torch.tensor([self.place > 0, True]),
        )
        return TensorDict(body={"place": place}, action_mask=mask, label="a", **more)

    def _reset(self, tensordict=None):
        self.place = 0
        return self.seen()

    def _step(self, tensordict):
        self.place += 1 if tensordict["action"][1] else -1
        assert self.place >= 0, "An illegal action was taken."
        done = torch.tensor([self.place == 3])
        return self.seen(reward=self.prize * done.float(), done=done, terminated=done)

    def _set_seed(self, seed):
        pass


class Walkers(EnvBase):
    """A batch of walkers, each paid at 3 steps right. Their state is changed in place."""

    def __init__(self, num_envs=1, device="cpu", starts=1, worst=0.0):
        super().__init__(device=device, batch_size=[num_envs])
        self.starts, self.worst = starts, worst
        self.place = torch.zeros(num_envs, 1, device=device)
        place = data.Unbounded((num_envs, 1), device=device)
        self.observation_spec = data.Composite(place=place, shape=[num_envs], device=device)
        self.action_spec = data.Categorical(2, [num_envs], device=device)
        self.reward_spec = place.clone()

    def _reset(self, tensordict=None):
        first = -torch.randint_like(self.place, self.starts)
        rows = None if tensordict is None else tensordict.get("_reset", None)
        self.place.copy_(first if rows is None else first.where(rows, self.place))
        return TensorDict(place=self.place, batch_size=self.batch_size)

    def _step(self, tensordict):
        self.place.add_(2 * tensordict["action"].unsqueeze(1) - 1)
        done = self.place == 3
        reward = done.float().masked_fill(self.place == -2, self.worst)
        return TensorDict(place=self.place, reward=reward, done=done, batch_size=self.batch_size)

    def _set_seed(self, seed):
        pass


if "Room-v0" not in gymnasium.registry:
    for name in ("Room", "OtherRoom"):
        gymnasium.register(f"{name}-v0", Room, max_episode_steps=12)
    for name in ("Everything", "AllThings"):
        gymnasium.register(f"{name}-v0", everything)
    for kind in (Sampled, Breaks, Talks, Stuck, Drawn):
        gymnasium.register(f"{kind.__name__}-v0", kind)


class Board(gymnasium.Env):
    """Jump about a 6x6 board, whose squares are a `Box` of integers."""

    action_space = spaces.Discrete(2)

    def __init__(self, alone=False):
        self.squares = spaces.Box(-2, 3, (2,), np.int64)
        self.alone, clock = alone, spaces.Box(0, 1, (1,))
        self.observation_space = self.squares if alone else spaces.Dict(_at=self.squares, t=clock)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        square = self.np_random.integers(-2, 4, 2)
        seen = square if self.alone else {"_at": square, "t": np.zeros(1, np.float32)}
        return seen, 0.0, False, False, {}


gymnasium.register("Serials-v0", Serials)
gymnasium.register("Board-v0", Board, max_episode_steps=10)


class Dungeon(Sampled):
    """Ids, text, statistics and a camera. With `parts`, its action has a choice and a float."""

    def __init__(self, parts=False, side=40, prize=1.0):
        seen = spaces.Dict(
            glyphs=spaces.Box(0, 5976, (5, 7), np.int16),
            message=spaces.Box(0, 255, (16,), np.uint8),
            stats=spaces.Box(0, 99, (4,), np.int64),
            camera=spaces.Box(0, 255, (side, 48, 3), np.uint8),
        )
        mixed = spaces.Dict(gear=spaces.Discrete(3, start=1), turn=spaces.Box(-2, 2, (1,)))
        super().__init__(seen, mixed if parts else None)
        self.prize = prize

    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, self.prize * reward, *rest


class Archer(gymnasium.Env):
    """One step. The reward is 1 for the arrow that is shown, less the squared error of the aim."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Tuple([spaces.Box(-10, 10, ()), spaces.Discrete(2)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.seen, {}

    def step(self, action):
        reward = (action[1] == (self.seen[0] > 0)) - (action[0] / 10 - self.seen[1]) ** 2
        return self.seen, float(reward), True, False, {}


gymnasium.register("Dungeon-v0", Dungeon)
gymnasium.register("Archer-v0", Archer)
