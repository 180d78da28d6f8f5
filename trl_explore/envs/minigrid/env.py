"""MiniGrid's tasks as a TorchRL env."""

import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical, Unbounded

from trl_explore.envs.adapters.gym_families import minigrid_codes
from trl_explore.envs.batched import BatchedEnv, seed_or_random
from trl_explore.envs.minigrid.backends import (
    Backend,
    InEnvPool,
    InThePackage,
    is_only_in_envpool,
    make_task,
)
from trl_explore.envs.minigrid.in_torch import InTorch, steps_in_torch
from trl_explore.envs.notes import Grid

BACKENDS = ("auto", "torch", "package", "envpool")


class MiniGrid(BatchedEnv):
    """Copies of one of MiniGrid's registered tasks, with a new layout in every episode.

    ``"observation"`` is the agent's ``[7, 7, 3]`` symbolic view. The mission's text is left out, so
    tasks that depend on it cannot be solved.

    Args:
        task: such as ``"MiniGrid-DoorKey-8x8-v0"``.
        num_envs: the grids that step together.
        max_steps: replaces the task's time limit, on which its reward also depends.
        seed: fixes the layouts and the noise. By default it comes from torch's generator.
        device: where the tensors go.
        backend: ``"torch"`` steps the ``minigrid`` package's layouts as one batch on ``device``.
            ``"package"`` gives the same episodes from the package itself, and has every task.
            ``"envpool"`` is another implementation, in which most MultiRoom-N6 layouts cannot be
            solved. ``"auto"`` takes the first of the three that has the task.
        noise: the standard deviation of Gaussian noise on the view's codes, which are then floats.
        stagger: whether each copy's first episode is truncated at a different step. Until an agent
            succeeds, all copies would otherwise be at the same stage of their episodes.

    Example:
        >>> MiniGrid("MiniGrid-DoorKey-8x8-v0", num_envs=2).rollout(3)["observation"].shape
        torch.Size([2, 3, 7, 7, 3])
    """

    max_steps: int

    def __init__(
        self,
        task: str,
        num_envs: int = 1,
        *,
        max_steps: int | None = None,
        seed: int | None = None,
        device: torch.device | str = "cpu",
        backend: str = "auto",
        noise: float = 0.0,
        stagger: bool = False,
    ) -> None:
        if num_envs < 1:
            raise ValueError(f"num_envs must be at least 1, got {num_envs}.")
        if not 0 <= noise < math.inf:
            raise ValueError(f"noise must be a finite number from 0 up, got {noise}.")
        grids = _backend(backend, task, num_envs, max_steps, torch.device(device))
        high = torch.tensor(minigrid_codes(), dtype=torch.uint8).expand(grids.view_shape)
        codes = Bounded(torch.zeros_like(high), high.clone(), high.shape, dtype=torch.uint8)
        view = Unbounded(high.shape) if noise else codes
        super().__init__(num_envs, view, Categorical(grids.num_actions), device)
        self.task, self.noise, self.backend, self.max_steps = task, noise, grids, grids.max_steps
        self.grid = Grid.of_squares(*grids.size)
        self.stagger, self.steps_in_a_graph = stagger, isinstance(grids, InTorch)
        for name in ("noise", "first_noise") if noise else ():
            self._add_supply(name, self._new_noise, num_envs)
        if isinstance(grids, InTorch):
            self.supplies["layouts"] = grids.layouts
        # The steps until each first episode is cut short, or 0 once that is over.
        place = self.device if self.steps_in_a_graph else "cpu"
        self._left = torch.zeros(num_envs, dtype=torch.long, device=place)
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        seed = seed_or_random(seed)
        super()._set_seed(seed)
        self.backend.seed(seed)
        shares = torch.arange(self.num_envs, 0, -1, device=self._left.device) * self.stagger
        self._left.copy_((shares * self.max_steps + self.num_envs - 1) // self.num_envs)

    def _new_noise(self, generator: torch.Generator) -> list[Tensor]:
        shape = (self.num_envs, *self.backend.view_shape)
        return [self.noise * torch.randn(shape, generator=generator)]

    def _seen(self, views: Tensor, supply: str, rows: Tensor) -> Tensor:
        if not self.noise:
            return views
        return views.to(self.device) + self.supplies[supply].take(rows)[0].to(self.device)

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        rows = rows if self.steps_in_a_graph else self.on_the_host(rows)
        seen = self._seen(self.backend.restart(rows), "first_noise", rows)
        return {"observation": seen.to(self.device)}

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        views, reward, terminated, truncated = self.backend.step(self._action_of_all(tensordict))
        if self.stagger:
            truncated = truncated | (self._left == 1)
            self._left.copy_((self._left - 1).relu() * ~terminated)
        seen = self._seen(views, "noise", torch.ones_like(terminated))
        return self._transition(seen, reward, terminated, truncated)

    def place(self) -> Tensor:
        return self.backend.place()

    def draw(self) -> np.ndarray:
        return self.backend.draw()

    def snapshot(self) -> dict[str, Any] | None:
        state = self.backend.snapshot()
        own = {name: x.snapshot() for name, x in self.supplies.items() if name != "layouts"}
        return None if state is None else state | own | {"left": self._left.clone()}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        self.backend.restore(snapshot)
        for name in self.supplies.keys() - {"layouts"}:
            self.supplies[name].restore(snapshot[name])
        self._left.copy_(snapshot["left"])
        return True


def _backend(
    name: str, task: str, num_envs: int, max_steps: int | None, device: torch.device
) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, got {name!r}.")
    if name == "envpool" or (name == "auto" and is_only_in_envpool(task)):
        return InEnvPool(task, num_envs, max_steps)
    if name != "package" and steps_in_torch(example := make_task(task, max_steps)):
        return InTorch(example, num_envs, device)
    if name == "torch":
        raise ValueError(f"{task} has rules of its own, so it needs the backend auto or package.")
    return InThePackage(task, num_envs, max_steps)
