"""What steps a batch of MiniGrid's tasks, and the backends that use `minigrid` and EnvPool."""

import difflib
import importlib.util
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_explore.envs.batched import spread_seeds

Outcome = tuple[Tensor, Tensor, Tensor, Tensor]


class Backend:
    """Copies of one task.

    Attributes:
        view_shape: of one agent's view.
        size: the grid's width and height.
    """

    view_shape: tuple[int, ...]
    size: tuple[int, int]
    num_actions: int
    max_steps: int

    def seed(self, seed: int) -> None:
        self._seed, self._episodes = seed, 0

    def _next_seed(self) -> int:
        """Each episode has its own, which the package's ``reset`` would turn into its layout."""
        self._episodes += 1
        return (self._seed << 40) + self._episodes

    def restart(self, rows: Tensor) -> Tensor:
        """Begin new episodes where ``rows`` is true, and return all envs' views."""
        raise NotImplementedError

    def step(self, action: Tensor) -> Outcome:
        """Return the views, the rewards, and which episodes terminate or are truncated."""
        raise NotImplementedError

    def place(self) -> Tensor:
        raise NotImplementedError

    def draw(self) -> np.ndarray:
        raise NotImplementedError

    def snapshot(self) -> dict[str, Any] | None:
        return {"seed": self._seed, "episodes": self._episodes}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._seed, self._episodes = snapshot["seed"], snapshot["episodes"]


def make_task(task: str, max_steps: int | None) -> Any:
    """Return one copy of a registered task, without Gymnasium's wrappers."""
    import gymnasium
    from minigrid.minigrid_env import MiniGridEnv

    if task not in gymnasium.registry:
        known = [name for name in gymnasium.registry if name.startswith(("MiniGrid-", "BabyAI-"))]
        close = difflib.get_close_matches(task, known, n=2, cutoff=0)
        raise ValueError(f"MiniGrid has no task {task!r}. Try {' or '.join(close)}.")
    made = gymnasium.make(task, disable_env_checker=True)
    env: Any = made.unwrapped
    if not issubclass(type(env), MiniGridEnv) or getattr(made, "env", env) is not env:
        raise ValueError(f"{task} is not a plain MiniGridEnv, so use it as a Gymnasium env.")
    if max_steps is not None:
        env.max_steps, env.fixed_max_steps = max_steps, True  # Or BabyAI would set its own.
    return env


def picture_of(env: Any) -> np.ndarray:
    return env.get_frame(tile_size=min(32, 416 // max(env.width, env.height)))


class InThePackage(Backend):
    """The package's own envs, one after another. They are restored by playing their episodes."""

    def __init__(self, task: str, num_envs: int, max_steps: int | None) -> None:
        self._envs = [make_task(task, max_steps) for _ in range(num_envs)]
        (first := self._envs[0]).reset(seed=0)  # BabyAI's time limit follows from a layout.
        self.view_shape = first.observation_space["image"].shape
        self.size = (first.width, first.height)
        self.num_actions, self.max_steps = int(first.action_space.n), first.max_steps
        self._views = np.zeros((num_envs, *self.view_shape), np.uint8)
        # For each env, its episode's number and then its actions.
        self._played: list[list[int]] = [[] for _ in self._envs]

    def restart(self, rows: Tensor) -> Tensor:
        for row in rows.nonzero()[:, 0].tolist():
            self._views[row] = self._envs[row].reset(seed=self._next_seed())[0]["image"]
            self._played[row] = [self._episodes]
        return torch.tensor(self._views)

    def _step_one(self, row: int, action: int) -> tuple[float, bool, bool]:
        seen, reward, terminated, truncated, _ = self._envs[row].step(action)
        self._views[row] = seen["image"]
        self._played[row].append(action)
        return float(reward), bool(terminated), bool(truncated)

    def step(self, action: Tensor) -> Outcome:
        outcomes = [self._step_one(row, own) for row, own in enumerate(action.tolist())]
        reward, terminated, truncated = map(torch.tensor, zip(*outcomes, strict=True))
        return torch.tensor(self._views), reward, terminated, truncated

    def place(self) -> Tensor:
        return torch.tensor(np.array([env.agent_pos for env in self._envs]))

    def draw(self) -> np.ndarray:
        return picture_of(self._envs[0])

    def snapshot(self) -> dict[str, Any]:
        return (super().snapshot() or {}) | {"played": [torch.tensor(x) for x in self._played]}

    def restore(self, snapshot: dict[str, Any]) -> None:
        for row, played in enumerate(x.tolist() for x in snapshot["played"]):
            if played:
                self._seed, self._episodes = snapshot["seed"], played[0] - 1
                self.restart(torch.arange(len(self._envs)) == row)
                for action in played[1:]:
                    self._step_one(row, action)
        super().restore(snapshot)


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
    """EnvPool's C++ port, whose layouts differ from the package's. Its state cannot be saved."""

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

    def seed(self, seed: int) -> None:
        import envpool

        self._pool = envpool.make_gymnasium(
            self._task,
            num_envs=len(self._views),
            seed=(spread_seeds(seed, len(self._views)) >> 1).tolist(),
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
