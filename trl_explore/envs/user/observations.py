"""Turning the entries of a user's observation into what agents and bonuses read."""

from collections.abc import Mapping, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import Composite, TensorSpec, Unbounded

from trl_explore.envs.user.entries import Entry
from trl_explore.envs.user.kinds import KINDS, entry_for
from trl_explore.functional.nested import Observation
from trl_explore.modules.encoders import default_encoder
from trl_explore.modules.flat import FlatEncoder
from trl_explore.modules.specs import (
    GridSpec,
    Path,
    TextSpec,
    index_classes,
    is_image_spec,
    name_of,
    named,
    parts_named,
)

# A TorchRL spec cannot have these as keys: they are its attributes, or its constructor's arguments.
_RESERVED = {"shape", "device", "dtype", "space", "names", "batch_size"}
_RESERVED |= {"self", "cls", "data_cls", "step_mdp_static"}


class Observations:
    """Turn an env's entries into the ``"observation"`` that agents and bonuses read.

    Args:
        specs: each entry's, by its path.
        read_as: one of ``KINDS`` for all entries, or for some of them by name.
        names: the entries to read, or parts of them, as in ``"stats[0:2]"``. By default, all.
        narrow: whether the floats of an ``"array"`` become float32, as all others do.
        exact_integers: whether integers may be ids or text, and a vector of them is int64 where
            float32 would merge them.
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
        names: Sequence[str] | None = None,
        narrow: bool = False,
        exact_integers: bool = True,
        join: bool = False,
    ) -> None:
        self.parts = parts_named(specs, names)
        specs = {path: part.spec_in(specs) for path, part in self.parts.items()}
        if isinstance(read_as, str):
            read_as = dict.fromkeys(map(name_of, specs), read_as)
        kinds = {x: y for name, y in (read_as or {}).items() for x in self._meant_by(str(name))}
        if unknown := [kind for kind in kinds.values() if kind not in KINDS]:
            raise ValueError(f"An entry can be read as {' or '.join(KINDS)}, not {unknown[0]!r}.")
        self.entries = {
            path: Entry(spec, narrow=narrow)
            if kinds.get(path) == "array"
            else entry_for(name_of(path), spec, kinds.get(path), exact_integers=exact_integers)
            for path, spec in specs.items()
        }
        if len(set(map(as_key, specs))) < len(specs):
            raise ValueError(
                f"Two of {[*map(name_of, specs)]} differ only by underscores. Rename one."
            )
        own = [entry.spec for entry in self.entries.values()]
        self._flat: list = []
        has_image = any(map(is_image_spec, own))
        is_vector = len(own) == 1 and len(own[0].shape) == 1 and own[0].dtype == torch.float32
        if join and not has_image and not is_vector:
            self._flat = [
                default_encoder(x, None)
                if isinstance(x, GridSpec | TextSpec)
                else FlatEncoder(x.shape, classes=index_classes(x))
                for x in own
            ]
            self.spec = Unbounded(sum(x.out_features for x in self._flat), "cpu", torch.float32)
        elif len(own) == 1:
            self.spec = own[0]
        else:
            self.spec = Composite(dict(zip(map(as_key, self.entries), own, strict=True)))

    def _meant_by(self, name: str) -> list[Path]:
        """The name of an entry stands for its parts too."""
        own = [
            path
            for path, part in self.parts.items()
            if part.slices and name_of(part.source) == name
        ]
        return (
            own + [x for x in self.parts if name_of(x) == name]
            if own
            else named([*self.parts], [name])
        )

    @property
    def converts(self) -> bool:
        """Whether any value differs from the env's, other than in its precision."""
        changed = (
            x.kind in ("image", "categories") or x.spec.shape != x.given.shape
            for x in self.entries.values()
        )
        return bool(self._flat) or any(changed) or any(x.slices for x in self.parts.values())

    @property
    def whole_paths(self) -> list[Path]:
        """The paths in :attr:`spec` of the vectors that the env gives as integers."""
        return [
            as_key(path) if len(self.entries) > 1 else ()
            for path, entry in self.entries.items()
            if entry.kind == "vector" and not (self._flat or entry.given.dtype.is_floating_point)
        ]

    def cut(self, given: Mapping[Path, Tensor]) -> dict[Path, Tensor]:
        """Return the entries and parts that are read, as the env gives them."""
        return {path: part.of(given[part.source]) for path, part in self.parts.items()}

    def __call__(self, given: Mapping[Path, Tensor]) -> dict[Path, Tensor]:
        return {path: self.entries[path].convert(x) for path, x in self.cut(given).items()}

    def pack(self, converted: Mapping[Path, Tensor]) -> Observation:
        values = list(converted.values())
        if self._flat:
            return torch.cat([flat(x) for flat, x in zip(self._flat, values, strict=True)], -1)
        if len(values) == 1:
            return values[0]
        return TensorDict(dict(zip(map(as_key, converted), values, strict=True)), [len(values[0])])

    def describe(self, declared_dtypes: Mapping[Path, str]) -> list[str]:
        joined = ", joined into one vector" if self._flat and len(self.entries) > 1 else ""
        lines = []
        for path, entry in self.entries.items():
            dtype = str(entry.given.dtype).removeprefix("torch.")
            dtype, name = declared_dtypes.get(self.parts[path].source, dtype), name_of(path)
            hint = f" (if not, set env.read_as={{{name}:{entry.doubt}}})" if entry.doubt else ""
            lines.append(f"{name}: {entry.describe(dtype)}{joined}{hint}")
        return lines


def as_key(path: Path) -> Path:
    """Return a path that TorchRL can hold. Its collectors drop what begins with an underscore."""
    is_taken = (name in _RESERVED or name.startswith("_") for name in path)
    return tuple(
        f"{name.lstrip('_') or 'entry'}_" if taken else name
        for name, taken in zip(path, is_taken, strict=True)
    )
