"""A new bonus: pay for what an autoencoder cannot rebuild, less the episode's recent average.

python examples/new_bonus.py
"""

import torch
from torch import Tensor, nn
from torchrl.envs import GymEnv

from trl_explore.objectives import IntrinsicLoss
from trl_explore.transforms import BonusStep, IntrinsicReward, MeanStdNormalizer

Tensors = dict[str, Tensor]


class RisingError(IntrinsicReward):
    def __init__(self, size: int) -> None:
        super().__init__(normalizer=MeanStdNormalizer(center=False), scale=0.1)
        self.autoencoder = nn.Sequential(nn.Linear(size, 2), nn.Tanh(), nn.Linear(2, size))

    def encode(self, observation: Tensor, action: Tensor, next_observation: Tensor) -> Tensors:
        """What is parallel in time."""
        return {"error": (self.autoencoder(next_observation) - next_observation).square().mean(-1)}

    def initial_state(self) -> Tensors:
        """One env's state at an episode's start."""
        return {"average": self.scale.new_zeros(1)}

    def step(self, inputs: Tensors, state: Tensors) -> BonusStep:
        """One step of each env: the reward, the losses and the new state."""
        rise = inputs["error"].detach().unsqueeze(-1) - state["average"]
        average = state["average"] + 0.1 * rise
        return BonusStep(rise[:, 0].relu(), {"loss_rebuild": inputs["error"]}, {"average": average})


torch.manual_seed(0)
bonus = RisingError(4)
env = GymEnv("CartPole-v1").append_transform(bonus)
env.set_seed(0)
loss, optimizer = IntrinsicLoss(bonus), torch.optim.Adam(bonus.parameters(), lr=0.05)
errors = []
for _ in range(20):
    error = loss(env.rollout(30, break_when_any_done=False))["loss_rebuild"]
    optimizer.zero_grad()
    error.backward()
    optimizer.step()
    errors.append(error.item())
print(f"The autoencoder's error went from {errors[0]:.3f} to {errors[-1]:.3f}.")
