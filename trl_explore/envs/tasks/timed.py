"""The base of our tasks with irregular gaps between decisions."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Unbounded

from trl_explore.envs.tasks.tensor_env import TensorEnv
from trl_explore.modules import Rules
from trl_explore.transforms.keys import ELAPSED_KEY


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
