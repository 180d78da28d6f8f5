"""Stand-ins for batched simulators. Copy `i` counts up from 0, and ends at `3 + i % 3`."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv


class Counts(VectorEnv):
    """Never resets itself, and honours `reset_mask`."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012
    single_observation_space = spaces.Box(0, 9, (1,))
    single_action_space = spaces.Discrete(2)
    as_own = staticmethod(np.asarray)

    def __init__(self, num_envs=3):
        self.num_envs, self.t = num_envs, np.zeros(num_envs, np.float32)

    def seen(self):
        return self.as_own(self.t[:, None])  # The same memory at each step.

    def reset(self, *, seed=None, options=None):
        self.t[options["reset_mask"] if options else slice(None)] = 0
        return self.seen(), {}

    def step(self, action):
        assert type(action) is type(self.seen()) and action.shape == (self.num_envs,)
        self.t += 1
        ended = self.t >= 3 + np.arange(self.num_envs) % 3
        columns = (self.t.copy(), ended, np.zeros_like(ended))
        return self.seen(), *map(self.as_own, columns), {"success": self.as_own(ended)}


class Late(Counts):
    """Resets in the next step and ignores `reset_mask`, as Gymnasium's own CartPole does."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        self.ended = np.zeros(self.num_envs, bool)
        return super().reset()

    def step(self, action):
        self.t[self.ended] = -1
        results = super().step(action)
        self.ended = results[2]
        return results


class LikeIsaacLab(Counts):
    """Gives tensors, resets in the same step, and loses the last observation."""

    metadata = {}  # noqa: RUF012
    as_own = staticmethod(torch.as_tensor)

    def reset(self, *, seed=None, options=None):
        return super().reset()

    def step(self, action):
        seen, reward, ended, truncated, info = super().step(action)
        self.last = seen.clone()
        self.t[ended.numpy()] = 0
        return seen, reward, ended, truncated, info


class LikeManiSkill(LikeIsaacLab):
    """Keeps the last observations and their info, as whole batches."""

    def step(self, action):
        *results, info = super().step(action)
        if not results[2].any():
            return *results, info
        final = {"final_observation": self.last, "final_info": info}
        return *results, {"success": torch.zeros_like(results[2]), **final}


if "Counts-v0" not in gymnasium.registry:
    gymnasium.register("Counts-v0", vector_entry_point="tests.batched_envs:LikeManiSkill")
