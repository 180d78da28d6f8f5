"""The DeepMind Control Suite, from state, through EnvPool."""

import difflib

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Unbounded

from trl_explore.envs.batched import BatchedEnv, spread_seeds


class DMControl(BatchedEnv):
    """Copies of one task of the suite. The observation is all its parts, as one float32 vector.

    A step repeats its action, and sums the rewards. The time limit is a truncation. It needs the
    ``dmc`` extra.

    Args:
        task: ``"cartpole_swingup"``, or EnvPool's ``"CartpoleSwingup-v1"``.
        num_envs: the copies that step together.
        action_repeat: the simulator's steps in one of ours.
        max_steps: the time limit, in our steps. By default, 1,000 of the simulator's.
        seed: fixes the starts. By default it comes from torch's generator.
        device: where the tensors go.

    Example:
        >>> DMControl("cartpole_swingup", num_envs=2).rollout(3)["observation"].shape
        torch.Size([2, 3, 5])
    """

    rules = None  # A world model must learn its rewards.

    def __init__(
        self,
        task: str,
        num_envs: int = 1,
        *,
        action_repeat: int = 2,
        max_steps: int | None = None,
        seed: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        try:
            import envpool
        except ImportError as error:
            raise ImportError("This needs the dmc extra: run `pip install envpool`.") from error

        if action_repeat < 1:
            raise ValueError(f"action_repeat must be at least 1, got {action_repeat}.")
        known = envpool.registration.registry.specs
        tasks = {
            _plain(name): name for name, spec in known.items() if spec[0] == "envpool.mujoco.dmc"
        }
        if _plain(task) not in tasks:
            close = difflib.get_close_matches(_plain(task), tasks, n=2, cutoff=0)
            raise ValueError(
                f"The suite has no task {task!r}. Try {' or '.join(map(tasks.__getitem__, close))}."
            )
        name, spec = tasks[_plain(task)], envpool.make_spec(tasks[_plain(task)])
        size = sum(int(np.prod(part.shape)) for part in spec.gymnasium_observation_space.values())
        space = spec.gymnasium_action_space
        bounds = (torch.tensor(x, dtype=torch.float32) for x in (space.low, space.high))
        super().__init__(num_envs, Unbounded(size), Bounded(*bounds, space.shape), device)
        self.task, self.frames_per_step = name, action_repeat
        self.max_steps = max_steps or -(-1000 // action_repeat)
        self._seen = np.zeros((num_envs, size), dtype=np.float32)
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        import envpool

        self._pool = envpool.make_gymnasium(
            self.task,
            num_envs=self.num_envs,
            seed=(spread_seeds(seed, self.num_envs) >> 1).tolist(),
            num_threads=min(self.num_envs, torch.get_num_threads()),
            max_episode_steps=(self.max_steps or 0) * self.frames_per_step,
        )

    def _keep(self, parts: dict[str, np.ndarray], ids: np.ndarray) -> None:
        self._seen[ids] = np.concatenate([x.reshape(len(ids), -1) for x in parts.values()], axis=1)

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        if len(ids := np.flatnonzero(self.on_the_host(rows).numpy()).astype(np.int32)):
            parts, info = self._pool.reset(env_id=ids)
            self._keep(parts, info["env_id"])
        return {"observation": torch.tensor(self._seen, device=self.device)}

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = self._action_of_all(tensordict).cpu().double().numpy()
        total, flags = np.zeros(self.num_envs, np.float32), np.zeros((2, self.num_envs), bool)
        for _ in range(self.frames_per_step):
            # One that has ended must wait, or EnvPool would reset it.
            if len(ids := np.flatnonzero(~flags.any(0)).astype(np.int32)):
                parts, reward, terminated, truncated, info = self._pool.step(actions[ids], ids)
                self._keep(parts, ids := info["env_id"])
                total[ids] += reward
                flags[:, ids] = terminated & ~truncated, truncated
        return self._transition(*map(torch.tensor, (self._seen, total, *flags)))


def _plain(name: str) -> str:
    return name.removesuffix("-v1").replace("_", "").replace("-", "").lower()
