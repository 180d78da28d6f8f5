"""Summing reward streams."""

from collections.abc import Mapping, Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Composite, Unbounded
from torchrl.envs import Transform

from trl_explore.functional.masks import check_same_shape
from trl_explore.transforms.keys import key_parts, require


class MixRewards(Transform):
    """Write a weighted sum of reward streams under a key of its own, on an env or on a batch.

    All keys are read and written under ``"next"``. No stream is overwritten, so the task's reward
    stays raw for scoring.

    Args:
        streams: the keys to sum, or a mapping from each to its weight. The weights become the
            buffer ``weights``: change it in place.
        out_key: the sum's name.
        clip_streams: bounds on the size of single streams, applied before weighting.
        scales: modules such as :class:`RewardScale`, which single streams pass after their bounds.
        clip: the bound on the size of the sum.

    Example:
        >>> from tensordict import TensorDict
        >>> step = TensorDict(next={"reward": [7.0], "intrinsic_reward": [1.0]})
        >>> mix = MixRewards({"reward": 1, "intrinsic_reward": 0.5}, clip_streams={"reward": 1})
        >>> mix(step)["next", "total_reward"]
        tensor([1.5000])
    """

    weights: Tensor

    def __init__(
        self,
        streams: Sequence[NestedKey] | Mapping[NestedKey, float] = ("reward", "intrinsic_reward"),
        out_key: NestedKey = "total_reward",
        *,
        clip_streams: Mapping[NestedKey, float] | None = None,
        clip: float | None = None,
        scales: Mapping[NestedKey, nn.Module] | None = None,
    ) -> None:
        if isinstance(streams, str) or not streams:
            raise ValueError(f"streams must be a list or a mapping of keys, got {streams!r}.")
        if key_parts(out_key) in map(key_parts, streams):
            raise ValueError(f"out_key {out_key!r} would overwrite a stream. Choose another name.")
        for name, given in (("clip_streams", clip_streams), ("scales", scales)):
            if unknown := set(given or ()) - set(streams):
                raise ValueError(f"{name} names {unknown}, but the streams are {list(streams)}.")
        super().__init__(in_keys=list(streams), out_keys=[out_key])
        weights = list(streams.values()) if isinstance(streams, Mapping) else [1] * len(streams)
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32))
        self.clip = clip
        self.bounds = [(clip_streams or {}).get(key) for key in streams]
        self.scales = nn.ModuleDict(
            {str(i): scales[key] for i, key in enumerate(streams) if scales and key in scales}
        )

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._call(require(tensordict, "next", self))
        return tensordict

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        streams = {str(key): require(next_tensordict, key, self) for key in self.in_keys}
        check_same_shape(**streams)
        clipped = [
            stream if bound is None else stream.clamp(-bound, bound)
            for stream, bound in zip(streams.values(), self.bounds, strict=True)
        ]
        for place, scale in self.scales.items():
            clipped[int(place)] = scale(clipped[int(place)])
        total = (torch.stack(clipped, dim=-1).float() * self.weights).sum(-1)
        total = total if self.clip is None else total.clamp(-self.clip, self.clip)
        return next_tensordict.set(self.out_keys[0], total)

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        return reset.set(self.out_keys[0], self.weights.new_zeros(*reset.batch_size, 1))

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        output_spec = output_spec.clone()
        spec = output_spec["full_observation_spec"]
        available = spec.clone().update(output_spec["full_reward_spec"])
        for key in self.in_keys:
            require(available, key, self)
        if self.out_keys[0] in available.keys(True):
            raise ValueError(f"The env already has {self.out_keys[0]!r}. Choose another out_key.")
        spec[self.out_keys[0]] = Unbounded((*spec.shape, 1), spec.device, torch.float32)
        return output_spec
