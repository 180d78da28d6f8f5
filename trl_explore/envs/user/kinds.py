"""Deciding what an entry of a user's observation is, from its spec and its name alone.

No value is looked at, so training, evaluation and export all decide alike.
"""

import re

import torch
from torchrl.data import Bounded, TensorSpec

from trl_explore.envs.user import entries
from trl_explore.envs.user.entries import Entry, bounds_of, has_channels_last, integer_bounds
from trl_explore.functional.images import is_image
from trl_explore.modules.flat import ID_BITS
from trl_explore.modules.specs import TextSpec, grid_classes, index_classes, is_a_bound, rearranged

KINDS = ("image", "grid", "categories", "text", "vector", "array")

_SMALLEST_SIDE = 3
_MOST_VALUES = 2**24  # Each has a row in an embedding table.
_MOST_OWN_ROWS = 4096  # With more rows in all, the ids of a `Box` share one table.
_MOST_DECLARED_ROWS = 2**16  # Likewise for those of a `MultiDiscrete`.
_SHORTEST_BOARD = 16
# Words in an entry's name. A singular stands for its plural too.
_TEXT_WORDS = {"message", "mission", "text", "instruction", "description", "prompt", "str"}
_IMAGE_WORDS = {"image", "camera", "pixel", "screen", "frame", "depth", "rgb"}
_ID_WORDS = {
    "id",
    "glyph",
    "chars",
    "letter",
    "token",
    "tiles",
    "symbol",
    "type",
    "kind",
    "special",
}
_ID_WORDS |= {"category", "categories", "classes", "oclasses", "label"}


def entry_for(name: str, spec: TensorSpec, kind: str | None, *, exact_integers: bool) -> Entry:
    """Return the entry of that ``kind``, or with None of the one that it seems to be."""
    if index_classes(spec):
        return _declared_as_discrete(name, spec, kind, exact_integers=exact_integers)
    doubt = None
    if kind is None:
        kind, doubt = _guess(name, spec) if exact_integers else (_by_shape(spec), None)
    elif kind in ("image", "grid") and len(spec.shape) < 2:
        raise ValueError(f"{name!r} has the shape {list(spec.shape)}, so it is no {kind}.")
    entry: Entry
    if kind == "categories" and _rows(spec) <= _MOST_OWN_ROWS:
        entry = entries.Discrete(spec)
    elif kind in ("grid", "categories"):
        entry = entries.Grid(spec, has_sides=kind == "grid", is_marked=exact_integers)
    elif kind == "vector":
        entry = entries.Vector(spec, exact_integers=exact_integers)
    else:
        entry = entries.Text(spec) if kind == "text" else entries.Image(spec)
    entry.doubt = doubt
    return entry


def _declared_as_discrete(
    name: str, spec: TensorSpec, kind: str | None, *, exact_integers: bool
) -> Entry:
    is_many = exact_integers and spec.shape.numel() > 1 and _rows(spec) > _MOST_DECLARED_ROWS
    if kind == "text":
        return entries.Text(spec)
    if kind == "grid" or (kind in (None, "categories") and is_many):
        return entries.Grid(spec)
    if kind not in (None, "categories"):
        raise ValueError(f"{name!r} is discrete, so it cannot be read as {kind}.")
    if (most := int(integer_bounds(spec)[1].max()) + 1) > _MOST_VALUES:
        raise ValueError(
            f"{name!r} has {most} values, which is too many to embed each. Declare it as a Box, "
            "and read that as categories."
        )
    return entries.Discrete(spec)


def _rows(spec: TensorSpec) -> float:
    low, high = integer_bounds(spec)
    return (high.double() - low.double() + 1).sum().item()


def _guess(name: str, spec: TensorSpec) -> tuple[str, str | None]:
    """Return the likeliest kind, and another that the spec would suit as well."""
    usual = _by_shape(spec)
    if isinstance(spec, TextSpec):
        return "text", None
    if usual == "grid" or not isinstance(spec, Bounded) or spec.dtype.is_floating_point:
        return usual, None
    low, high = integer_bounds(spec)
    least, most = int(low.min()), int(high.max())
    if most - least < 2:  # Flags are the same as ids and as quantities.
        return usual, None
    words = set(re.split(r"[\W_\d]+", name.lower()))
    words |= {word.removesuffix("s") for word in words}
    has_sides = len(spec.shape) <= 4 and _has_sides(spec.shape)
    as_ids = "grid" if has_sides else "categories"
    is_bytes = least == 0 and most in (127, 255)
    if is_bytes and spec.shape and spec.shape[-1] >= _SHORTEST_BOARD and words & _TEXT_WORDS:
        return "text", "vector"
    if words & _ID_WORDS:
        return as_ids, usual
    if words & _IMAGE_WORDS and has_sides:
        return "image", None
    if usual == "image" and len(spec.shape) > 2 and (least, most) == (0, 255):
        return usual, None
    has_levels = least == 0 and most >= 255 and (most + 1).bit_count() == 1
    has_levels |= usual == "image" and is_image(spec.shape) and most > 255
    is_unbounded = not is_a_bound(torch.stack([low, high]).double()).all()
    is_unbounded |= spec.dtype != torch.uint8 and most == torch.iinfo(spec.dtype).max
    is_one_range = bool((low == least).all() and (high == most).all()) and not is_unbounded
    is_board = len(spec.shape) == 1 and len(low) >= _SHORTEST_BOARD and most - least < 2**ID_BITS
    if is_one_range and not has_levels and (has_sides or is_board):
        return as_ids, usual
    return usual, as_ids


def _has_sides(shape: torch.Size) -> bool:
    sides = shape[-3:-1] if has_channels_last(shape) else shape[-2:]
    return len(shape) >= 2 and min(sides) >= _SMALLEST_SIDE


def _by_shape(spec: TensorSpec) -> str:
    """Return ``"image"``, ``"vector"``, or for a small one of few codes ``"grid"``."""
    if len(spec.shape) == 2:  # It may as well be a stack or a table of vectors.
        low, high = (x.unique().tolist() for x in bounds_of(spec))
        has_levels = low == [0] and high in ([1], [255], [65535])
        return (
            "image" if is_image(spec.shape) or (min(spec.shape) >= 5 and has_levels) else "vector"
        )
    if len(spec.shape) > 5 or not _has_sides(spec.shape):
        return "vector"
    if len(spec.shape) == 4 and has_channels_last(spec.shape):
        spec = rearranged(spec, lambda frames: frames.movedim(0, 2).flatten(2))
        return "grid" if grid_classes(spec) else "image"
    return "grid" if has_channels_last(spec.shape) and grid_classes(spec) else "image"
