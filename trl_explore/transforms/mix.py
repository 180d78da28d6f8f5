"""Summing reward streams."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Composite, Unbounded
from torchrl.envs import Transform

from trl_explore.functional.masks import check_same_shape
from trl_explore.transforms import placement
from trl_explore.transforms.batches import check_single_steps
from trl_explore.transforms.keys import Keys, key_parts, members, require


class MixRewards(Transform):
    """Write a weighted sum of reward streams under a key of its own, on an env or on a batch.

    All keys are read and written under ``"next"``. No stream is overwritten, so the task's reward
    stays raw for scoring. A team's stream is added to each agent's, so with a stream under a group
    of agents, put ``out_key`` under that group too.

    Args:
        streams: the keys to sum, or a mapping from each to its weight. The weights become the
            buffer ``weights``: change it in place.
        out_key: the sum's name.
        clip_streams: bounds on the size of single streams, applied before weighting.
        scales: modules such as :class:`RewardScale`, which single streams pass after their bounds.
        factors: for a stream, the keys that multiply it, as an episodic bonus times a lifelong one.
        clip: the bound on the size of the sum.

    Example:
        >>> from tensordict import TensorDict
        >>> step = TensorDict(next={"reward": [7.0], "intrinsic_reward": [1.0]})
        >>> mix = MixRewards({"reward": 1, "intrinsic_reward": 0.5}, clip_streams={"reward": 1})
        >>> mix(step)["next", "total_reward"]
        tensor([1.5000])
    """

    weights: Tensor
    _is_summed = False
    _agents: torch.Size | None = None

    def __init__(
        self,
        streams: Sequence[NestedKey] | Mapping[NestedKey, float] = ("reward", "intrinsic_reward"),
        out_key: NestedKey = "total_reward",
        *,
        clip_streams: Mapping[NestedKey, float] | None = None,
        clip: float | None = None,
        scales: Mapping[NestedKey, nn.Module] | None = None,
        factors: Mapping[NestedKey, Keys] | None = None,
    ) -> None:
        if isinstance(streams, str) or not streams:
            raise ValueError(f"streams must be a list or a mapping of keys, got {streams!r}.")
        if key_parts(out_key) in map(key_parts, streams):
            raise ValueError(f"out_key {out_key!r} would overwrite a stream. Choose another name.")
        for name, given in (
            ("clip_streams", clip_streams),
            ("scales", scales),
            ("factors", factors),
        ):
            if unknown := set(given or ()) - set(streams):
                raise ValueError(f"{name} names {unknown}, but the streams are {list(streams)}.")
        own_factors = [members((factors or {}).get(key, [])) for key in streams]
        super().__init__(
            in_keys=list(dict.fromkeys([*streams, *members(*own_factors)])), out_keys=[out_key]
        )
        self.streams, self.factors = list(streams), own_factors
        weights = list(streams.values()) if isinstance(streams, Mapping) else [1] * len(streams)
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32))
        self.clip = clip
        self.bounds = [(clip_streams or {}).get(key) for key in streams]
        self.scales = nn.ModuleDict(
            {str(i): scales[key] for i, key in enumerate(streams) if scales and key in scales}
        )

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        check_single_steps(tensordict, self)
        self._call(require(tensordict, "next", self))
        return tensordict

    def _for_each_agent(self, source: Any, key: NestedKey) -> Any:
        """Return a stream, or its spec. A team's is repeated for each agent beside ``out_key``."""
        value, path = require(source, key, self), key_parts(self.out_keys[0])[:-1]
        group = source.get(path, None) if path else None
        if (
            group is None
            or value.shape != (*source.shape, 1)
            or len(group.shape) == len(source.shape)
        ):
            return value
        return value.unsqueeze(len(source.shape)).expand(*group.shape, 1)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        values = {str(key): self._for_each_agent(next_tensordict, key) for key in self.in_keys}
        check_same_shape(**values)
        streams = []
        for place, (key, bound) in enumerate(zip(self.streams, self.bounds, strict=True)):
            stream = values[str(key)] if bound is None else values[str(key)].clamp(-bound, bound)
            stream = self.scales[str(place)](stream) if str(place) in self.scales else stream
            for factor in self.factors[place]:
                stream = stream * values[str(factor)]
            streams.append(stream)
        total = (torch.stack(streams, dim=-1).float() * self.weights.float()).sum(-1)
        total = total if self.clip is None else total.clamp(-self.clip, self.clip)
        return next_tensordict.set(self.out_keys[0], total)

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        if tensordict.get("_reset", None) is None:
            placement.check_nothing_later_rewrites(self, *self.in_keys)
        if self._agents is None and self.parent is not None:  # No spec has been asked for yet.
            self.transform_output_spec(self.parent.output_spec)
        if self._is_summed:
            return reset
        zero = self.weights.new_zeros(
            *reset.batch_size, *self._agents or (), 1, dtype=torch.float32
        )
        return reset.set(self.out_keys[0], zero)

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        self._is_summed |= placement.is_summed_later(self, self.out_keys[0])
        return super().transform_input_spec(input_spec)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        output_spec, out_key = output_spec.clone(), self.out_keys[0]
        spec = output_spec["full_observation_spec"]
        available = spec.clone().update(output_spec["full_reward_spec"].clone())
        shapes = {key: self._for_each_agent(available, key).shape for key in self.in_keys}
        if len(set(shapes.values())) > 1:
            raise ValueError(
                f"The streams have the shapes {shapes}. To add a team's reward to each agent's, "
                "put out_key under the agents' group."
            )
        if out_key in available.keys(True):
            raise ValueError(f"The env already has {out_key!r}. Choose another out_key.")
        self._agents = shapes[self.in_keys[0]][spec.ndim : -1]
        self._is_summed |= placement.is_summed_later(self, out_key)
        total = Unbounded((*spec.shape, *self._agents, 1), spec.device, torch.float32)
        (output_spec["full_reward_spec"] if self._is_summed else spec)[out_key] = total
        return output_spec
