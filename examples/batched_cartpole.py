"""CartPole as a batched TorchRL env that steps inside a recipe's compiled graph.

trl-explore dqn env=torchrl env.id=examples.batched_cartpole:CartPole env.in_graph=true \\
    env.max_steps=500
"""

import math

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

GRAVITY, FORCE, SECONDS = 9.8, 10.0, 0.02
TOTAL_MASS, POLE_MASS, HALF_POLE = 1.1, 0.1, 0.5


class CartPole(EnvBase):
    """The task of Barto, Sutton and Anderson (1983), with the constants of ``CartPole-v1``.

    All of its state travels in the TensorDict, so a step and a reset are pure tensor code.
    """

    def __init__(self, num_envs: int = 1, device: str = "cpu") -> None:
        super().__init__(device=device, batch_size=[num_envs])
        self.observation_spec = Composite(state=Unbounded((num_envs, 4)), shape=[num_envs])
        self.action_spec = Categorical(2, [num_envs])
        self.reward_spec = Unbounded((num_envs, 1))

    def _set_seed(self, seed: int | None) -> None:
        """It samples from torch's global generator, which the run seeds."""

    def _reset(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        state = 0.1 * torch.rand(*self.batch_size, 4, device=self.device) - 0.05
        return TensorDict(state=state, batch_size=self.batch_size)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        _, speed, angle, spin = tensordict["state"].unbind(1)
        sin, cos, force = angle.sin(), angle.cos(), FORCE * (2 * tensordict["action"] - 1)
        push = (force + POLE_MASS * HALF_POLE * spin**2 * sin) / TOTAL_MASS
        inertia = HALF_POLE * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS)
        turning = (GRAVITY * sin - cos * push) / inertia
        speeding = push - POLE_MASS * HALF_POLE * turning * cos / TOTAL_MASS
        state = tensordict["state"] + SECONDS * torch.stack([speed, speeding, spin, turning], 1)
        done = (state[:, :1].abs() > 2.4) | (state[:, 2:3].abs() > math.radians(12))
        reward = torch.ones_like(state[:, :1])
        return TensorDict(state=state, reward=reward, done=done, batch_size=self.batch_size)
