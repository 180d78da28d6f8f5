"""A new bonus: reward what an autoencoder cannot rebuild, less the episode's recent average.

python examples/new_bonus.py                                      # checks it, and trains it alone
python recipes/ppo_bonus.py env=gym bonus=examples.new_bonus:RisingError bonus.kwargs={width:3}
"""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase, GymEnv

from trl_explore.objectives import IntrinsicLoss
from trl_explore.testing import check_bonus
from trl_explore.transforms import BonusStep, IntrinsicReward

Tensors = dict[str, Tensor]


class RisingError(IntrinsicReward):
    def __init__(self, size: int, width: int = 2, **options: Any) -> None:
        super().__init__(**options)
        self.autoencoder = nn.Sequential(nn.Linear(size, width), nn.Tanh(), nn.Linear(width, size))

    @classmethod
    def from_env(cls, env: EnvBase, **options: Any) -> Self:
        return cls(env.observation_spec["observation"].shape[-1], **options).sized_for(env)

    def encode(self, observation: Tensor, action: Tensor, next_observation: Tensor) -> Tensors:
        """The forward pass, for all time steps at once."""
        seen = next_observation.float()
        return {"error": (self.autoencoder(seen) - seen).square().mean(-1)}

    def initial_state(self) -> Tensors:
        """One env's state at an episode's start."""
        return {"average": self.scale.new_zeros(1)}

    def step(self, inputs: Tensors, state: Tensors) -> BonusStep:
        """One step of each env: the reward, the losses and the new state."""
        rise = inputs["error"].detach().unsqueeze(-1) - state["average"]
        average = state["average"] + 0.1 * rise
        return BonusStep(rise[:, 0].relu(), {"loss_rebuild": inputs["error"]}, {"average": average})


if __name__ == "__main__":
    check_bonus(RisingError)
    torch.manual_seed(0)
    env = GymEnv("CartPole-v1")
    bonus = RisingError.from_env(env, scale=0.1)
    env = env.append_transform(bonus)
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
