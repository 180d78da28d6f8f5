"""The kinds of entry in a user's observation, and how each is converted for the networks."""

import math

import torch
from torch import Tensor
from torchrl.data import Binary, Bounded, MultiCategorical, TensorSpec

from trl_explore.envs.user.actions import brief
from trl_explore.functional.images import is_image
from trl_explore.modules.flat import ID_BITS
from trl_explore.modules.specs import (
    EXACT_FLOATS,
    GridSpec,
    ImageSpec,
    TextSpec,
    grid_classes,
    has_bounds,
    index_classes,
)


class Entry:
    """One entry as the env gives it. This base class passes it on unchanged.

    Attributes:
        spec: the spec of what :meth:`convert` returns.
        limits: the least and the most that the env may give, if other integers would be misread.
        doubt: the other kind that it might be, if its spec does not tell.
    """

    kind = "array"
    doubt: str | None = None
    limits: tuple[int | Tensor, Tensor] | None = None

    def __init__(self, spec: TensorSpec, *, narrow: bool = False) -> None:
        self.given = self.spec = spec
        if narrow and spec.dtype.is_floating_point:
            self.spec = spec.clone().to(torch.float32)
        if classes := index_classes(spec) or grid_classes(spec):
            self.limits = 0, torch.tensor(classes) - 1

    def allows(self, values: Tensor) -> Tensor:
        """Whether each value is a whole number within the ``limits``."""
        low, high = (x if isinstance(x, int) else x.to(values.device) for x in self.limits or ())
        whole = values.long()
        is_within = (whole >= low) & (whole <= high)
        return is_within & (whole == values) if values.is_floating_point() else is_within

    def move_to(self, device: torch.device) -> None:
        """Keep the bounds where the values are, since a CUDA graph can hold no transfer."""
        vars(self).update({k: x.to(device) for k, x in vars(self).items() if isinstance(x, Tensor)})
        if self.limits is not None:
            self.limits = torch.as_tensor(self.limits[0]).to(device), self.limits[1].to(device)

    def convert(self, values: Tensor) -> Tensor:
        """Take one value for each env."""
        return values.to(self.spec.dtype)

    def describe(self, dtype: str) -> str:
        return f"{self.kind} {list(self.given.shape)} of {dtype}"


class Grid(Entry):
    """Ids that share their embeddings. They become ``[H, W, C]``, or with no sides ``[N, 1, 1]``.

    Stacked frames lie side by side in the channels. So do the digits of an id whose range is
    large, which keeps the tables small and every id distinct.

    Args:
        spec: the env's.
        has_sides: whether the layout is kept.
        is_marked: whether its spec is a ``GridSpec``, and not a plain ``Bounded``.
    """

    def __init__(self, spec: TensorSpec, *, has_sides: bool = True, is_marked: bool = True) -> None:
        super().__init__(spec)
        self._has_sides = has_sides and 2 <= len(spec.shape) <= 4
        self.kind = "symbolic grid" if self._has_sides else "categories"
        low, high = integer_bounds(spec)
        self.limits = int(low.min()), high
        least, most = int(low.min()), int(high.max())
        self._first = 0 if least >= 0 and most < 2**ID_BITS else least
        self._digits = math.ceil(max(1, most - self._first).bit_length() / ID_BITS)
        tops = self._as_cells(high[None])[0]
        if self._digits == 1:
            tops = (tops - self._first).amax((0, 1)).expand_as(tops)
        else:
            wraps = most - least >= 2**63
            last = 2**ID_BITS - 1 if wraps else (most - least) >> ID_BITS * (self._digits - 1)
            each = torch.tensor([2**ID_BITS - 1] * (self._digits - 1) + [last])
            tops = each.repeat(*tops.shape)
        self._is_shifted = self._first != 0 or self._digits > 1
        dtype = torch.int16 if self._is_shifted or spec.dtype.is_floating_point else spec.dtype
        dtype = torch.uint8 if dtype == torch.bool else dtype
        kind = GridSpec if is_marked else Bounded
        self.spec = kind(
            torch.zeros_like(tops, dtype=dtype), tops.to(dtype), tops.shape, "cpu", dtype
        )

    def _as_cells(self, values: Tensor) -> Tensor:
        if not self._has_sides:
            return values.reshape(len(values), -1, 1, 1)
        if len(self.given.shape) == 2:
            return values.unsqueeze(-1)
        if not has_channels_last(self.given.shape):
            return values.flatten(1, -3).movedim(1, 3)
        return values.movedim(1, 3).flatten(3) if len(self.given.shape) == 4 else values

    def convert(self, values: Tensor) -> Tensor:
        ids = self._as_cells(values)
        if self._is_shifted:
            ids = ids.long() - self._first
            digits = [ids // 2 ** (ID_BITS * x) % 2**ID_BITS for x in range(self._digits)]
            ids = torch.stack(digits, -1).flatten(3)
        return ids.to(self.spec.dtype)

    def describe(self, dtype: str) -> str:
        return super().describe(dtype) + ", as ids" * (self.doubt is not None)


class Discrete(Entry):
    """Integers that each have a table of their own. Those of a ``Box`` then count from 0."""

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__(spec)
        self._first: Tensor | None = None
        if index_classes(spec):
            self.spec = spec.clone().to(torch.int64)
        else:
            self.limits = low, high = integer_bounds(spec)
            self.kind = "categories"
            self._first, self.spec = low.flatten(), MultiCategorical((high - low + 1).flatten())

    def convert(self, values: Tensor) -> Tensor:
        if self._first is None:
            return values.long()
        return values.reshape(len(values), -1).long() - self._first.to(values.device)

    def describe(self, dtype: str) -> str:
        kind = "discrete" if self._first is None else "categories"
        shape = f" {list(self.given.shape)}" if self.given.shape else ""
        return f"{kind}{shape} with {brief(index_classes(self.spec) or [])} values"


class Text(Entry):
    """Bytes of one string or of several, which become one row."""

    kind = "text"

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__(spec)
        self.limits = 0, torch.tensor(255)
        self.spec = TextSpec(0, 255, (1, spec.shape.numel()), "cpu", torch.uint8)

    def convert(self, values: Tensor) -> Tensor:
        return values.reshape(len(values), 1, -1).byte()


class Vector(Entry):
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
            low, high = (x.reshape(shape).to(dtype) for x in bounds_of(spec))
            self.spec = Bounded(low, high, shape, "cpu", dtype)

    def convert(self, values: Tensor) -> Tensor:
        return values.reshape(len(values), *self.spec.shape).to(self.spec.dtype)

    def describe(self, dtype: str) -> str:
        return super().describe(dtype) + ", as quantities" * (self.doubt is not None)


class Image(Entry):
    """It becomes ``[C, H, W]``: bytes if 256 levels are enough, and else floats in [0, 1]."""

    kind = "image"

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__(spec)
        self.channels_last, self.limits = has_channels_last(spec.shape), None
        sides = spec.shape[-3:-1] if self.channels_last else spec.shape[-2:]
        shape = (math.prod(spec.shape) // math.prod(sides), *sides)
        low, high = bounds_of(spec)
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
        if planes.dtype == torch.bool:
            return planes.contiguous().byte() * 255
        scaled = (planes.float() - self.low) / self.range
        return ((255 * scaled).round().byte() if is_bytes else scaled).contiguous()

    def describe(self, dtype: str) -> str:
        channels, height, width = self.spec.shape
        return f"{super().describe(dtype)}, as {channels} x {height} x {width}"


def bounds_of(spec: TensorSpec) -> tuple[Tensor, Tensor]:
    if isinstance(spec, Bounded):
        return spec.space.low.cpu().double(), spec.space.high.cpu().double()
    most = 1 if isinstance(spec, Binary) or spec.dtype == torch.bool else 255
    sides = (0, most) if most == 1 or spec.dtype == torch.uint8 else (-math.inf, math.inf)
    low, high = (torch.full(spec.shape, side, dtype=torch.float64) for side in sides)
    return low, high


def integer_bounds(spec: TensorSpec) -> tuple[Tensor, Tensor]:
    """Return each entry's least and greatest value as int64, exactly."""
    if isinstance(spec, Bounded) and not spec.dtype.is_floating_point:
        low, high = spec.space.low.cpu().long(), spec.space.high.cpu().long()
    elif classes := index_classes(spec):
        low, high = torch.tensor(0), torch.tensor(classes) - 1
    else:
        low, high = (x.clamp(-(2**62), 2**62).long() for x in bounds_of(spec))
    return low.expand(spec.shape), high.expand(spec.shape)


def _exceeds_float32(spec: TensorSpec) -> bool:
    """Whether it has integers that float32 would merge, so that no count could tell them apart."""
    if spec.dtype.is_floating_point:
        return False
    return bool(torch.stack([spec.space.low, spec.space.high]).double().abs().max() > EXACT_FLOATS)


def has_channels_last(shape: torch.Size) -> bool:
    """Two equal lengths are the sides. Otherwise the channels are the shorter end."""
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    return middle != last and (first == middle or last < first)
