"""What :class:`UserEnv` needs from a library of envs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrl.data import TensorSpec

from trl_explore.envs.notes import Grid, Notes, values_in
from trl_explore.envs.user.actions import ActionParts
from trl_explore.modules import Rules
from trl_explore.modules.specs import Path, name_of, named


class Seen(NamedTuple):
    """What each copy shows: the entries of its observation, and any mask of legal actions."""

    entries: dict[Path, Tensor]
    mask: Tensor | None


class Outcome(NamedTuple):
    """A step of each copy. All but ``seen`` are ``[num_envs]``."""

    seen: Seen
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    lost: Tensor | None = None
    """Where the true observation is lost, and ``seen`` repeats the one before."""


class Simulators:
    """Copies of one env, as flat tensors in the env's own dtypes and units.

    Attributes:
        entries: the spec of each entry of one copy's observation, in the env's order.
        left_out: the entries that cannot be read, each with what it is.
        declared_dtypes: the env's own name for an entry's dtype, where torch has a wider one.
        observation_keys: the names that chose the entries, which may pick parts of them.
        action_parts: one copy's action.
        starts: what was subtracted from a discrete entry, so that it counts from 0.
        mask_source: where the mask of legal actions comes from, in words, if there is one.
        has_time_limit: whether the env declares one, or was given one.
        time_limit: its number of steps, if that is known.
        can_draw: whether the env says that it renders to an array.
        normalizers: ``"observations"`` or ``"rewards"``, for each wrapper that normalises those.
        rules: the env's own, if it has any.
        grid: the cells that :meth:`place` falls in, if its agent has a position.
        device: where the copies take their actions.
        has_fixed_shapes: whether a graph can hold :meth:`step` and :meth:`reset`.
        loses_observations: whether a step says where an episode's last observation is lost.
        info_keys: the keys of its ``info`` that are always logged.
        remarks: what a user should be told about how it is stepped.
    """

    num_envs: int
    entries: dict[Path, TensorSpec]
    left_out: dict[Path, str]
    declared_dtypes: Mapping[Path, str] = {}
    starts: Mapping[Path, Any] = {}
    observation_keys: Sequence[str] | None = None
    action_parts: ActionParts
    mask_source: str | None = None
    normalizers: Sequence[str] = ()
    info_keys: Sequence[str] = ()
    remarks: Sequence[str] = ()
    has_time_limit = can_draw = has_fixed_shapes = loses_observations = False
    time_limit: int | None = None
    device = torch.device("cpu")
    rules: Rules | None = None
    grid: Grid | None = None

    def seed(self, seed: int) -> None:
        raise NotImplementedError

    def reset(self, rows: Tensor) -> Seen:
        """Begin new episodes where ``rows`` is true, and return what all copies show."""
        raise NotImplementedError

    def step(self, action: Tensor) -> Outcome:
        raise NotImplementedError

    def infos(self) -> list[Mapping[str, Any]]:
        """Return what each copy said beside its last step."""
        return []

    def said(self, keys: Sequence[str]) -> Notes:
        return values_in(self.infos(), keys)

    def place(self) -> Tensor:
        raise NotImplementedError

    def seen_in(self, observation: Any, info: Mapping[str, Any], mask: Any) -> Seen:
        """Read what one copy that runs elsewhere shows. A ``mask`` replaces the env's own."""
        raise NotImplementedError

    def own_action(self, action: Tensor) -> Any:
        """Return one copy's action, given as ``[1, ...]``, in the form that the env takes."""
        raise NotImplementedError

    def own_tensors(self, action: Tensor) -> dict[Path, Tensor]:
        """As :meth:`own_action`, but as a tensor for each part, by operators that a graph holds."""
        raise NotImplementedError

    def snapshot(self) -> dict[str, Any] | None:
        return None

    def restore(self, snapshot: dict[str, Any]) -> bool:
        return False

    def draw(self) -> np.ndarray | None:
        return None

    @contextmanager
    def drawing(self) -> Iterator[None]:
        yield

    def close(self) -> None:
        raise NotImplementedError


def label_of(path: Path) -> str:
    """Return what messages call an entry."""
    return f"the observation's {name_of(path)!r}" if path else "the observation"


def find_entry(paths: Iterable[Path], name: str | None) -> Path | None:
    """Return the first entry whose name this is, in full or within its group."""
    return next((path for path in paths if path and name in (name_of(path), path[-1])), None)


def chosen_entries(
    readable: Sequence[Path],
    left_out: Mapping[Path, str],
    names: Sequence[str] | None,
    mask: Path | None,
) -> list[Path]:
    """Return the entries that ``names`` pick, or by default all but the action mask."""
    for path, kind in left_out.items():
        if not readable or name_of(path) in (names or ()):
            raise ValueError(
                f"{name_of(path)!r} is {kind}, which cannot be read. Add a wrapper that turns it "
                "into an array of a fixed shape."
            )
    if not readable:
        raise ValueError("The observation has no entries.")
    if names is not None:
        return named(readable, names)
    return [path for path in readable if path != mask] or list(readable)
