"""What a spec says about how to read an observation or an action."""

import abc
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    OneHot,
    TensorSpec,
    Unbounded,
)

from trl_explore.functional.images import is_image

Path = tuple[str, ...]

EXACT_FLOATS = 2**24  # float32 holds every integer up to this.
_MOST_CODES = 64
_NO_BOUND = 2e9
INDEX = r"\[[-\d:, ]+\]"  # What follows an entry's name to pick a part of it.


class _KeepsItsClass(type(Bounded)):  # type: ignore[misc]
    """``Bounded``'s own metaclass turns each instance into one of TorchRL's classes."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return abc.ABCMeta.__call__(cls, *args, **kwargs)


class _Marked(Bounded, metaclass=_KeepsItsClass):
    """A spec whose class says what its values mean."""

    def to(self, dest: Any) -> Self:
        moved = super().to(dest)  # TorchRL makes a plain `Bounded` here.
        moved.__class__ = type(self)
        return moved


class ImageSpec(_Marked):
    """The spec of a ``[C, H, W]`` image of any size, in bytes or in floats.

    Without it, only an observation of 36 pixels a side or more is given to convolutions.

    Example:
        >>> from trl_explore.modules import default_encoder
        >>> type(default_encoder(ImageSpec(0, 1, (3, 5, 5)), 32)).__name__
        'ConvEncoder'
    """


class GridSpec(_Marked):
    """The spec of ``[H, W, C]`` ids from 0, of any size and range. Each channel has its own ids."""


class TextSpec(_Marked):
    """The spec of ``[1, L]`` bytes of text, in which zeros are padding."""


class MixedActionSpec(_Marked):
    """The spec of a float vector that holds discrete choices, and then continuous actions.

    A choice among ``n`` has the bounds -0.5 and ``n - 0.5``, and is rounded. Any other entry lies
    in [-1, 1], or lacks a bound.
    """

    @property
    def sizes(self) -> list[int]:
        """The number of values of each choice."""
        low, high = self.space.low, self.space.high
        return (high[(low == -0.5) & is_a_bound(high)] + 0.5).long().tolist()


def is_image_spec(spec: TensorSpec) -> bool:
    """Whether one env's observation is an image, by its spec's class or by its size."""
    return isinstance(spec, ImageSpec) if isinstance(spec, _Marked) else is_image(spec.shape)


def entries_of(spec: TensorSpec) -> dict[Path, TensorSpec]:
    """Return the tensors of an observation by their paths, sorted. A lone one has the path ``()``.

    Example:
        >>> from torchrl.data import Unbounded
        >>> list(entries_of(Composite(goal=Unbounded(2), arm=Composite(angle=Unbounded(1)))))
        [('arm', 'angle'), ('goal',)]
    """
    if not isinstance(spec, Composite):
        return {(): spec}
    return {
        (name, *path): entry
        for name in sorted(spec.keys())
        for path, entry in entries_of(spec[name]).items()
    }


def name_of(path: Path) -> str:
    """Return an entry's name as users type it, such as ``sensors.camera``."""
    return ".".join(path) or "observation"


def named(paths: Sequence[Path], names: Sequence[str]) -> list[Path]:
    """Return the ``paths`` that ``names`` pick, or pick parts of. A group has all its entries."""

    def under(name: str) -> list[Path]:
        return [path for path in paths if f"{name_of(path)}.".startswith(f"{name}.")]

    chosen = {name: under(name) or under(re.sub(f"{INDEX}$", "", name)) for name in names}
    for name, found in chosen.items():
        if not found:
            known = ", ".join(map(name_of, paths))
            raise ValueError(f"The observation has no entry {name!r}: it has {known}.")
    return [path for path in paths if any(path in found for found in chosen.values())]


class Part(NamedTuple):
    """An entry of an observation, with a slice along each dimension if it is only a part of one.

    In an entry that stacks ``frames`` along ``dim``, the slices are of each frame.
    """

    source: Path
    slices: tuple[slice, ...] = ()
    frames: int = 1
    dim: int = -1

    def of(self, values: Tensor) -> Tensor:
        """Take the entry's values, with any leading dimensions."""
        if not self.slices:
            return values
        index: Any = (..., *self.slices)
        frames = [frame[index] for frame in values.chunk(self.frames, self.dim)]
        return frames[0] if self.frames == 1 else torch.cat(frames, self.dim)

    def spec_in(self, specs: Mapping[Path, TensorSpec]) -> TensorSpec:
        return rearranged(specs[self.source], self.of) if self.slices else specs[self.source]


def stacked_dim(spec: TensorSpec) -> int:
    """Return the dimension along which an entry's frames are stacked."""
    return -3 if is_image_spec(spec) else -1


def parts_named(
    specs: Mapping[Path, TensorSpec], names: Sequence[str] | None, frames: int = 1
) -> dict[Path, Part]:
    """Return what ``names`` pick, or with None all. A name may end in an index, as in NumPy.

    Example:
        >>> parts_named({("stats",): Unbounded(27)}, ["stats[0:2]"])["stats[0:2]",].slices
        (slice(0, 2, None),)
    """
    paths, parts = list(specs), {}
    for path in paths if names is None else named(paths, names):
        for name in [x for x in names or () if path in named(paths, [x])] or [name_of(path)]:
            index = None if name == name_of(path) else re.search(f"{INDEX}$", name)
            if index is None:
                parts[path] = Part(path)
            else:
                own = (*path[:-1], name_of(path[-1:]) + index[0])
                shape, dim = list(specs[path].shape), stacked_dim(specs[path]) if frames > 1 else -1
                if frames > 1:
                    shape[dim] //= frames
                parts[own] = Part(path, _slices(name, index[0], shape), frames, dim)
    return parts


def _slices(name: str, index: str, shape: list[int]) -> tuple[slice, ...]:
    """A single position keeps its dimension, so that a part of a grid is a grid."""
    terms, slices = index[1:-1].replace(" ", "").split(","), []
    for term, size in zip(terms, shape, strict=False):
        if re.fullmatch(r"-?\d+", term):
            term = f"{term}:{int(term) + 1 or ''}"
        if found := re.fullmatch(r"(-?\d+)?:(-?\d+)?(?::([1-9]\d*))?", term):
            own = slice(*(int(x) if x else None for x in found.groups()))
            if range(size)[own] and max(abs(own.start or 0), abs(own.stop or 0)) <= size:
                slices.append(own)
    if len(slices) < len(terms):
        raise ValueError(f"{name} is no part of that entry, whose shape is {list(shape)}.")
    return (*slices, *[slice(None)] * (len(shape) - len(slices)))


def rearranged(spec: TensorSpec, function: Callable[[Tensor], Tensor]) -> TensorSpec:
    """Return the spec of ``function(values)``, which may pick, repeat and move the values."""
    shape = function(spec.zero()).shape
    if isinstance(spec, Bounded):
        low, high = (function(x.expand(spec.shape)) for x in (spec.space.low, spec.space.high))
        kind = type(spec) if isinstance(spec, _Marked) else Bounded
        return kind(low, high, shape, spec.device, spec.dtype)
    if isinstance(spec, OneHot | Binary):
        return Binary(shape=shape, device=spec.device, dtype=spec.dtype)
    if classes := index_classes(spec):
        counts = function(torch.tensor(classes).expand(spec.shape))
        return MultiCategorical(counts, device=spec.device, dtype=spec.dtype)
    return Unbounded(shape, spec.device, spec.dtype)


def most_values(spec: TensorSpec, together: int = 1) -> int:
    """Return about how many values an episode shows in ``together`` of a spec's last entries.

    A measurement is taken to pass through 256 bins.
    """
    each = [256] * together
    if isinstance(spec, Bounded) and not spec.dtype.is_floating_point:
        ranges = spec.space.high.double() - spec.space.low.double() + 1
        each = [int(x) for x in ranges.reshape(-1, together).amax(0).tolist()]
    return math.prod(each)


def grid_classes(spec: TensorSpec) -> list[int] | None:
    """The number of codes in each channel of a symbolic ``[H, W, C]`` grid, or else None."""
    if len(spec.shape) != 3 or not isinstance(spec, Bounded):
        return None
    if spec.dtype == torch.bool or spec.dtype.is_floating_point:
        return None
    high = spec.space.high.flatten(0, 1).amax(0)
    looks_so = spec.space.low.min() >= 0 and 1 < high.max() < _MOST_CODES
    is_grid = isinstance(spec, GridSpec) or (looks_so and not is_image_spec(spec))
    return [int(code) + 1 for code in high] if is_grid else None


def index_classes(spec: TensorSpec) -> int | list[int] | None:
    """The number of values that an index spec's entries take, or None for any other spec."""
    if isinstance(spec, OneHot | Binary) or not isinstance(spec, Categorical):
        return None
    if isinstance(spec, MultiCategorical) and spec.shape:
        return spec.nvec.expand(spec.shape).reshape(-1, spec.shape[-1]).amax(0).tolist()
    return int(spec.nvec.max() if isinstance(spec, MultiCategorical) else spec.n)


def is_vector(spec: TensorSpec) -> bool:
    """Whether an entry holds plain numbers: it is no image, symbolic grid, index or text."""
    is_marked = isinstance(spec, _Marked)
    return not (is_marked or is_image_spec(spec) or grid_classes(spec) or index_classes(spec))


def one_hot_sizes(spec: OneHot) -> list[int]:
    """Return the number of values of each choice along a one-hot spec's last dimension."""
    sizes = getattr(spec, "nvec", None)
    return [int(spec.n)] if sizes is None else [int(size) for size in sizes]


def middle_and_reach(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Return the middle of each range and half its width, or 0 and 1 where it is unbounded."""
    is_bounded = has_bounds(low, high)
    return (high / 2 + low / 2).where(is_bounded, 0.0), (high / 2 - low / 2).where(is_bounded, 1.0)


def has_bounds(low: Tensor, high: Tensor) -> Tensor:
    return (low < high) & is_a_bound(low) & is_a_bound(high)


def is_a_bound(limit: Tensor) -> Tensor:
    """Envs write "no bound" as infinity, or as the largest number of their dtype."""
    return limit.abs() < _NO_BOUND
