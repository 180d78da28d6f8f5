"""What a spec says about how to read an observation or an action."""

import abc
import math
from collections.abc import Sequence
from typing import Any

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
)

from trl_explore.functional.images import is_image

Path = tuple[str, ...]

EXACT_FLOATS = 2**24  # float32 holds every integer up to this.
_MOST_CODES = 64
_NO_BOUND = 2e9


class _KeepsItsClass(type(Bounded)):  # type: ignore[misc]
    """``Bounded``'s own metaclass turns each instance into one of TorchRL's classes."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return abc.ABCMeta.__call__(cls, *args, **kwargs)


class ImageSpec(Bounded, metaclass=_KeepsItsClass):
    """The spec of a ``[C, H, W]`` image of any size, in bytes or in floats.

    Without it, only an observation of 36 pixels a side or more is given to convolutions.

    Example:
        >>> from trl_explore.modules import default_encoder
        >>> type(default_encoder(ImageSpec(0, 1, (3, 5, 5)), 32)).__name__
        'ConvEncoder'
    """

    def to(self, dest: Any) -> "ImageSpec":
        moved = super().to(dest)  # TorchRL makes a plain `Bounded` here.
        moved.__class__ = ImageSpec
        return moved


def is_image_spec(spec: TensorSpec) -> bool:
    """Whether one env's observation is an image, by its spec's class or by its size."""
    return isinstance(spec, ImageSpec) or is_image(spec.shape)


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
    """Return the ``paths`` that ``names`` pick. The name of a group picks all of its entries."""
    chosen = {
        name: [path for path in paths if f"{name_of(path)}.".startswith(f"{name}.")]
        for name in names
    }
    for name, found in chosen.items():
        if not found:
            known = ", ".join(map(name_of, paths))
            raise ValueError(f"The observation has no entry {name!r}: it has {known}.")
    return [path for path in paths if any(path in found for found in chosen.values())]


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
    is_codes = spec.space.low.min() >= 0 and 1 < high.max() < _MOST_CODES
    return [int(code) + 1 for code in high] if is_codes and not is_image_spec(spec) else None


def index_classes(spec: TensorSpec) -> int | list[int] | None:
    """The number of values that an index spec's entries take, or None for any other spec."""
    if isinstance(spec, OneHot | Binary) or not isinstance(spec, Categorical):
        return None
    if isinstance(spec, MultiCategorical) and spec.shape:
        return spec.nvec.expand(spec.shape).reshape(-1, spec.shape[-1]).amax(0).tolist()
    return int(spec.nvec.max() if isinstance(spec, MultiCategorical) else spec.n)


def is_vector(spec: TensorSpec) -> bool:
    """Whether an entry holds plain numbers: it is no image, symbolic grid or index."""
    return not (is_image_spec(spec) or grid_classes(spec) or index_classes(spec))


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
