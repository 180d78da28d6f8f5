"""Crafter, with its official score. It needs the ``crafter`` extra."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Bounded, Categorical

from trl_explore.envs.batched import BatchedEnv, spread_seeds

ACHIEVEMENTS = "Achievements/"  # What Craftax's keys of `info` begin with.


class Crafter(BatchedEnv):
    """Copies of Crafter (Hafner 2021, arXiv:2109.06780), as ``[64, 64, 3]`` uint8 images.

    Death terminates, and the time limit truncates. ``"achievements"`` says which of the 22 the
    episode has unlocked so far. A new world takes about a second to make.

    Args:
        num_envs: the worlds that step together.
        max_steps: the time limit.
        seed: fixes the worlds and all that happens in them. By default it
            comes from torch's generator.
        device: where the tensors go.

    Attributes:
        achievement_names: in the order of ``"achievements"``.
    """

    def __init__(
        self,
        num_envs: int = 1,
        *,
        max_steps: int = 10_000,
        seed: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        try:
            import crafter
        except ImportError as error:
            raise ImportError("This needs the crafter extra: run `pip install crafter`.") from error

        picture = Bounded(0, 255, (64, 64, 3), dtype=torch.uint8)
        super().__init__(num_envs, picture, Categorical(len(crafter.constants.actions)), device)
        self.max_steps, self.achievement_names = max_steps, list(crafter.constants.achievements)
        self._add_observations(achievements=Binary(len(self.achievement_names), dtype=torch.bool))
        self._pictures = np.zeros((num_envs, *picture.shape), dtype=np.uint8)
        self._unlocked = np.zeros((num_envs, len(self.achievement_names)), dtype=bool)
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        seeds = spread_seeds(seed, self.num_envs).tolist()
        self._worlds: list[Any] = [_world(self.max_steps, own) for own in seeds]

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        for row in self.on_the_host(rows).nonzero().flatten().tolist():
            self._pictures[row], self._unlocked[row] = self._worlds[row].reset(), False
        arrays = {"observation": self._pictures, "achievements": self._unlocked}
        return dict(self._on_the_device({k: torch.tensor(x) for k, x in arrays.items()}).items())

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        outcomes = []
        for row, action in enumerate(self._action_of_all(tensordict).tolist()):
            self._pictures[row], reward, done, info = self._worlds[row].step(action)
            self._unlocked[row] = [info["achievements"][x] > 0 for x in self.achievement_names]
            is_dead = info["discount"] == 0
            outcomes.append((float(reward), is_dead, bool(done) and not is_dead))
        columns = map(torch.tensor, (self._pictures, *zip(*outcomes, strict=True)))
        return self._transition(*columns, achievements=torch.tensor(self._unlocked))

    def draw(self) -> np.ndarray:
        return self._pictures[0].repeat(4, 0).repeat(4, 1)


def _world(length: int | None, seed: int) -> Any:
    import crafter

    class Repeatable(crafter.Env):
        def _balance_chunk(self, chunk: Any, objects: Any) -> None:
            # Crafter picks the creature to remove from a set, whose order changes between runs.
            super()._balance_chunk(chunk, sorted(objects, key=lambda x: tuple(x.pos)))

    return Repeatable(length=length, seed=seed)


def crafter_score(percentages: Tensor) -> float:
    """Return ``exp(mean_i ln(1 + s_i)) - 1`` over each achievement's percentage of episodes."""
    return percentages.log1p().mean().expm1().item()


class CrafterScore:
    """Crafter's score over all the episodes of training, as its benchmark defines it.

    Example:
        >>> score = CrafterScore(["wood", "diamond"])
        >>> score.load_state_dict({"episodes": 100, "unlocked": torch.tensor([99, 0])})
        >>> round(score.figures()["crafter_score"], 4)
        9.0
    """

    def __init__(self, names: list[str]) -> None:
        self.names, self.episodes = names, 0
        self.unlocked = torch.zeros(len(names), dtype=torch.long)

    def add(self, rollout: TensorDictBase) -> None:
        ended = rollout["next", "achievements"][rollout["next", "done"].squeeze(-1)].cpu()
        self.episodes, self.unlocked = self.episodes + len(ended), self.unlocked + ended.sum(0)

    def figures(self) -> dict[str, Any]:
        rates = 100 * self.unlocked.double() / max(1, self.episodes)
        return {
            "crafter_score": crafter_score(rates),
            "crafter_episodes": self.episodes,
            "crafter_success_percent": dict(zip(self.names, rates.tolist(), strict=True)),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"episodes": self.episodes, "unlocked": self.unlocked}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.episodes, self.unlocked = state["episodes"], state["unlocked"].clone()
