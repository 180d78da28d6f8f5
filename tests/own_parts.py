"""Bonuses and encoders as a user would write them, some with a user's mistakes."""

import math
import random
from typing import ClassVar

import torch
from torch import nn

from trl_explore.transforms import BonusStep, EpisodicReward, IntrinsicReward, Option, RIDEReward


class Change(IntrinsicReward):
    """It has no weights, state or `from_env`."""

    options: ClassVar = {"power": Option("the exponent of the change", above=0)}

    def __init__(self, power=1.0, **options):
        super().__init__(**options)
        self.power = power

    def encode(self, observation, action, next_observation):
        change = (next_observation.float() - observation.float()).abs()
        return {"change": change.flatten(action.ndim).mean(-1) ** self.power}

    def step(self, inputs, state):
        return BonusStep(inputs["change"], {}, state)


class Rebuild(IntrinsicReward):
    """It has weights and a state."""

    def __init__(self, size, width=2, **options):
        super().__init__(**options)
        self.net = nn.Sequential(nn.Linear(size, width), nn.Tanh(), nn.Linear(width, size))

    @classmethod
    def from_env(cls, env, **options):
        return cls(env.observation_spec["observation"].shape[-1], **options)

    def initial_state(self):
        return {"average": self.scale.new_zeros(1)}

    def encode(self, observation, action, next_observation):
        seen = next_observation.float()
        return {"error": (self.net(seen) - seen).square().mean(-1)}

    def step(self, inputs, state):
        rise = inputs["error"].detach().unsqueeze(-1) - state["average"]
        average = state["average"] + 0.1 * rise
        return BonusStep(rise[:, 0].relu(), {"loss_rebuild": inputs["error"]}, {"average": average})


class RIDE(RIDEReward):
    pass


class FirstVisit(EpisodicReward):
    def remember(self, values, starts, valid, memory):
        return self.earlier_visits(values, starts, memory) == 0

    def encode(self, observation, action, next_observation):
        return {"one": torch.ones_like(action, dtype=torch.float32)}

    def step(self, inputs, state):
        return BonusStep(self.times_factor(inputs["one"], inputs), {}, state)


class Branching(Rebuild):
    def encode(self, observation, action, next_observation):
        if next_observation.float().sum() < -1e9:
            raise ValueError
        return super().encode(observation, action, next_observation)


class Counting(Rebuild):
    calls = 0

    def encode(self, *values):
        self.calls += 1
        return {"error": super().encode(*values)["error"] / self.calls}


class Rebinding(Rebuild):
    def encode(self, *values):
        weight = next(self.parameters())
        weight.data = 0.9 * weight.data
        return super().encode(*values)


class Sampling(Rebuild):
    def encode(self, *values):
        return {"error": super().encode(*values)["error"] * random.random()}


class DropsOptions(Change):
    def __init__(self, **options):
        super().__init__()


class TakesNoOptions(Change):
    def __init__(self, power=1.0):
        super().__init__(power)


class Small(nn.Module):
    """It has batch norm and dropout, and insists on the promised inputs."""

    def __init__(self, shape, width=6):
        super().__init__()
        self.shape, self.gain = shape, nn.Parameter(torch.full((), 3.0))
        is_image = len(shape) == 3 and shape[-1] > 30
        self.first = nn.Conv2d(shape[0], 2, 12, 12) if is_image else nn.Identity()
        size = self.first(torch.zeros(1, *shape)).numel()
        self.linear, self.norm = nn.Linear(size, width), nn.BatchNorm1d(width)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        assert x.dtype == torch.float32 and x.shape[1:] == self.shape
        x = self.first(x)
        return self.dropout(self.norm(self.gain * self.linear(x.reshape(len(x), -1))))


class ThroughLists(nn.Linear):
    def __init__(self, shape):
        super().__init__(math.prod(shape), 4)

    def forward(self, x):
        return super().forward(torch.tensor(x.flatten(1).tolist()))


class Unflattened(nn.Module):
    def __init__(self, shape):
        super().__init__()

    def forward(self, x):
        return x.unsqueeze(1)


def not_a_class(*arguments, **options):
    raise SystemExit("It was called.")


class Twin(Rebuild):
    def step(self, inputs, state):
        reward, terms, state = super().step(inputs, state)
        return BonusStep(reward, terms | {"frames": reward}, state)


class Projection(Change):
    """Its lazy layer stays random."""

    def __init__(self, **options):
        super().__init__(**options)
        self.net = nn.Sequential(nn.LazyLinear(3), nn.Tanh())

    def encode(self, observation, action, next_observation):
        assert not self.net.training
        return {"change": self.net(next_observation.float()).norm(dim=-1)}


class MeanLoss(Rebuild):
    def step(self, inputs, state):
        return BonusStep(inputs["error"], {"loss_mean": inputs["error"].mean()}, state)


class Pretrained(nn.Sequential):
    def __init__(self, shape, head=True):
        super().__init__(nn.Flatten(), nn.Linear(math.prod(shape), 4).requires_grad_(False))
        nn.init.constant_(self[1].bias, 0.125)
        self.extend([nn.Linear(4, 4)] * head)
