"""Summing rewards: over streams, and over the steps of a sample."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Composite, Unbounded
from torchrl.envs import Reward2GoTransform, Transform

from trl_explore.functional.masks import check_same_shape, episode_starts
from trl_explore.transforms import placement
from trl_explore.transforms.batches import RowReader, check_single_steps, check_time_is_last
from trl_explore.transforms.keys import (
    MASK_KEY,
    Keys,
    key_parts,
    members,
    next_key,
    optional_flag,
    require,
)

_DEFAULT_TOTAL = ("next", "total_reward")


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


class Dependents:
    """What must be computed again when a bonus is. A bonus and its clones share one."""

    def __init__(self) -> None:
        self._mixes: dict[NestedKey, Any] = {}
        self._obstacle: str | None = None

    def note(self, bonus: Transform, out_key: NestedKey) -> None:
        """Look at the transforms that follow ``bonus`` on its env."""
        derived = {key_parts(out_key)}
        for later in placement.later_than(bonus):
            if isinstance(later, MixRewards) and derived & set(map(key_parts, later.in_keys)):
                self._mixes[later.out_keys[0]] = later.clone()
                derived.add(key_parts(later.out_keys[0]))
            elif clashes := derived & _written_by(later):
                self._obstacle = f"{type(later).__name__} rewrites {clashes.pop()} on the env"

    def refresh(self, batch: TensorDictBase, bonus: Transform, out_key: NestedKey) -> None:
        """After a batch is rescored, sum its rewards again, or drop a sum that cannot be."""
        if self._obstacle is not None:
            raise ValueError(
                f"{self._obstacle}, so a batch that is scored again would differ from the env's. "
                f"Use the scale and clip of {type(bonus).__name__} or of MixRewards instead."
            )
        derived = {*map(next_key, [out_key, *self._mixes]), _DEFAULT_TOTAL}
        for other in () if torch.compiler.is_compiling() else placement.beside_on_a_buffer(bonus):
            if isinstance(other, Reward2GoTransform) and derived & set(other.in_keys_inv):
                raise ValueError(
                    "Reward2GoTransform sums the bonus as it is stored, so its sums would be stale "
                    f"beside a fresh one. Take {type(bonus).__name__} off the buffer."
                )
        for key, mix in self._mixes.items():
            if batch.get(next_key(key), None) is not None:
                mix(batch)
        is_unknown = not self._mixes and batch.get(_DEFAULT_TOTAL, None) is not None
        if is_unknown and next_key(out_key) != _DEFAULT_TOTAL:
            del batch[_DEFAULT_TOTAL]  # Its reader then fails, unless MixRewards comes first.


def _written_by(transform: Transform) -> set[tuple[str, ...]]:
    # Unless it was given, a key would be looked up through the transform's parent.
    return {key_parts(key) for key in vars(transform).get("_out_keys") or ()}


class NStepReturns(Transform):
    """Give each step of a sample its n-step return, for TorchRL's off-policy losses.

    TorchRL's ``MultiStep`` merges steps before they are stored, after which a bonus cannot be
    scored again. This merges them in each sample, after the bonus and ``MixRewards``. It returns a
    new TensorDict, so train the bonus on the sample itself.

    The sample is ``[B, T]``, or flat slices from a ``SliceSampler``. A step near the end of its
    slice or episode takes fewer than ``n`` rewards, so make slices several times as long as ``n``.
    Each step's ``"next"`` becomes that of the last step summed, and ``"steps_to_next_obs"`` is
    their number.

    Args:
        n: the most rewards in a return.
        gamma: the discount, which must be the loss's too.
        reward_keys: the rewards to sum, under ``"next"``.
        observation_key: shows which steps of a flat sample follow one another.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> merged = NStepReturns(3, 0.5, ["reward"])(Labyrinth().rollout(4))
        >>> merged["next", "reward"].flatten(), merged["steps_to_next_obs"].flatten()
        (tensor([-1.7500, -1.7500, -1.5000, -1.0000]), tensor([3, 3, 2, 1]))
    """

    def __init__(
        self,
        n: int,
        gamma: float,
        reward_keys: Sequence[NestedKey] = ("total_reward",),
        *,
        observation_key: Keys = "observation",
    ) -> None:
        if n < 1 or not 0 <= gamma <= 1 or isinstance(reward_keys, str) or not reward_keys:
            raise ValueError(
                "NStepReturns needs n >= 1, gamma in [0, 1] and a list of reward_keys, but got "
                f"{n}, {gamma} and {reward_keys!r}."
            )
        super().__init__(in_keys=list(reward_keys), out_keys=list(reward_keys))
        self.n, self.gamma, self.observation_key = n, gamma, observation_key

    def _links(self, batch: TensorDictBase) -> torch.Tensor:
        """Mark the steps, flattened, that go on from the one before."""
        if batch.ndim == 1:
            if (linked := RowReader(self, self.observation_key).links(batch)) is None:
                raise ValueError(
                    "NStepReturns needs [B, T] steps, or a flat sample with a buffer's 'index'. "
                    "For one env's rollout, pass rollout.unsqueeze(0)."
                )
            return linked
        flags = (optional_flag(batch, key) for key in (("next", "done"), "is_init", MASK_KEY))
        rows = [None if x is None else x.reshape(-1, batch.shape[-1]) for x in flags]
        starts = episode_starts(*rows)  # type: ignore[arg-type]
        linked = ~starts & (torch.arange(starts.shape[1], device=starts.device) > 0)
        return (linked if rows[2] is None else linked & rows[2]).flatten()

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        check_single_steps(batch, self)
        check_time_is_last(batch)
        goes_on, flat = self._links(batch).roll(-1), batch.reshape(-1)
        rewards = [require(flat, next_key(key), self) for key in self.in_keys]
        first = last = torch.arange(len(goes_on), device=goes_on.device)
        sums = rewards
        for power in range(1, self.n):
            is_added = goes_on[last]
            last = last + is_added
            weight = self.gamma**power * is_added
            sums = [
                total + weight.view(-1, *[1] * (reward.ndim - 1)) * reward[last]
                for total, reward in zip(sums, rewards, strict=True)
            ]
        after = flat.get("next")[last].set("original_reward", rewards[0])
        for key, total in zip(self.in_keys, sums, strict=True):
            after.set(key, total)
        merged = flat.exclude("next").set("next", after)
        return merged.set("steps_to_next_obs", (last - first + 1).unsqueeze(1)).reshape(batch.shape)

    def _call(self, *_: TensorDictBase) -> TensorDictBase:
        raise RuntimeError("NStepReturns is for samples: call it on those, and not on an env.")

    _reset = _call
