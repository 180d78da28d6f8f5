"""Marking each episode's first step."""

import torch
from tensordict import TensorDictBase
from torchrl.data import Binary, Composite
from torchrl.envs import Transform


class EpisodeStarts(Transform):
    """Write ``"is_init"``, as TorchRL's ``InitTracker`` does, at a fraction of its cost a step.

    It is for envs with one flat done flag, as all of ours have.
    """

    def __init__(self) -> None:
        super().__init__(in_keys=[], out_keys=[])

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return next_tensordict.set("is_init", torch.zeros_like(next_tensordict.get("done")))

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        return reset.set("is_init", torch.ones_like(reset.get("done")))

    def transform_observation_spec(self, spec: Composite) -> Composite:
        spec["is_init"] = Binary(1, (*spec.shape, 1), spec.device, torch.bool)
        return spec
