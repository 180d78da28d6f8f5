"""EnvPool's C++ port of MiniGrid, whose layouts differ from the package's."""

import difflib
import importlib.util

import numpy as np
import torch
from torch import Tensor

from trl_explore.envs.adapters.env_pool import make_pool
from trl_explore.envs.minigrid.backends import Backend, Outcome


def envpool_tasks() -> list[str]:
    """Return the ids that EnvPool has."""
    try:
        import envpool
    except ImportError as error:
        raise ImportError(
            "This needs the envpool extra: run `pip install envpool`, or use the backend auto."
        ) from error
    return [name for name in envpool.list_all_envs() if name.startswith("MiniGrid-")]


def is_only_in_envpool(task: str) -> bool:
    """The package drops a task's old id when it corrects the task, and EnvPool keeps it."""
    import gymnasium
    import minigrid  # noqa: F401  It registers its tasks.

    is_installed = importlib.util.find_spec("envpool") is not None
    return task not in gymnasium.registry and is_installed and task in envpool_tasks()


class InEnvPool(Backend):
    """Its state cannot be saved."""

    size = (64, 64)  # EnvPool does not tell a task's size. Plots show the visited part.

    def __init__(self, task: str, num_envs: int, max_steps: int | None) -> None:
        if task not in (tasks := envpool_tasks()):
            close = difflib.get_close_matches(task, tasks, n=2, cutoff=0)
            raise ValueError(f"EnvPool has no task {task!r}. Try {' or '.join(close)}.")
        import envpool

        spec = envpool.make_spec(task, **({"max_episode_steps": max_steps} if max_steps else {}))
        self._task, self.view_shape = task, spec.gymnasium_observation_space["image"].shape
        self.num_actions = int(spec.gymnasium_action_space.n)
        self.max_steps = spec.config.max_episode_steps
        self._views = np.zeros((num_envs, *self.view_shape), dtype=np.uint8)

    def seed(self, seed: int | None) -> None:
        self._pool = make_pool(
            self._task,
            len(self._views),
            seed,
            # A step takes microseconds, so more threads would only contend with torch's.
            num_threads=1,
            max_episode_steps=self.max_steps,
            render_mode="rgb_array",
        )

    def restart(self, rows: Tensor) -> Tensor:
        # Left alone, EnvPool would spend the next step on the reset, and drop its action.
        if rows.any():
            seen, info = self._pool.reset(env_id=np.flatnonzero(rows.cpu()).astype(np.int32))
            self._views[info["env_id"]] = seen["image"]
        return torch.tensor(self._views)

    def step(self, action: Tensor) -> Outcome:
        actions = action.cpu().numpy().astype(np.int32)
        seen, reward, terminated, truncated, info = self._pool.step(actions)
        self._places, self._views[:] = info["agent_pos"], seen["image"]
        # EnvPool calls a goal on the last allowed step a truncation. Only an ending is rewarded.
        ends = torch.tensor(terminated | (truncated & (reward != 0))), torch.tensor(truncated)
        return torch.tensor(self._views), torch.tensor(reward), *ends

    def place(self) -> Tensor:
        return torch.tensor(self._places)

    def draw(self) -> np.ndarray:
        return np.asarray(self._pool.render(env_ids=[0]))[0]

    def snapshot(self) -> None:
        return None
