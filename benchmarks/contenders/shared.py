"""What the two baselines share: the published setting, the small layers, and the loss.

Both are spared work that ours does. They treat a truncation as a termination, do not score an
episode's last observation, and never pad or mask a window.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.modules.functional import signed_hyperbolic, signed_parabolic

ENVS, STEPS_PER_UPDATE, CAPACITY, WARMUP = 8, 4, 100_000, 10_000
BURN_IN, UNROLL, BATCH, HIDDEN = 16, 32, 32, 128
GAMMA, TAU, EPSILON = 0.99, 0.05, 0.01
LENGTH = BURN_IN + UNROLL + 1  # One more step to bootstrap from.


def head(outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, outputs))


class Recurrent(nn.Module):
    """A layer and a GRU. Baselines differ in the GRU, and in how they run it over a window."""

    def __init__(self, inputs: int, gru: Any, heads: dict[str, int]) -> None:
        super().__init__()
        self.input, self.gru = nn.Sequential(nn.Linear(inputs, 32), nn.ReLU()), gru
        self.heads = nn.ModuleDict({name: head(outputs) for name, outputs in heads.items()})

    def q_values(self, state: Tensor) -> Tensor:
        advantage = self.heads["advantage"](state)
        return self.heads["value"](state) + advantage - advantage.mean(-1, keepdim=True)

    def prediction(self, state: Tensor) -> Tensor:
        return self.heads["prediction"](state).sigmoid()


class Learner:
    """The networks and one update. A subclass gives the GRU and says how to run it."""

    def __init__(self, device: str) -> None:
        self.q = Recurrent(9, self.make_gru("q"), {"value": 1, "advantage": 4}).to(device)
        self.predictor = Recurrent(8, self.make_gru("predictor"), {"prediction": 4}).to(device)
        self.target = copy.deepcopy(self.q).requires_grad_(False)
        weights = [*self.q.parameters(), *self.predictor.parameters()]
        self.adam = torch.optim.Adam(weights, lr=5e-4, eps=1e-3, fused=True)
        self.mean, self.std = torch.zeros((), device=device), torch.ones((), device=device)

    def make_gru(self, name: str) -> nn.Module:
        raise NotImplementedError

    def run(self, net: Recurrent, inputs: Tensor, state: Tensor | None, starts: Tensor) -> Tensor:
        """Return ``[B, T, H]`` states. None is a zero start state."""
        raise NotImplementedError

    def total_reward(self, reward: Tensor, error: Tensor) -> Tensor:
        return reward + (error - self.mean) / self.std

    def _unroll(self, net: Recurrent, inputs: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            warm = self.run(net, net.input(inputs[:, :BURN_IN]), None, starts[:, :BURN_IN])
        return warm, self.run(net, net.input(inputs[:, BURN_IN:]), warm[:, -1], starts[:, BURN_IN:])

    def compile(self, *methods: str) -> None:
        """Graph breaks are allowed, since ``nn.GRU`` makes one."""
        for name in methods:
            setattr(self, name, torch.compile(getattr(self, name)))

    def loss(self, observation: Tensor, action: Tensor, reward: Tensor, done: Tensor) -> Tensor:
        one_hot = nn.functional.one_hot(action, 4).float()
        goes_on, starts = ~done[:, :-1], nn.functional.pad(done[:, :-1], (1, 0))
        seen = torch.cat([observation, one_hot], -1)[:, :-1]
        warm, states = self._unroll(self.predictor, seen, starts[:, :-1])
        with torch.no_grad():
            early = self.predictor.prediction(warm)
        predicted = torch.cat([early, self.predictor.prediction(states)], 1)
        error = (predicted - observation[:, 1:]).square().mean(-1) * goes_on
        with torch.no_grad():
            self.mean.lerp_(error.mean(), 0.01)
            self.std.lerp_(error.std(), 0.01)
            total = self.total_reward(reward[:, :-1], error)

        previous = torch.cat([one_hot[:, :-1], total.unsqueeze(-1)], -1) * goes_on.unsqueeze(-1)
        inputs = torch.cat([observation, nn.functional.pad(previous, (0, 0, 1, 0))], -1)
        q_values = self.q.q_values(self._unroll(self.q, inputs, starts)[1])
        with torch.no_grad():
            later = self.target.q_values(self._unroll(self.target, inputs, starts)[1][:, 1:])
            value = later.gather(-1, q_values[:, 1:].argmax(-1, keepdim=True)).squeeze(-1)
            future = GAMMA * signed_parabolic(value) * goes_on[:, BURN_IN:]
            target = signed_hyperbolic(total[:, BURN_IN:] + future)
        chosen = q_values[:, :-1].gather(-1, action[:, BURN_IN:-1, None]).squeeze(-1)
        return (target - chosen).square().sum(1).mean() + error[:, BURN_IN:].mean()

    def update(self, *steps: Tensor) -> None:
        """Learn from ``[BATCH, LENGTH]`` steps."""
        self.adam.zero_grad()
        self.loss(*steps).backward()
        for net in (self.q, self.predictor):
            nn.utils.clip_grad_norm_(net.parameters(), 40, foreach=True)
        self.adam.step()
        with torch.no_grad():
            torch._foreach_lerp_(list(self.target.parameters()), list(self.q.parameters()), TAU)


def epsilon_greedy(q_values: Tensor) -> Tensor:
    greedy = q_values.argmax(-1)
    explore = torch.rand(greedy.shape, device=greedy.device) < EPSILON
    return torch.where(explore, torch.randint_like(greedy, 4), greedy)
