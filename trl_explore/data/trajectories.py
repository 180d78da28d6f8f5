"""Whole episodes with irregular gaps: checked, split, cut, saved and loaded."""

import io
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, TensorSpec

from trl_explore.data.files import open_replacement
from trl_explore.functional.masks import blank
from trl_explore.modules.ode.base import KNOWN_KEY, LABELS_KEY, labels_of, renumbered
from trl_explore.transforms.keys import (
    ELAPSED_KEY,
    MASK_KEY,
    OBSERVED_KEY,
    next_key,
    optional_flag,
    require,
)

# A reader of format 1 would take a missing value for a measured one, so a mask needs format 2.
_FORMATS = (1, 2)
_COLUMNS = ("observation", "action", next_key("observation"), next_key(ELAPSED_KEY))
_OUTCOMES = (next_key("reward"), next_key("terminated"))
_OBSERVED = (OBSERVED_KEY, next_key(OBSERVED_KEY))
_KNOWN = (KNOWN_KEY, next_key(KNOWN_KEY))
_MASKS = (*_OBSERVED, *_KNOWN)


class Trajectories:
    """Episodes of any lengths, kept end to end. Make them with one of the class methods.

    Attributes:
        steps: every step, as ``"observation"``, ``"action"``, ``("next", "observation")`` and
            ``("next", "elapsed")``. Those of a rollout keep its reward and termination. If values
            are missing, ``"observed"`` and ``("next", "observed")`` are false for them, and the
            observations hold the last measured value, or before the first one the mean. There
            ``"known"`` is false too, and a model reads its own mean instead.
        lengths: each episode's number of steps.
        labels: what each action's number stands for, if the actions are a table's choices. The
            steps and the pieces carry them too, so that a model can apply its own numbering.

    Example:
        >>> log = {"observations": [[0.0], [0.5], [0.9]], "actions": [1, 0], "times": [0, 2.5, 3]}
        >>> data = Trajectories.from_episodes([log])
        >>> data.pieces(3)["next", "elapsed"].flatten()
        tensor([2.5000, 0.5000, 0.0000])
    """

    def __init__(self, steps: TensorDictBase, lengths: Tensor, labels: Sequence[Any] = ()) -> None:
        self.labels = tuple(labels) or labels_of(steps)
        if self.labels:  # An action that came without a label is called by its number.
            self.labels += tuple(range(len(self.labels), int(steps["action"].max()) + 1))
        self.steps, self.lengths = self._labelled(steps), lengths.to(steps["action"].device)
        self._ends = self.lengths.cumsum(0)
        gaps = steps[next_key(ELAPSED_KEY)]
        self._require("gap", gaps, gaps.isfinite() & (gaps >= 0), "finite and not negative")
        for name, key in zip(("observation", "action", "next observation"), _COLUMNS, strict=False):
            self._require(name, steps[key], steps[key].isfinite(), "finite")

    def _labelled(self, steps: TensorDictBase) -> TensorDictBase:
        if not self.labels:
            return steps
        return steps.exclude(LABELS_KEY).set_non_tensor(LABELS_KEY, self.labels)

    @classmethod
    def from_episodes(cls, episodes: Sequence[Mapping[str, Any]]) -> Self:
        """Take logged episodes, as lists or arrays.

        An episode of ``T`` decisions has ``T + 1`` ``"observations"`` (vectors), and either ``T``
        ``"gaps"`` or ``T + 1`` ``"times"``. It may have ``T`` ``"actions"`` (indices or vectors),
        without which every action is 0. It may also have a ``"mask"`` shaped like the observations,
        which is false where a value is missing.
        """
        if not len(episodes):
            raise ValueError("There are no episodes.")
        if len({"actions" in episode for episode in episodes}) > 1:
            raise ValueError("Some episodes have 'actions', and others have none.")
        parts = [_steps_of(number, episode) for number, episode in enumerate(episodes)]
        for number, part in enumerate(parts):
            for name in ("observation", "action"):
                if (shape := part[name].shape[1:]) != parts[0][name].shape[1:]:
                    raise ValueError(
                        f"Episode {number}, step 0: the {name} has shape {list(shape)}, but in "
                        f"episode 0 it has {list(parts[0][name].shape[1:])}."
                    )
        return cls(_filled_in(torch.cat(parts)), torch.tensor([len(part) for part in parts]))

    @classmethod
    def from_table(
        cls,
        table: Any,
        *,
        time: str,
        observations: Sequence[str],
        action: str | Sequence[str] | None = None,
        episode: str | None = None,
    ) -> Self:
        """Take a table in long format, which has a row for each time that something was observed.

        Rows may come in any order. An episode with only one row is left out, with a warning.

        Args:
            table: a pandas DataFrame, a NumPy structured array, or a dictionary of columns.
            time: the column of times, as numbers in any unit. Dates and durations become seconds.
            observations: the columns to predict. NaN is a missing value.
            action: one column of choices, or a list of columns of real numbers. Choices that are
                all indices below 256 keep their values, and others are numbered in sorted order. A
                row's action holds until the next row.
            episode: the column that tells episodes apart, such as a patient's id.

        Example:
            >>> table = {"day": [0, 2, 7], "level": [1.0, float("nan"), 3.0]}
            >>> data = Trajectories.from_table(table, time="day", observations=["level"])
            >>> data.steps["next", "observed"].flatten()
            tensor([False,  True])
        """
        from trl_explore.data.tables import episodes_in_table

        episodes, labels = episodes_in_table(table, time, observations, action, episode)
        data = cls.from_episodes(episodes)
        return cls(data.steps, data.lengths, labels)

    @classmethod
    def from_rollout(cls, rollout: TensorDictBase) -> Self:
        """Cut ``[num_envs, T]`` steps at each episode's end. Episodes are in order of their start.

        An episode therefore keeps its number when the same rollout has grown longer.
        """
        rollout = rollout.reshape(-1, rollout.shape[-1])
        done = require(rollout, next_key("done"), cls).reshape(rollout.shape)
        starts = torch.cat([torch.ones_like(done[:, :1]), done[:, :-1]], dim=1)
        if (is_init := optional_flag(rollout, "is_init")) is not None:
            starts = starts | is_init
        numbers = starts.T.flatten().cumsum(0).view(starts.T.shape).T - 1
        episode = (numbers * starts).cummax(1).values.flatten()
        valid = optional_flag(rollout, MASK_KEY)
        order = episode.argsort(stable=True)
        order = order if valid is None else order[valid.flatten()[order]]
        keys = (*_COLUMNS, *(key for key in _OUTCOMES if rollout.get(key, None) is not None))
        columns = {key: require(rollout, key, cls).detach().flatten(0, 1)[order] for key in keys}
        lengths = episode[order].unique_consecutive(return_counts=True)[1]
        return cls(TensorDict(columns, [len(order)]), lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __add__(self, other: Self) -> Self:
        """Join them. Our labels keep their numbers, and new ones are numbered after them."""
        for key in ("observation", "action"):
            if (ours := self.steps[key].shape[1:]) != (theirs := other.steps[key].shape[1:]):
                raise ValueError(f"One {key} has shape {list(ours)}, and the other {list(theirs)}.")
        labels = tuple(dict.fromkeys(self.labels + other.labels))
        both = [self.steps, renumbered(other.steps, labels)]
        keys = [key for key in self._keys() if key in other._keys() and key not in _MASKS]
        steps = {key: torch.cat([part[key] for part in both]) for key in keys}
        whole = [torch.ones_like(part["observation"], dtype=torch.bool) for part in both]
        for key in _MASKS:
            if key in self._keys() + other._keys():
                steps[key] = torch.cat([x.get(key, y) for x, y in zip(both, whole, strict=True)])
        lengths = torch.cat([self.lengths, other.lengths])
        return type(self)(TensorDict(steps, [int(lengths.sum())]), lengths, labels)

    def _keys(self) -> list[Any]:
        return [x for x in (*_COLUMNS, *_OUTCOMES, *_MASKS) if self.steps.get(x, None) is not None]

    @property
    def has_missing(self) -> bool:
        return OBSERVED_KEY in self.steps.keys()  # noqa: SIM118

    def check_fits(self, observation_spec: TensorSpec, action_spec: TensorSpec) -> None:
        """Refuse episodes that an env with these specs, those of one copy, could not have given."""
        for name, spec in (("observation", observation_spec), ("action", action_spec)):
            values = self.steps[name]
            if values.shape[1:] != spec.shape:
                raise ValueError(
                    f"Its {name}s have shape {list(values.shape[1:])}, and the env's "
                    f"{list(spec.shape)}."
                )
            if isinstance(spec, Categorical):
                self._require(
                    name,
                    values,
                    (values >= 0) & (values < spec.n) & (values % 1 == 0),
                    f"an index below {spec.n}",
                )

    def check_gaps(self, low: float, high: float, *, whole: bool) -> None:
        gaps = self.steps[next_key(ELAPSED_KEY)]
        is_fine = (gaps >= low) & (gaps <= high) & ((gaps.frac() == 0) | (not whole))
        kind = "a whole number " if whole else ""
        self._require("gap", gaps, is_fine, f"{kind}from {low} to {high}, as `gaps` says")

    def _require(self, name: str, values: Tensor, is_fine: Tensor, demand: str) -> None:
        if not is_fine.all():
            row = int((~is_fine).nonzero()[0, 0])
            episode = int(torch.searchsorted(self._ends, row, right=True))
            step = row - int(self._ends[episode] - self.lengths[episode])
            raise ValueError(
                f"Episode {episode}, step {step}: the {name} is {values[row].squeeze().tolist()}, "
                f"but it must be {demand}."
            )

    def to(self, device: torch.device | str) -> Self:
        return type(self)(self.steps.to(device), self.lengths)

    def first_observations(self) -> Tensor:
        return self.steps["observation"][self._ends - self.lengths]

    def split(
        self, every: int = 12, *, by: Literal["episode", "time"] = "episode"
    ) -> tuple[Self, Self, Self]:
        """Return the sets for training, validation and testing.

        Args:
            every: one part in this many is for validation, and one for testing.
            by: with ``"episode"``, the second of each ``every`` episodes is for validation and the
                third for testing. With ``"time"``, each episode's last steps are for testing, and
                those before them for validation.
        """
        if every < 3 or by not in ("episode", "time"):
            raise ValueError(f"Need every >= 3 and by 'episode' or 'time', got {every} and {by!r}.")
        episode = torch.arange(len(self), device=self._ends.device).repeat_interleave(self.lengths)
        if by == "episode":
            is_validation, is_test = episode % every == 1, episode % every == 2
        else:
            later = self._ends[episode] - torch.arange(len(episode), device=episode.device) - 1
            held = (self.lengths // every).clamp(min=1).where(self.lengths >= 3, 0)[episode]
            is_validation, is_test = (later >= held) & (later < 2 * held), later < held
        if not is_test.any():
            raise ValueError(
                "Three sets need 3 episodes, or with by='time' one episode of 3 steps. There are "
                f"{len(self)} episodes, and the longest has {int(self.lengths.max())} steps."
            )
        train, validation, test = (
            type(self)(self.steps[rows], episode[rows].unique(return_counts=True)[1], self.labels)
            for rows in (~is_validation & ~is_test, is_validation, is_test)
        )
        return train, validation, test

    def pieces(self, length: int) -> TensorDictBase:
        """Cut each episode into ``[length]`` pieces, from its start. Padding is zero."""
        counts = (self.lengths + length - 1) // length
        episode = torch.arange(len(self), device=counts.device).repeat_interleave(counts)
        number = (
            torch.arange(len(episode), device=counts.device) - (counts.cumsum(0) - counts)[episode]
        )
        first = (self._ends - self.lengths)[episode] + number * length
        rows = first.unsqueeze(1) + torch.arange(length, device=first.device)
        valid = rows < self._ends[episode].unsqueeze(1)
        padded = {key: blank(self.steps[key][rows * valid], valid) for key in self._keys()}
        return self._labelled(TensorDict({**padded, MASK_KEY: valid}, valid.shape, valid.device))

    def save(self, file: str | Path | BinaryIO) -> None:
        """Write plain tensors, which load with ``weights_only=True``."""
        steps, version = self.steps.exclude(LABELS_KEY).cpu().to_dict(), _FORMATS[self.has_missing]
        saved = {"format_version": version, "steps": steps, "lengths": self.lengths.cpu()}
        opening = (
            open_replacement(Path(file)) if isinstance(file, str | Path) else nullcontext(file)
        )
        with opening as opened:
            torch.save(saved | {"labels": self.labels}, opened)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        data = io.BytesIO(Path(path).read_bytes())  # Any later OSError is damage.
        try:
            saved = torch.load(data, map_location="cpu", weights_only=True)
            version, lengths = saved["format_version"], saved["lengths"]
            steps = (
                TensorDict(saved["steps"], [int(lengths.sum())]) if version in _FORMATS else None
            )
        except Exception as error:  # Damage shows as almost any kind.
            raise ValueError(
                f"{path} is damaged, or not a file that Trajectories.save wrote."
            ) from error
        if steps is None:
            raise ValueError(f"{path} has format {version}, which needs a later release.")
        return cls(steps, lengths, saved.get("labels", ()))


def _steps_of(number: int, episode: Mapping[str, Any]) -> TensorDictBase:
    clocks = [name for name in ("gaps", "times") if name in episode]
    if len(clocks) != 1 or "observations" not in episode:
        raise ValueError(
            f"Episode {number} has {sorted(episode)}, but it needs 'observations', and one "
            "of 'gaps' and 'times'."
        )
    observations, clock = (_stacked(number, x, episode[x]) for x in ("observations", clocks[0]))
    if "actions" in episode:
        actions = _stacked(number, "actions", episode["actions"])
    elif len(observations) > 1:
        actions = torch.zeros(len(observations) - 1, dtype=torch.long)
    else:
        raise ValueError(f"Episode {number}, step 0: it needs two observations to make a step.")
    steps = len(actions)
    for name, values in (("observations", observations), (clocks[0], clock)):
        if len(values) != (needed := steps + (name != "gaps")):
            raise ValueError(
                f"Episode {number}, step {min(len(values), needed)}: {steps} actions need {needed} "
                f"{name}, but there are {len(values)}."
            )
    if clock.numel() != len(clock):
        raise ValueError(f"Episode {number}, step 0: each of the {clocks[0]} must be one number.")
    gaps = clock = clock.flatten()
    if clocks[0] == "times" and ((gaps := clock.diff()) < 0).any():
        step = int((gaps < 0).nonzero()[0])
        raise ValueError(
            f"Episode {number}, step {step}: the times are out of order, going from "
            f"{clock[step].item()} to {clock[step + 1].item()}."
        )
    seen = observations.reshape(steps + 1, -1).float()
    observed = torch.ones_like(seen, dtype=torch.bool)
    if "mask" in episode:
        if (mask := _stacked(number, "mask", episode["mask"])).shape != observations.shape:
            raise ValueError(
                f"Episode {number}: the mask has shape {list(mask.shape)}, and the observations "
                f"{list(observations.shape)}."
            )
        observed = mask.reshape(seen.shape).bool()
    latest = (torch.arange(len(seen)).unsqueeze(1) * observed).cummax(0).values
    seen, is_known = seen.gather(0, latest), observed.gather(0, latest)
    actions = actions.float() if actions.is_floating_point() else actions.long()
    columns = (seen[:-1], actions, seen[1:], gaps.float().unsqueeze(1))
    masks = (observed[:-1], observed[1:], is_known[:-1], is_known[1:])
    return TensorDict(dict(zip(_COLUMNS + _MASKS, columns + masks, strict=True)), [steps])


def _filled_in(steps: TensorDictBase) -> TensorDictBase:
    """Put each entry's mean before its first measurement. Drop the masks that hide nothing."""
    if all(steps[key].all() for key in _OBSERVED):
        return steps.select(*_COLUMNS)
    if steps[KNOWN_KEY].all():
        return steps.exclude(*_KNOWN)
    seen = torch.cat([steps["observation"], steps["next", "observation"]]).double()
    observed = torch.cat([steps[key] for key in _OBSERVED])
    mean = (seen.where(observed & seen.isfinite(), 0).sum(0) / observed.sum(0).clamp(min=1)).float()
    for part in (steps, steps["next"]):
        part["observation"] = part["observation"].where(part[KNOWN_KEY], mean)
    return steps


def _stacked(number: int, name: str, values: Any) -> Tensor:
    """Floats keep 64 bits, in which differences of clock times are still exact."""
    import numpy as np

    values = values.detach().cpu().numpy() if isinstance(values, Tensor) else values
    if not len(values):
        raise ValueError(f"Episode {number}, step 0: there are no {name}.")
    rows = []
    for step, value in enumerate(values):
        try:
            rows.append(np.asarray(value))
        except ValueError:
            rows.append(np.asarray(None))
        if rows[-1].dtype.kind not in "biuf" or rows[-1].shape != rows[0].shape:
            raise ValueError(
                f"Episode {number}, step {step}: the {name} must be numbers of one shape, but this "
                f"is {value!r}."
            )
    stacked = np.stack(rows)
    return torch.from_numpy(stacked.astype(np.float64 if stacked.dtype.kind == "f" else np.int64))
