"""MiniGrid through EnvPool."""

import difflib

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical

from trl_explore.envs.adapters.env_pool import make_pool
from trl_explore.envs.batched import BatchedEnv
from trl_explore.envs.notes import Grid

_LONGEST_SIDE = 64  # EnvPool does not tell a task's size. Pictures show the visited part.

LARGEST_CODES = (10, 5, 2)
"""Of a cell's object, colour and state. MiniGrid's own space claims all of a byte's range."""


def envpool_tasks() -> list[str]:
    """Return the ids that :class:`MiniGrid` takes."""
    try:
        import envpool
    except ImportError as error:
        raise ImportError(
            "MiniGrid needs the minigrid extra: run `pip install envpool`."
        ) from error
    return [name for name in envpool.list_all_envs() if name.startswith("MiniGrid-")]


class MiniGrid(BatchedEnv):
    """Copies of one of MiniGrid's registered tasks, in EnvPool's C++.

    ``"observation"`` is the agent's ``[7, 7, 3]`` symbolic view. The mission's text is left out, so
    tasks that turn on it cannot be solved. For your own tasks, use :meth:`GymVectorEnv.from_id`,
    which gives the same observations.

    Args:
        task: such as ``"MiniGrid-DoorKey-8x8-v0"``.
        num_envs: the grids that step together.
        max_steps: replaces the task's time limit, on which its reward also depends.
        seed: fixes the layouts. By default it is drawn from torch's generator.
        device: where the tensors go.

    Example:
        >>> MiniGrid("MiniGrid-DoorKey-8x8-v0", num_envs=2).rollout(3)["observation"].shape
        torch.Size([2, 3, 7, 7, 3])
    """

    def __init__(
        self,
        task: str,
        num_envs: int = 1,
        *,
        max_steps: int | None = None,
        seed: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        if task not in (tasks := envpool_tasks()):
            close = difflib.get_close_matches(task, tasks, n=2, cutoff=0)
            raise ValueError(f"EnvPool has no task {task!r}. Try {' or '.join(close)}.")
        import envpool

        limit = {} if max_steps is None else {"max_episode_steps": max_steps}
        spec = envpool.make_spec(task, **limit)
        shape = spec.gymnasium_observation_space["image"].shape
        high = torch.tensor(LARGEST_CODES, dtype=torch.uint8).expand(shape)
        view = Bounded(torch.zeros_like(high), high.clone(), shape, dtype=torch.uint8)
        super().__init__(num_envs, view, Categorical(int(spec.gymnasium_action_space.n)), device)
        self.task, self.max_steps = task, spec.config.max_episode_steps
        self._views = np.zeros((num_envs, *shape), dtype=np.uint8)
        self.grid = Grid.of_squares(*[_LONGEST_SIDE] * 2)
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        self._pool = make_pool(
            self.task,
            self.num_envs,
            seed,
            # A step takes microseconds, so more threads would only contend with torch's.
            num_threads=1,
            max_episode_steps=self.max_steps,
            render_mode="rgb_array",
        )

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        # Left alone, EnvPool would spend the next step on the reset, and drop its action.
        ids = np.flatnonzero(rows.cpu().numpy()).astype(np.int32)
        if len(ids):
            seen, info = self._pool.reset(env_id=ids)
            self._views[info["env_id"]] = seen["image"]
        return {"observation": torch.tensor(self._views, device=self.device)}

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if (active := tensordict.get("_step", None)) is not None and not active.all():
            raise NotImplementedError("All grids step together: use break_when_any_done=False.")
        actions = tensordict.get("action").cpu().numpy().astype(np.int32)
        seen, reward, terminated, truncated, info = self._pool.step(actions)
        self._places = info["agent_pos"]
        # EnvPool calls a goal on the last allowed step a truncation. Only an ending pays.
        outcome = (reward, terminated | (truncated & (reward != 0)), truncated)
        self._views[:] = seen["image"]
        parts = (torch.tensor(part, device=self.device) for part in (self._views, *outcome))
        return self._transition(*parts)

    def place(self) -> Tensor:
        return torch.tensor(self._places)

    def draw(self) -> np.ndarray:
        return np.asarray(self._pool.render(env_ids=[0]))[0]
