"""Keeping a world model's latent state up to date on a real env."""

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite, Unbounded
from torchrl.envs import Transform

from trl_explore.modules import TimedModel
from trl_explore.transforms.keys import ELAPSED_KEY, next_key, require


class LatentTracker(Transform):
    """Keep a world model's ``"latent"`` up to date on a real env, with the real steps and gaps.

    Each episode begins from the model's first latent. A policy or a planner can then read it.

    Example:
        >>> from trl_explore.envs import WindyGrid
        >>> from trl_explore.modules import LatentODE
        >>> env = WindyGrid(num_envs=2)
        >>> env.append_transform(LatentTracker(LatentODE.from_env(env))).rollout(3)["latent"].shape
        torch.Size([2, 3, 10])
    """

    def __init__(self, model: TimedModel) -> None:
        super().__init__(in_keys=[], out_keys=[])
        self.model = model

    @torch.no_grad()
    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        step = tensordict.select("observation", "action", "latent")
        step.set(next_key(ELAPSED_KEY), require(next_tensordict, ELAPSED_KEY, self))
        return next_tensordict.set("latent", self.model(step)["next", "latent"])

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        latent = self.model.first_latent(reset.batch_size.numel())
        return reset.set("latent", latent.view(*reset.batch_size, -1))

    def transform_observation_spec(self, spec: Composite) -> Composite:
        spec["latent"] = Unbounded(
            (*spec.shape, self.model.latent_size), spec.device, torch.float32
        )
        return spec
