"""The bases of tasks whose whole state is a few tensors, with regular steps or with gaps."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, TensorSpec, Unbounded

from trl_explore.envs.batched import BatchedEnv, seed_or_random
from trl_explore.functional.masks import select
from trl_explore.modules import Rules
from trl_explore.transforms.keys import ELAPSED_KEY


class TensorEnv(BatchedEnv):
    """A batched env with its own generator, which can be paused, saved and restored.

    A subclass writes :meth:`_first_states`, :meth:`_observe`, and a ``_step`` that calls
    :meth:`_advance`.

    Attributes:
        states: each part of the state, with a row for each env. They are replaced, never changed.
    """

    def __init__(
        self,
        num_envs: int,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        seed: int | None,
        device: torch.device | str,
    ) -> None:
        super().__init__(num_envs, observation_spec, action_spec, device)
        self.states: dict[str, Tensor] = {}
        self._set_seed(seed)

    def _first_states(self) -> dict[str, Tensor]:
        """Sample a start for every env."""
        raise NotImplementedError

    def _observe(self) -> Tensor:
        raise NotImplementedError

    def _set_seed(self, seed: int | None) -> None:
        self._generator = torch.Generator().manual_seed(seed_or_random(seed))

    def _uniform(self, *shape: int) -> Tensor:
        """Sample ``[num_envs, *shape]`` numbers in [0, 1), the same on any device."""
        return torch.rand(self.num_envs, *shape, generator=self._generator).to(self.device)

    def _replace(self, rows: Tensor | None, new: dict[str, Tensor]) -> None:
        if rows is not None and self.states:
            new = {name: select(rows.flatten(), x, self.states[name]) for name, x in new.items()}
        self.states = self.states | new

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        self._replace(rows, self._first_states())
        return {"observation": self._observe()}

    def _advance(self, tensordict: TensorDictBase, **new: Tensor) -> None:
        """Take the new state, except in envs that TorchRL has paused through ``"_step"``."""
        self._replace(tensordict.get("_step", None), new)

    def snapshot(self) -> dict[str, Any]:
        return {"states": dict(self.states), "generator": self._generator.get_state()}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        self.states = {name: x.to(self.device, copy=True) for name, x in snapshot["states"].items()}
        self._generator.set_state(snapshot["generator"].clone())
        return True


class TimedEnv(TensorEnv):
    """A semi-Markov task: after each decision, the env samples how many ticks the action is held.

    ``("next", "elapsed")`` is that gap, shaped like the reward. An agent may choose it, by giving
    ``"gap"`` beside its action. The reward and termination come from ``rules``, and reaching
    ``rules.time_limit`` ticks or ``max_steps`` decisions is a truncation.

    A subclass writes :meth:`_first_state` and :meth:`_tick`.

    Args:
        rules: what is known of the task.
        observation_size: the width of an observation.
        num_actions: the number of discrete actions.
        num_envs: the envs that step together.
        max_steps: the most decisions in an episode.
        seed: fixes the starts, gaps and noise. By default it comes from torch's generator.
        device: where the envs live.
    """

    def __init__(
        self,
        rules: Rules,
        observation_size: int,
        num_actions: int,
        num_envs: int,
        max_steps: int | None,
        seed: int | None,
        device: torch.device | str,
    ) -> None:
        if max_steps is not None and max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, got {max_steps}.")
        spec = Unbounded(observation_size)
        super().__init__(num_envs, spec, Categorical(num_actions), seed, device)
        self.rules, self.most_decisions = rules, max_steps
        self._add_observations(**{ELAPSED_KEY: Unbounded(1)})

    def _first_state(self) -> Tensor:
        raise NotImplementedError

    def _tick(self, state: Tensor, action: Tensor) -> Tensor:
        raise NotImplementedError

    def _view(self, state: Tensor) -> Tensor:
        return state.float()

    def _gap_range(self, state: Tensor, action: Tensor) -> tuple[Tensor | float, Tensor | float]:
        return self.rules.gaps

    def _hold(self, state: Tensor, action: Tensor, gaps: Tensor) -> Tensor:
        for tick in range(int(gaps.max())):
            state = torch.where((gaps > tick).unsqueeze(1), self._tick(state, action), state)
        return state

    def _first_states(self) -> dict[str, Tensor]:
        zeros = torch.zeros(self.num_envs, device=self.device)
        return {"state": self._first_state(), "time": zeros, "decisions": zeros}

    def _observe(self) -> Tensor:
        return self._view(self.states["state"])

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        return super()._restart(rows) | {ELAPSED_KEY: torch.zeros_like(rows).float().unsqueeze(1)}

    def _draw_gaps(self, action: Tensor) -> Tensor:
        low, high = self._gap_range(self.states["state"], action)
        return (self._uniform() * (high - low + 1)).floor() + low

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        action, now, before = tensordict.get("action"), self.states, self._observe()
        gaps = self._draw_gaps(action)
        if (chosen := tensordict.get("gap", None)) is not None:
            gaps = chosen.reshape(-1).float()
            if not (is_fine := (gaps >= 0) & (gaps.frac() == 0)).all():
                row = int((~is_fine).nonzero()[0])
                raise ValueError(f"The gap of env {row} is {gaps[row]:g}: it must be whole ticks.")
        state, time = self._hold(now["state"], action, gaps), now["time"] + gaps
        self._advance(tensordict, state=state, time=time, decisions=now["decisions"] + 1)
        after = self._observe()
        terminated, truncated = self.rules.terminal(after), time >= self.rules.time_limit
        if self.most_decisions is not None:
            truncated = truncated | (self.states["decisions"] >= self.most_decisions)
        reward = self.rules.reward(before, action, after, gaps)
        step = self._transition(after, reward, terminated, truncated & ~terminated)
        return step.set(ELAPSED_KEY, gaps.unsqueeze(1))

    def foresee(self, action: Tensor, ticks: int) -> Tensor:
        """Return ``[num_envs, ticks, D]``: what each tick of the next step would show.

        It is an oracle, with the noise that the step will have. The env is left as it was.
        """
        drawn, state = self._generator.get_state(), self.states["state"]
        ones = torch.ones_like(self._draw_gaps(action))
        path = [self._view(state := self._hold(state, action, ones)) for _ in range(ticks)]
        self._generator.set_state(drawn)
        return torch.stack(path, dim=1)
