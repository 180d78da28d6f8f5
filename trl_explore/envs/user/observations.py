"""Deciding what each entry of a user's observation is, and converting it for the networks."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import Binary, Bounded, Composite, TensorSpec, Unbounded

from trl_explore.functional.images import is_image
from trl_explore.functional.nested import Observation
from trl_explore.modules.encoders import FlatEncoder
from trl_explore.modules.specs import (
    EXACT_FLOATS,
    ImageSpec,
    Path,
    grid_classes,
    has_bounds,
    index_classes,
    name_of,
    named,
)

KINDS = ("image", "vector", "array")

_SMALLEST_SIDE = 3
_MOST_VALUES = 2**24  # Each has a row in an embedding table.
# A TorchRL spec cannot have these as keys: they are its attributes, or its constructor's arguments.
_RESERVED = {"shape", "device", "dtype", "space", "names", "batch_size"}
_RESERVED |= {"self", "cls", "data_cls", "step_mdp_static"}


class Entry:
    """One entry as the env gives it. This base class passes it on unchanged.

    Attributes:
        spec: the spec of what :meth:`convert` returns.
        limits: the least and the most that the env may give, if other integers would be misread.
    """

    kind = "array"
    limits: tuple[int, Tensor] | None = None

    def __init__(self, spec: TensorSpec, *, narrow: bool = False) -> None:
        self.given = self.spec = spec
        if narrow and spec.dtype.is_floating_point:
            self.spec = spec.clone().to(torch.float32)
        if classes := index_classes(spec) or grid_classes(spec):
            self.limits = 0, torch.tensor(classes) - 1

    def convert(self, values: Tensor) -> Tensor:
        """Take one value for each env."""
        return values.to(self.spec.dtype)

    def describe(self, dtype: str) -> str:
        return f"{self.kind} {list(self.given.shape)} of {dtype}"


class _Grid(Entry):
    """It becomes ``[H, W, C]``, with any stacked frames side by side in the channels."""

    kind = "symbolic grid"

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__(spec)
        if len(spec.shape) == 4:
            self.spec = _unstacked(spec)
            self.limits = 0, spec.space.high.long()

    def convert(self, values: Tensor) -> Tensor:
        return values.movedim(1, 3).flatten(3) if len(self.given.shape) == 4 else values


def _unstacked(spec: TensorSpec) -> TensorSpec:
    if len(spec.shape) != 4 or not isinstance(spec, Bounded):
        return spec
    low, high = (x.movedim(0, 2).flatten(2) for x in (spec.space.low, spec.space.high))
    return Bounded(low, high, low.shape, "cpu", spec.dtype)


class _Discrete(Entry):
    def __init__(self, spec: TensorSpec) -> None:
        super().__init__(spec)
        self.classes: Any = index_classes(spec)
        self.spec = spec.clone().to(torch.int64)

    def describe(self, dtype: str) -> str:
        shape = f" {list(self.given.shape)}" if self.given.shape else ""
        return f"discrete{shape} with {self.classes} values"


class _Vector(Entry):
    kind = "vector"

    def __init__(self, spec: TensorSpec, *, exact_integers: bool) -> None:
        super().__init__(spec)
        self.limits = None
        # The networks would take some shapes for images or grids.
        is_plain = len(spec.shape) in (1, 2) and not is_image(spec.shape)
        shape = spec.shape if is_plain else (math.prod(spec.shape),)
        if isinstance(spec, Binary) or spec.dtype == torch.bool:
            self.spec = Binary(shape=shape, dtype=torch.int8)
        elif exact_integers and _exceeds_float32(spec):
            bounds = (spec.space.low, spec.space.high)
            low, high = (x.cpu().long().expand(spec.shape).reshape(shape) for x in bounds)
            self.spec = Bounded(low, high, shape, "cpu", torch.int64)
        else:
            dtype = torch.uint8 if spec.dtype == torch.uint8 else torch.float32
            low, high = (x.reshape(shape).to(dtype) for x in _bounds(spec))
            self.spec = Bounded(low, high, shape, "cpu", dtype)

    def convert(self, values: Tensor) -> Tensor:
        return values.reshape(len(values), *self.spec.shape).to(self.spec.dtype)


class _Image(Entry):
    """It becomes ``[C, H, W]``: bytes if 256 levels are enough, and else floats in [0, 1]."""

    kind = "image"

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__(spec)
        self.channels_last, self.limits = _has_channels_last(spec.shape), None
        sides = spec.shape[-3:-1] if self.channels_last else spec.shape[-2:]
        shape = (math.prod(spec.shape) // math.prod(sides), *sides)
        low, high = _bounds(spec)
        self.low, self.range = low.min().item(), (high.max() - low.min()).item()
        if not has_bounds(low.min(), high.max()):
            self.low, self.range = 0.0, 1.0
            self.spec = ImageSpec(-torch.inf, torch.inf, shape, "cpu")
        elif not spec.dtype.is_floating_point and self.range <= 255:
            self.spec = ImageSpec(0, 255, shape, "cpu", torch.uint8)
            if (spec.dtype, self.range) not in ((torch.uint8, 255), (torch.bool, 1)):
                self.limits = int(self.low), high.max().long()
        else:
            self.spec = ImageSpec(0, 1, shape, "cpu")

    def convert(self, values: Tensor) -> Tensor:
        planes = values.movedim(-1, -3) if self.channels_last else values
        planes = planes.reshape(len(values), *self.spec.shape)
        is_bytes = self.spec.dtype == torch.uint8
        if is_bytes and (planes.dtype, self.low, self.range) == (torch.uint8, 0, 255):
            return planes.contiguous()
        scaled = (planes.float() - self.low) / self.range
        return ((255 * scaled).round().byte() if is_bytes else scaled).contiguous()

    def describe(self, dtype: str) -> str:
        channels, height, width = self.spec.shape
        return f"{super().describe(dtype)}, as {channels} x {height} x {width}"


def _bounds(spec: TensorSpec) -> tuple[Tensor, Tensor]:
    if isinstance(spec, Bounded):
        return spec.space.low.cpu().double(), spec.space.high.cpu().double()
    most = 1 if isinstance(spec, Binary) or spec.dtype == torch.bool else 255
    sides = (0, most) if most == 1 or spec.dtype == torch.uint8 else (-math.inf, math.inf)
    low, high = (torch.full(spec.shape, side, dtype=torch.float64) for side in sides)
    return low, high


def _exceeds_float32(spec: TensorSpec) -> bool:
    """Whether it has integers that float32 would merge, so that no count could tell them apart."""
    if spec.dtype.is_floating_point:
        return False
    return bool(torch.stack([spec.space.low, spec.space.high]).double().abs().max() > EXACT_FLOATS)


def _has_channels_last(shape: torch.Size) -> bool:
    """Two equal lengths are the sides. Otherwise the channels are the shorter end."""
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    return middle != last and (first == middle or last < first)


def _looks_like_an_image(spec: TensorSpec) -> bool:
    if len(spec.shape) == 2:  # It may as well be a stack or a table of vectors.
        low, high = (x.unique().tolist() for x in _bounds(spec))
        has_levels = low == [0] and high in ([1], [255], [65535])
        return is_image(spec.shape) or (min(spec.shape) >= 5 and has_levels)
    if len(spec.shape) not in (3, 4, 5):
        return False
    sides = spec.shape[-3:-1] if _has_channels_last(spec.shape) else spec.shape[-2:]
    return min(sides) >= _SMALLEST_SIDE


def _converted(name: str, spec: TensorSpec, kind: str | None, *, exact_integers: bool) -> Entry:
    if classes := index_classes(spec):
        if torch.tensor(classes).max() > _MOST_VALUES:
            raise ValueError(
                f"{name!r} has {classes} values, which is too many to embed each. Declare it as a "
                "Box, or leave it out."
            )
        if kind is not None:
            raise ValueError(f"{name!r} is discrete, so it cannot be read as {kind}.")
        return _Discrete(spec)
    if kind == "image" and len(spec.shape) < 2:
        raise ValueError(f"{name!r} has the shape {list(spec.shape)}, so it is no image.")
    if kind is None and _looks_like_an_image(spec):
        if _has_channels_last(spec.shape) and grid_classes(_unstacked(spec)):
            return _Grid(spec)
        kind = "image"
    return _Image(spec) if kind == "image" else _Vector(spec, exact_integers=exact_integers)


class Observations:
    """Turn an env's entries into the ``"observation"`` that agents and bonuses read.

    Args:
        specs: each entry's, by its path.
        read_as: one of ``KINDS`` for all entries, or for some of them by name.
        narrow: whether the floats of an ``"array"`` become float32, as all others do.
        exact_integers: whether a vector is int64 where float32 would merge its integers.
        join: whether entries become one float vector, in the env's order, if none is an image.
            Discrete ones are one-hot in it.

    Attributes:
        spec: the result's. It is a ``Composite`` if there are several entries.
    """

    def __init__(
        self,
        specs: Mapping[Path, TensorSpec],
        read_as: Mapping[str, str] | str | None = None,
        *,
        narrow: bool = False,
        exact_integers: bool = True,
        join: bool = False,
    ) -> None:
        if isinstance(read_as, str):
            read_as = dict.fromkeys(map(name_of, specs), read_as)
        kinds = {x: y for name, y in (read_as or {}).items() for x in named([*specs], [str(name)])}
        if unknown := [kind for kind in kinds.values() if kind not in KINDS]:
            raise ValueError(f"An entry can be read as {' or '.join(KINDS)}, not {unknown[0]!r}.")
        self.entries = {
            path: Entry(spec, narrow=narrow)
            if kinds.get(path) == "array"
            else _converted(name_of(path), spec, kinds.get(path), exact_integers=exact_integers)
            for path, spec in specs.items()
        }
        if len(set(map(as_key, specs))) < len(specs):
            raise ValueError(
                f"Two of {[*map(name_of, specs)]} differ only by underscores. Rename one."
            )
        own = [entry.spec for entry in self.entries.values()]
        self._flat: list[FlatEncoder] = []
        has_image = any(isinstance(x, ImageSpec) or is_image(x.shape) for x in own)
        is_vector = len(own) == 1 and len(own[0].shape) == 1 and own[0].dtype == torch.float32
        if join and not has_image and not is_vector:
            self._flat = [FlatEncoder(x.shape, classes=index_classes(x)) for x in own]
            self.spec = Unbounded(sum(x.out_features for x in self._flat), "cpu", torch.float32)
        elif len(own) == 1:
            self.spec = own[0]
        else:
            self.spec = Composite(dict(zip(map(as_key, self.entries), own, strict=True)))

    @property
    def converts(self) -> bool:
        """Whether any value differs from the env's, other than in its precision."""
        changed = (
            x.kind == "image" or x.spec.shape != x.given.shape for x in self.entries.values()
        )
        return bool(self._flat) or any(changed)

    @property
    def whole_paths(self) -> list[Path]:
        """The paths in :attr:`spec` of the vectors that the env gives as integers."""
        return [
            as_key(path) if len(self.entries) > 1 else ()
            for path, entry in self.entries.items()
            if entry.kind == "vector" and not (self._flat or entry.given.dtype.is_floating_point)
        ]

    def __call__(self, given: Mapping[Path, Tensor]) -> dict[Path, Tensor]:
        return {path: entry.convert(given[path]) for path, entry in self.entries.items()}

    def pack(self, converted: Mapping[Path, Tensor]) -> Observation:
        values = list(converted.values())
        if self._flat:
            return torch.cat([flat(x) for flat, x in zip(self._flat, values, strict=True)], -1)
        if len(values) == 1:
            return values[0]
        return TensorDict(dict(zip(map(as_key, converted), values, strict=True)), [len(values[0])])

    def describe(self, declared_dtypes: Mapping[Path, str]) -> list[str]:
        joined = ", joined into one vector" if self._flat and len(self.entries) > 1 else ""
        dtypes = {
            path: str(x.given.dtype).removeprefix("torch.") for path, x in self.entries.items()
        }
        return [
            f"{name_of(path)}: {x.describe(declared_dtypes.get(path, dtypes[path]))}{joined}"
            for path, x in self.entries.items()
        ]


def as_key(path: Path) -> Path:
    """Return a path that TorchRL can hold. Its collectors drop what begins with an underscore."""
    is_taken = (name in _RESERVED or name.startswith("_") for name in path)
    return tuple(
        f"{name.lstrip('_') or 'entry'}_" if taken else name
        for name, taken in zip(path, is_taken, strict=True)
    )
