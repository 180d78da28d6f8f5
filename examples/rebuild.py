"""The tutorial's bonus: reward the observations that an autoencoder reconstructs badly."""

from typing import Any, Self

from torch import Size, Tensor, nn
from torchrl.envs import EnvBase

from trl_explore.transforms import BonusStep, IntrinsicReward, MeanStdNormalizer


class Rebuild(IntrinsicReward):
    def __init__(self, shape: Size, width: int = 32, **options: Any) -> None:
        super().__init__(**{"normalizer": MeanStdNormalizer(), **options})
        self.dims, size = len(shape), shape.numel()
        self.net = nn.Sequential(nn.Linear(size, width), nn.Tanh(), nn.Linear(width, size))

    @classmethod
    def from_env(cls, env: EnvBase, **options: Any) -> Self:
        shape = env.full_observation_spec_unbatched["observation"].shape
        return cls(shape, **options).sized_for(env)

    def encode(self, observation: Tensor, action: Tensor, next_observation: Tensor) -> dict:
        seen = next_observation.float().flatten(-self.dims)
        return {"error": (self.net(seen) - seen).square().mean(-1)}

    def step(self, inputs: dict, state: dict) -> BonusStep:
        return BonusStep(inputs["error"], {"loss_rebuild": inputs["error"]}, state)
