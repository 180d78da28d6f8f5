"""What an observation's spec says about how to read it."""

import abc
import math
from collections.abc import Sequence
from typing import Any

from torchrl.data import Bounded, Composite, TensorSpec

Path = tuple[str, ...]

_SMALLEST_IMAGE = 36  # The Nature CNN needs this many pixels a side.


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


def is_image(shape: Sequence[int]) -> bool:
    """Whether one observation of this shape is an image, rather than a vector or a small grid."""
    return len(shape) in (2, 3) and sorted(shape)[-2] >= _SMALLEST_IMAGE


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
