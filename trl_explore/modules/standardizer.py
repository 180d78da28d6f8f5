"""Bringing observations to zero mean and unit spread, inside the networks that read them.

Replay keeps the raw values, so old steps are always normalised with the present statistics.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, Composite, OneHot, TensorSpec, Unbounded

from trl_explore.functional.masks import blank
from trl_explore.functional.nested import Observation, entry_at
from trl_explore.modules.specs import (
    EXACT_FLOATS,
    ImageSpec,
    Path,
    TextSpec,
    entries_of,
    grid_classes,
    has_bounds,
    is_image_spec,
    name_of,
    parts_named,
)

_LINEAR_UP_TO = 10.0
_NOISE_SHRINKS_BY = 80  # A bin of 0.1 then reaches four standard deviations each way.


class Standardizer(nn.Module):
    """``(x - mean) / std``, which is the identity until :meth:`standardize_on`.

    Args:
        size: the width of a vector.
        hidden: entries that always come out as zero.

    Example:
        >>> Standardizer(1).standardize_on(torch.tensor([[1.0], [5.0]]))(torch.tensor([7.0]))
        tensor([2.])
    """

    mean: Tensor
    std: Tensor
    shown: Tensor

    def __init__(self, size: int, hidden: Sequence[int] = ()) -> None:
        super().__init__()
        self.out_features, shown = size, torch.ones(size)
        shown[list(hidden)] = 0
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))
        self.register_buffer("shown", shown, persistent=False)

    @torch.no_grad()
    def standardize_on(self, values: Tensor) -> "Standardizer":
        """Take the mean and population spread of ``[N, size]`` values. A constant is unscaled."""
        std, mean = torch.std_mean(values.double(), dim=0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(std.where(std > 1e-8, 1.0))
        return self

    def forward(self, value: Tensor) -> Tensor:
        return (value.to(self.mean.dtype) - self.mean) * (self.shown / self.std)


class StateEncoder(Standardizer):
    """A :class:`Standardizer` of the observation, with any latent appended as it is."""

    def __init__(self, size: int, latent_size: int = 0, odometers: Sequence[int] = ()) -> None:
        super().__init__(size, hidden=odometers)
        self.reads_latent, self.out_features = latent_size > 0, size + latent_size

    def forward(self, value: Tensor, latent: Tensor | None = None) -> Tensor:
        seen = super().forward(value)
        return (
            torch.cat([seen, latent], dim=-1) if self.reads_latent and latent is not None else seen
        )


class RunningMoments(nn.Module):
    """The mean and standard deviation of a stream of numbers, kept in float64.

    Args:
        momentum: the weight that earlier batches keep at each update. With 1, every number ever
            seen counts equally. The first batch is not biased towards the start values, 0 and 1.
        shape: the shape of one sample, whose entries each get their own moments.

    Example:
        >>> moments = RunningMoments()
        >>> moments.update(torch.tensor([1.0, 5.0]))
        >>> moments.mean.item(), moments.std.item()
        (3.0, 2.0)
    """

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, momentum: float = 1.0, shape: Sequence[int] = ()) -> None:
        super().__init__()
        if not 0 <= momentum <= 1:
            raise ValueError(f"momentum must lie between 0 and 1, got {momentum}.")
        self.momentum, self.shape = momentum, tuple(shape)
        # Not 0-dimensional: `torch.compile` takes such a float64 for a plain number, and silently
        # drops in-place changes to it.
        for name, size in (("count", ()), ("mean", shape), ("variance", shape)):
            self.register_buffer(name, torch.empty(tuple(size) or 1, dtype=torch.float64))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.count.zero_()
        self.mean.zero_()
        self.variance.fill_(1)

    def _apply(self, function: Any, recurse: bool = True) -> Self:
        """Follow a move or ``share_memory()``, but stay in float64."""

        def keep_dtype(value: Tensor) -> Tensor:
            moved = function(value)
            return moved if moved.dtype == value.dtype else value.to(moved.device)

        return super()._apply(keep_dtype, recurse)

    @property
    def std(self) -> Tensor:
        return self.variance.sqrt()

    def update(self, values: Tensor, valid: Tensor | None = None) -> None:
        """Take in ``values``, or those of them that are ``valid``."""
        values = values.detach().reshape(-1, *self.shape)
        # A batch of images is too large to double. Its own moments need no more than float32.
        values = values.float() if values.dtype == torch.uint8 else values.double()
        valid = None if valid is None else valid.flatten()
        added = (self.count.new_ones(len(values)) if valid is None else valid.double()).sum()
        mean = blank(values, valid).sum(0) / added.clamp(min=1)
        variance = blank(values - mean, valid).square().sum(0) / added.clamp(min=1)
        count = self.momentum * self.count + added
        share, shift = added / count.clamp(min=1), mean - self.mean
        self.variance.copy_((1 - share) * (self.variance + share * shift**2) + share * variance)
        self.mean.add_(share * shift)
        # Only here: Triton 3.6 cannot build the kernel if the share depends on this choice too.
        self.count.copy_(torch.where(added > 0, count, self.count))

    def standardize(self, values: Tensor) -> Tensor:
        """Return ``(values - mean) / std``. An entry that has never varied keeps its units."""
        std = torch.where(self.std > 1e-6, self.std, 1.0)
        return (values - self.mean.to(values.dtype)) / std.to(values.dtype)


class RunningStandardizer(nn.Module):
    """Subtract the mean of the values so far, and divide by their standard deviation.

    Beyond 10 standard deviations the result grows as a logarithm. It is not clipped, since a bonus
    must still tell far states apart. An entry that has never varied is divided by its declared
    range, or else by its own size.

    Args:
        spec: one value's.
        is_fixed: whether the statistics stay as they first are. An entry that has never varied then
            jumps by 1 as soon as it does, since no later update would find its scale.
    """

    shift: Tensor
    gain: Tensor
    width: Tensor

    def __init__(self, spec: TensorSpec, *, is_fixed: bool = False) -> None:
        super().__init__()
        self.is_image, self.is_fixed = is_image_spec(spec), is_fixed
        shape = spec.shape[:1] if self.is_image else spec.shape or (1,)  # One for each channel.
        self.moments, width = RunningMoments(shape=shape), torch.zeros(shape)
        if isinstance(spec, Bounded) and not self.is_image:
            low, high = (x.float().cpu().reshape(shape) for x in (spec.space.low, spec.space.high))
            width = (high - low).where(has_bounds(low, high), 0.0)
        self.register_buffer("width", width, persistent=False)
        shape = (*shape, 1, 1) if self.is_image else spec.shape
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("gain", torch.ones(shape))

    @property
    def has_varied(self) -> Tensor:
        return (self.moments.std > 1e-7 * self.moments.mean.abs() + 1e-30).view_as(self.shift)

    @torch.no_grad()
    def update(self, values: Tensor) -> None:
        self.moments.update((values.movedim(-3, -1) if self.is_image else values).double())
        mean, std = self.moments.mean, self.moments.std
        fallback = self.width.where(self.width > 0, mean.abs().clamp(min=1).float())
        spread = std.where(self.has_varied.view_as(std), fallback.double())
        self.shift.copy_(mean.view_as(self.shift))
        self.gain.copy_(spread.reciprocal().view_as(self.gain))

    def shrink_noise(self, play: Tensor) -> None:
        """Shrink the entries of ``[B, T, ...]`` steps that are drawn anew at most steps."""
        apart = play.double() - play.double().mean((0, 1))
        correlation = (apart[:, 1:] * apart[:, :-1]).mean((0, 1)) / apart.square().mean((0, 1))
        changes = (play[:, 1:] != play[:, :-1]).double().mean((0, 1))
        is_noise = (changes > 0.75) & (correlation.abs() < 0.15)
        self.gain.copy_(self.gain.where(~is_noise, self.gain / _NOISE_SHRINKS_BY))

    def forward(self, values: Tensor) -> Tensor:
        apart = values.to(self.shift.dtype) - self.shift
        scaled = apart * self.gain
        near = scaled.clamp(-_LINEAR_UP_TO, _LINEAR_UP_TO)
        seen = near + (scaled - near).asinh()
        if self.is_fixed:
            surprises = ~self.has_varied & (apart.abs() > 1e-6 * self.shift.abs())
            seen = seen + apart.sign() * surprises
        return seen

    def binned(self, values: Tensor, width: float | None) -> Tensor:
        """Return values that are equal only within a bin of ``width`` standard deviations.

        Bins are as wide far from the mean as near it. A whole number stands for itself, as does any
        value of an entry that has never varied, and so has no scale to round by.
        """
        if width is None or not values.is_floating_point():
            return values
        bins = ((values - self.shift) * self.gain / width).round()
        is_whole = (values == values.round()) & (values.abs() <= EXACT_FLOATS)
        exact = torch.where(values == 0, 0.5, values * 2.0**-60)  # Never the number of a bin.
        return exact.where(is_whole | ~self.has_varied, bins)


def entries_with_units(spec: TensorSpec, *, to_count: bool = False) -> list[Path]:
    """Return the entries to standardise for a bonus.

    One that is declared to lie in [0, 1] suits a network as it is, but a count needs its spread.
    """
    entries = entries_of(spec).items()
    return [path for path, x in entries if has_units(x) and (to_count or not _is_unit(x))]


def _is_unit(spec: TensorSpec) -> bool:
    return isinstance(spec, Bounded) and bool(
        (spec.space.low == 0).all() and (spec.space.high == 1).all()
    )


def has_units(spec: TensorSpec) -> bool:
    """Whether an entry is a vector of measurements, or an image with no known range."""
    if is_image_spec(spec):
        return isinstance(spec, ImageSpec) and bool(spec.space.high.isinf().any())
    is_codes = isinstance(spec, Categorical | OneHot | TextSpec) or spec.dtype == torch.bool
    return not (is_codes or grid_classes(spec))


class ObservationView(nn.Module):
    """Pick entries of an observation, and standardise those that are in the env's own units.

    The statistics move only in :meth:`update`, so they are frozen in evaluation. They are buffers,
    and are saved with the network that holds the view.

    Args:
        spec: the observation spec of one env, without batch dimensions.
        picked: the nested keys of the entries to keep, or None for all. A lone one comes out as a
            tensor. A key may end in an index, as ``("stats[0:2]",)`` does.
        standardized: those of them to standardise. By default, each one that ``has_units``.
        is_fixed: whether it is updated only once, as a bonus's is.
        frames: how many each entry stacks. An index picks its part of every one.

    Attributes:
        spec: the spec of what it returns.

    Example:
        >>> view = ObservationView(Unbounded(1))
        >>> view.update(torch.tensor([[100.0], [500.0]]))
        >>> view(torch.tensor([700.0]))
        tensor([2.])
    """

    def __init__(
        self,
        spec: TensorSpec,
        picked: Sequence[Path] | None = None,
        standardized: Sequence[Path] | None = None,
        *,
        is_fixed: bool = False,
        frames: int = 1,
    ) -> None:
        super().__init__()
        whole = entries_of(spec)
        names = None if picked is None else list(map(name_of, picked))
        self.parts = parts_named(whole, names, frames)
        specs = {path: part.spec_in(whole) for path, part in self.parts.items()}
        self.entries, self._entry_dims = nn.ModuleList(), len(next(iter(specs.values())).shape)
        for path, own in specs.items():
            if has_units(own) if standardized is None else self.parts[path].source in standardized:
                self.entries.append(RunningStandardizer(own, is_fixed=is_fixed))
                specs[path] = (
                    ImageSpec(-torch.inf, torch.inf, own.shape, own.device)
                    if is_image_spec(own)
                    else Unbounded(own.shape, own.device, torch.float32)
                )
            else:
                self.entries.append(nn.Identity())
        self.is_fixed = is_fixed
        self.is_lone = len(specs) == 1 and (picked is not None or not isinstance(spec, Composite))
        self.spec = (
            next(iter(specs.values())) if self.is_lone else Composite(specs, device=spec.device)
        )

    @property
    def standardizes(self) -> bool:
        return any(isinstance(entry, RunningStandardizer) for entry in self.entries)

    def update(self, observation: Observation) -> None:
        """Add raw observations, with any leading dimensions, to the statistics."""
        for part, entry in zip(self.parts.values(), self.entries, strict=True):
            if isinstance(entry, RunningStandardizer):
                entry.update(part.of(entry_at(observation, part.source)))

    def shrink_noise(self, play: Observation) -> None:
        """Have a count overlook the measurements that are white noise in ``[B, T]`` steps.

        Such an entry is new all the time, whatever the agent does. It still counts when it leaves
        its usual range. Call this after the last :meth:`update`.
        """
        for part, entry in zip(self.parts.values(), self.entries, strict=True):
            if isinstance(entry, RunningStandardizer) and not entry.is_image:
                entry.shrink_noise(part.of(entry_at(play, part.source)))

    def forward(self, observation: Observation) -> Observation:
        return self._mapped(observation, lambda entry, values: entry(values))

    def binned(self, observation: Observation, width: float | None) -> Observation:
        """Return what to count: measurements in bins, and all else as it is."""
        return self._mapped(observation, lambda entry, values: entry.binned(values, width))

    def _mapped(self, observation: Observation, function: Callable) -> Observation:
        seen = {}
        for (path, part), entry in zip(self.parts.items(), self.entries, strict=True):
            values = part.of(entry_at(observation, part.source))
            seen[path] = values if isinstance(entry, nn.Identity) else function(entry, values)
        first = next(iter(seen.values()))
        return (
            first
            if self.is_lone
            else TensorDict(seen, first.shape[: first.ndim - self._entry_dims])
        )


class NormalizedEncoder(nn.Module):
    """An encoder behind an :class:`ObservationView`, for whose ``spec`` it was made."""

    def __init__(self, view: ObservationView, inner: nn.Module) -> None:
        super().__init__()
        self.view, self.inner = view, inner
        self.out_features = cast(int, getattr(inner, "out_features", None))

    def forward(self, observation: Observation) -> Tensor:
        return self.inner(self.view(observation))
