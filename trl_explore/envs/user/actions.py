"""From the actions that a policy gives to those that a user's env takes."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torchrl.data import Bounded, Categorical, MultiCategorical, TensorSpec

from trl_explore.modules.specs import (
    MixedActionSpec,
    Path,
    has_bounds,
    is_a_bound,
    middle_and_reach,
)

_MOST_JOINT_ACTIONS = 4096


class ActionParts:
    """The parts of a Dict or a Tuple action, joined into one tensor with the choices first.

    Args:
        specs: each part's, by its path: ``Categorical``, ``MultiCategorical`` or a float vector.

    Attributes:
        spec: the joint one, of the same kinds. Beside floats, a choice is a float to be rounded.
        rounded: the number of values of each such choice.
    """

    def __init__(self, specs: Mapping[Path, TensorSpec]) -> None:
        self._specs = dict(sorted(specs.items(), key=lambda item: not choice_sizes(item[1])))
        sizes = [size for spec in self._specs.values() for size in choice_sizes(spec)]
        floats = [spec.space for spec in self._specs.values() if not choice_sizes(spec)]
        self.rounded = sizes if floats else []
        if len(specs) == 1:
            (self.spec,) = specs.values()
        elif floats:
            low = torch.cat([torch.full([len(sizes)], -0.5), *(x.low for x in floats)])
            high = torch.cat([torch.tensor(sizes) - 0.5, *(x.high for x in floats)])
            self.spec = Bounded(low, high, low.shape)
        else:
            self.spec = MultiCategorical(sizes)

    def describe(self) -> str:
        """Return the order of the parts, which a mask must follow, if there are a few."""
        names = [".".join(path) for path in self._specs]
        return f", for {', '.join(names)}" if 1 < len(names) <= 8 else ""

    def split(self, action: Tensor) -> dict[Path, Tensor]:
        """Take ``[num_envs, ...]`` joint actions that lie within their bounds."""
        if len(self._specs) == 1:
            return dict.fromkeys(self._specs, action)
        pieces = action.split([spec.shape.numel() for spec in self._specs.values()], -1)
        return {
            path: piece.round().long() if self.rounded and choice_sizes(spec) else piece
            for (path, spec), piece in zip(self._specs.items(), pieces, strict=True)
        }


class Actions:
    """One env's action as a policy sees it.

    Args:
        spec: the env's: ``Categorical``, ``MultiCategorical``, or a vector of floats.
        joint: whether several discrete choices become one index over all their combinations.
        rescale: whether floats with finite bounds are given in [-1, 1].
        rounded: the sizes of the choices that a vector of floats begins with. Unless ``joint``,
            the policy is told of them by a :class:`MixedActionSpec`.

    Attributes:
        spec: the policy's.
        sizes: the number of values of each of the env's discrete choices.
    """

    def __init__(
        self, spec: TensorSpec, *, joint: bool, rescale: bool, rounded: Sequence[int] = ()
    ) -> None:
        self.spec, self.sizes, self._rounded = spec, choice_sizes(spec), list(rounded)
        self._combinations: Tensor | None = None
        self._is_rescaled = False
        if joint and isinstance(spec, MultiCategorical):
            self._join()
        elif not self.sizes:
            self._fit_to_bounds(rescale=rescale, is_mixed=bool(rounded) and not joint)

    def _fit_to_bounds(self, *, rescale: bool, is_mixed: bool) -> None:
        low, high, device = self.spec.space.low, self.spec.space.high, self.spec.device
        is_choice = torch.ones_like(low).cumsum(0) <= len(self._rounded)
        is_mapped = has_bounds(low, high) & (~is_choice if is_mixed else rescale)
        middle, reach = middle_and_reach(low, high)
        self._middle, self._reach = middle.where(is_mapped, 0.0), reach.where(is_mapped, 1.0)
        self._low, self._high = low + 0.5 * is_choice, high - 0.5 * is_choice
        self._is_rescaled = bool(is_mapped.any())
        if self._is_rescaled or is_mixed:
            kind = MixedActionSpec if is_mixed else Bounded
            self.spec = kind(
                low.where(~is_mapped, -1.0), high.where(~is_mapped, 1.0), low.shape, device
            )

    def _join(self) -> None:
        if (count := math.prod(self.sizes)) > _MOST_JOINT_ACTIONS:
            raise ValueError(
                f"Choices of {self.sizes} have over {_MOST_JOINT_ACTIONS} combinations, and this "
                "agent values each. Wrap the env to offer fewer, or use ppo_bonus."
            )
        self._combinations = torch.stack(torch.unravel_index(torch.arange(count), self.sizes), 1)
        self.spec = Categorical(count)

    def move_to(self, device: torch.device) -> None:
        """Keep the tables where the actions are, since a CUDA graph can hold no transfer."""
        vars(self).update({k: x.to(device) for k, x in vars(self).items() if isinstance(x, Tensor)})

    @property
    def mask_size(self) -> int:
        return sum(self.sizes) if self._combinations is None else len(self._combinations)

    def for_env(self, action: Tensor) -> Tensor:
        if self._combinations is not None:
            return self._combinations.to(action.device)[action]
        if self.sizes:
            return action
        bounds = (self._middle, self._reach, self._low, self._high)
        middle, reach, low, high = (x.to(action.device) for x in bounds)
        return (middle + reach * action if self._is_rescaled else action).clamp(low, high)

    def can_act(self, mask: Tensor) -> Tensor:
        """Whether each row of the env's mask leaves a value for every choice."""
        return torch.stack([part.any(-1) for part in mask.split(self.sizes, -1)]).all(0)

    def mask_for_policy(self, mask: Tensor) -> Tensor:
        """The env's mask has its choices side by side. A combination needs each to be legal."""
        if self._combinations is None:
            return mask
        pairs = zip(mask.split(self.sizes, -1), self._combinations.to(mask.device).T, strict=True)
        return torch.stack([part[:, chosen] for part, chosen in pairs]).all(0)

    def describe(self) -> str:
        if len(self.sizes) == 1:
            return f"{self.sizes[0]} choices"
        if self.sizes:
            return f"choices of {brief(self.sizes)}"
        scale = ", mapped from [-1, 1] to the env's bounds" if self._is_rescaled else ""
        floats = f"{self.spec.shape[0] - len(self._rounded)} continuous{scale}"
        how = "" if isinstance(self.spec, MixedActionSpec) else ", rounded from continuous values"
        return f"choices of {brief(self._rounded)}{how}, and {floats}" if self._rounded else floats


def brief(sizes: int | list[int]) -> str:
    """Return the sizes of some choices in a few characters, however many there are."""
    if isinstance(sizes, int) or len(sizes) <= 8:
        return str(sizes)
    least, most = min(sizes), max(sizes)
    return f"[{most} x {len(sizes)}]" if least == most else f"[{least} to {most}, x {len(sizes)}]"


def choice_sizes(spec: TensorSpec) -> list[int]:
    """Return the number of values of each discrete choice. Continuous actions have none."""
    if isinstance(spec, MultiCategorical):
        return spec.nvec.flatten().tolist()
    return [int(spec.n)] if isinstance(spec, Categorical) else []


def random_legal_action(mask: Tensor, spec: TensorSpec) -> Tensor:
    """Sample uniformly among the actions that ``[num_envs, n]`` masks allow."""
    scores = torch.rand(mask.shape, device=mask.device).where(mask, -1.0)
    if not isinstance(spec, MultiCategorical):
        return scores.argmax(-1)
    return torch.stack([x.argmax(-1) for x in scores.split(choice_sizes(spec), -1)], -1)


def random_action(spec: TensorSpec) -> Tensor:
    """Sample as ``spec.rand()`` does, which gives NaN or huge values where a bound is missing.

    There the sample is normal, and folded at the bound if there is one.
    """
    action = spec.rand()
    if not (isinstance(spec, Bounded) and spec.dtype.is_floating_point):
        return action
    low, high = spec.space.low, spec.space.high
    has_low, has_high = is_a_bound(low), is_a_bound(high)
    if (has_low & has_high).all():
        return action
    noise = torch.randn_like(action)
    beyond = torch.where(has_low, low + noise.abs(), (high - noise.abs()).where(has_high, noise))
    return action.where(has_low & has_high, beyond)
