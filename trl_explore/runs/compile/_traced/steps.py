"""What a program is made of: blocks of memory, views of them, and steps that read and write."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

Sizes = tuple[int, ...]


class Owner(enum.Enum):
    """Who allocates a block."""

    PROGRAM = enum.auto()
    CALLER = enum.auto()
    TORCH = enum.auto()


@dataclass(eq=False)
class Block:
    """A tensor's storage. Its size in bytes is known only if the program owns it."""

    owner: Owner
    size: int = 0


class View(NamedTuple):
    """A tensor. Its strides count entries, and its offset counts bytes."""

    block: Block
    dtype: torch.dtype
    shape: Sizes
    strides: Sizes
    offset: int = 0

    def expand(self, shape: Sizes) -> "View":
        own = (0 if n == 1 else x for n, x in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *own))

    def unsqueeze(self, dim: int) -> "View":
        shape, strides = self.shape, self.strides
        return self._replace(
            shape=(*shape[:dim], 1, *shape[dim:]), strides=(*strides[:dim], 0, *strides[dim:])
        )

    def narrow(self, dim: int, first: int, length: int) -> "View":
        offset = self.offset + first * self.strides[dim] * self.dtype.itemsize
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return self._replace(shape=shape, offset=offset)


class Kind(enum.Enum):
    """What a statement does with its formula, at each index."""

    SETS = enum.auto()
    """It sets ``out``."""
    LOOKS_UP = enum.auto()
    """Likewise, but ``{0}`` is the first input's address, from which the formula reads on."""
    SUMS = enum.auto()
    """It adds to ``out``, which starts at zero and has no stride where it is summed."""
    IN_ORDER = enum.auto()
    """It runs the formula, which writes on from the address ``{out}``, one index after another."""


class Statement(NamedTuple):
    """C++ for each index of the shape that its views share. ``{0}`` is the first input's entry."""

    out: View
    formula: str
    inputs: tuple[View, ...] = ()
    kind: Kind = Kind.SETS

    @property
    def reads(self) -> set[Block]:
        return {x.block for x in (self.views if self.kind is Kind.IN_ORDER else self.inputs)}

    @property
    def views(self) -> tuple[View, ...]:
        return self.out, *self.inputs

    def with_views(self, views: list[View]) -> "Statement":
        return self._replace(out=views[0], inputs=tuple(views[1:]))


@dataclass(eq=False)
class Step:
    """Something that a program does, with the blocks that it touches."""

    reads: set[Block] = field(init=False, default_factory=set)
    writes: set[Block] = field(init=False, default_factory=set)


@dataclass(eq=False)
class Kernel(Step):
    """Statements in one nest of loops. It keeps in registers all blocks that it does not write."""

    statements: list[Statement]

    @property
    def sizes(self) -> Sizes:
        return self.statements[0].out.shape


@dataclass(eq=False)
class Product(Step):
    """A batch of float32 matrix products, into a contiguous ``out``."""

    out: View
    left: View
    right: View

    def __post_init__(self) -> None:
        self.reads, self.writes = {self.left.block, self.right.block}, {self.out.block}


@dataclass(eq=False)
class Check(Step):
    """Raise ``error`` with this message if an int32 count of failures is not zero."""

    failures: View
    error: type[Exception]
    message: str

    def __post_init__(self) -> None:
        self.reads = {self.failures.block}


@dataclass(eq=False)
class Call(Step):
    """An operator that torch runs. It has a view for each tensor among its results."""

    operator: Any
    args: tuple
    kwargs: dict[str, Any]
    results: list[View | None]
    changed: list[View]

    def __post_init__(self) -> None:
        self.reads = {x.block for x in views_in([self.args, self.kwargs])}
        self.writes = {x.block for x in views_in([self.results, self.changed])}


def views_in(tree: Any) -> list[View]:
    """Return the views among nested arguments."""
    leaves = tree_leaves(tree, lambda x: isinstance(x, View))
    return [x for x in leaves if isinstance(x, View)]
