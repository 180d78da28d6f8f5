"""A TorchRL storage whose items are overlapping windows of each env's stream."""

import functools
import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Storage

from trl_explore.data.streams import DONE, TERMINATED, TRUNCATED, Allocator, Streams
from trl_explore.data.torchrl_hooks import SavedAsStateDict
from trl_explore.functional.nested import leaves
from trl_explore.transforms.keys import LEARNED_KEY, MASK_KEY, key_parts, next_key, require


@dataclass(frozen=True)
class WindowLayout:
    """How streams are cut. Round ``k`` has one window per env, which learns from the ``unroll``
    steps from ``k * unroll`` on. Window ``k * num_envs + env`` keeps that number for good."""

    capacity: int
    burn_in: int
    unroll: int
    lookahead: int
    frame_stack: int

    @property
    def length(self) -> int:
        return self.burn_in + self.unroll + self.lookahead

    def smallest_capacity(self, num_envs: int) -> int:
        """The capacity at which a whole window is always there, wherever the write head is."""
        return (self.length + self.unroll - 1) * num_envs


class WindowStorage(SavedAsStateDict, Storage):
    """Hold steps once, and states at window starts only. It is allocated on first use."""

    def __init__(
        self,
        layout: WindowLayout,
        observation_keys: Sequence[NestedKey],
        state_keys: Sequence[NestedKey],
        step_keys: Sequence[NestedKey] | None,
        device: torch.device,
        memmap_dir: Path | None,
    ) -> None:
        super().__init__(max_size=layout.capacity // layout.unroll)
        self.layout, self.device, self.memmap_dir = layout, device, memmap_dir
        self.observation_keys, self.state_keys = list(observation_keys), list(state_keys)
        self.step_keys = step_keys
        self._empty()

    def _empty(self) -> None:
        self._streams: Streams | None = None
        self.states: dict[NestedKey, Tensor] = {}
        self.example: TensorDictBase | None = None
        self.first_round = 0

    @property
    def streams(self) -> Streams:
        if self._streams is None:
            raise RuntimeError("The buffer is empty. Add steps with `extend` first.")
        return self._streams

    # Allocating.

    def bytes_needed(self, example: TensorDictBase) -> int:
        streams, states = self._build(
            example, lambda shape, dtype: torch.empty(shape, dtype=dtype, device="meta")
        )
        return sum(tensor.nbytes for tensor in [*streams.tensors(), *states.values()])

    def _build(
        self, example: TensorDictBase, allocate: Allocator
    ) -> tuple[Streams, dict[NestedKey, Tensor]]:
        layout, envs = self.layout, len(example)
        if layout.capacity < layout.smallest_capacity(envs):
            raise ValueError(
                f"A capacity of {layout.capacity} steps is too small for windows of "
                f"{layout.length} from {envs} envs. Raise it to {layout.smallest_capacity(envs)}."
            )
        seen = [x for key in self.observation_keys for x in self._tensors_under(example, key)]
        shared = [*seen, *self.state_keys]
        apart = [*shared, *map(next_key, shared), "is_init", DONE, TERMINATED, TRUNCATED, MASK_KEY]
        offered = example.keys(True, True) if self.step_keys is None else self.step_keys
        step_keys = [key for key in offered if key_parts(key) not in map(key_parts, apart)]
        for key in [*shared, *map(next_key, seen), DONE, TERMINATED, *step_keys]:
            require(example, key, self)
        steps = layout.capacity // envs
        streams = Streams(example, steps, seen, step_keys, layout.frame_stack, allocate)
        rounds = (steps + layout.burn_in) // layout.unroll + 1
        states = {
            key: allocate((rounds * envs, *example[key].shape[1:]), example[key].dtype).zero_()
            for key in self.state_keys
        }
        return streams, states

    def _tensors_under(self, example: TensorDictBase, key: NestedKey) -> list[NestedKey]:
        if isinstance(value := require(example, key, self), Tensor):
            return [key]
        return sorted((*key_parts(key), *key_parts(x)) for x in leaves(value))

    def _start(self, example: TensorDictBase) -> None:
        room = functools.partial(allocate, device=self.device, memmap_dir=self.memmap_dir)
        self._streams, self.states = self._build(example, room)
        self.example = example.detach().clone()

    # Writing.

    def append(self, rollout: TensorDictBase) -> None:
        """Add ``[num_envs, T]`` steps."""
        layout = self.layout
        if any(value.device != self.device for value in rollout.values(True, True)):
            rollout = rollout.to(self.device)
        if rollout.get(MASK_KEY, None) is not None:
            raise ValueError("The buffer takes unbroken streams. Collect with split_trajs=False.")
        if self._streams is None:
            self._start(rollout[:, 0])
            is_init = rollout.get("is_init", None)
            if is_init is not None and not is_init[:, 0].all():
                # A padded window would begin from a zero state in mid-episode.
                self.first_round = math.ceil(layout.burn_in / layout.unroll)
        streams, envs = self.streams, self.streams.num_envs
        if len(rollout) != envs:
            raise ValueError(f"The buffer holds {envs} envs' streams, but got {len(rollout)} rows.")
        is_short = rollout.shape[1] <= streams.steps
        for chunk in [rollout] if is_short else rollout.split(streams.steps, dim=1):
            states = {key: require(chunk, key, self) for key in self.states}
            offset = self.steps_to_a_window()
            streams.append(chunk)
            self._write_states(states, offset)

    def write(self, rollout: TensorDictBase, offset: int) -> None:
        """Add steps as ``Streams.write`` does. ``offset`` is :meth:`steps_to_a_window`."""
        self.streams.write(rollout)
        self._write_states({key: rollout.get(key) for key in self.states}, offset)

    def steps_to_a_window(self) -> int:
        """Return how many new steps come before the next one that begins a window."""
        return -(self.streams.time + self.layout.burn_in) % self.layout.unroll

    def _write_states(self, states: dict[NestedKey, Tensor], offset: int) -> None:
        """Keep the window starts among ``[num_envs, T]`` steps that the streams have just taken."""
        layout, rows = self.layout, None
        for key, values in states.items():
            envs, length = values.shape[:2]
            if offset < length:
                new = values[:, offset :: layout.unroll].detach().transpose(0, 1).flatten(0, 1)
                if rows is None:
                    first = (
                        self.streams.clock + (layout.burn_in + offset - length)
                    ) // layout.unroll
                    rows = first * envs + torch.arange(len(new), device=self.device)
                    rows %= len(self.states[key])
                self.states[key].index_copy_(0, rows, new.to(self.states[key].dtype))

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        raise TypeError("Windows share their steps, so one cannot be replaced. Use `extend`.")

    # Reading.

    def live(self, length: int | None = None, time: int | None = None) -> range:
        """Return the windows whose first ``length`` steps are stored; by default, all steps.

        ``time`` is the steps of each env that have been added; by default, those so far.
        """
        if self._streams is None:
            return range(0)
        layout, time, envs = self.layout, time or self.streams.time, self.streams.num_envs
        oldest = time - self.streams.steps
        first = math.ceil((oldest + layout.burn_in) / layout.unroll) if oldest > 0 else 0
        stop = (time + layout.burn_in - (length or layout.length)) // layout.unroll + 1
        return range(max(first, self.first_round) * envs, max(stop, first, self.first_round) * envs)

    def __len__(self) -> int:
        return len(self.live())

    def get(self, index: Tensor, length: int | None = None) -> TensorDictBase:
        """Return live windows as ``[B, length]``. States are zero after the first step."""
        layout, envs = self.layout, self.streams.num_envs
        shape = (len(index), length or layout.length)
        first = index // envs * layout.unroll - layout.burn_in
        times = first.unsqueeze(1) + torch.arange(shape[1], device=self.device)
        # Before a stream's start, its first step stands in as padding.
        positions = times.clamp(min=0) * envs + (index % envs).unsqueeze(1)
        steps = self.streams.read(positions.flatten())
        values = {key: value.unflatten(0, shape) for key, value in steps.items()}
        for key, stored in self.states.items():
            later = stored.new_zeros(shape[0], shape[1] - 1, *stored.shape[1:])
            values[key] = torch.cat([stored[index % len(stored)].unsqueeze(1), later], dim=1)
        values[MASK_KEY] = times >= 0
        if length is None:
            since_burn_in = times - (first + layout.burn_in).unsqueeze(1)
            values[LEARNED_KEY] = (since_burn_in >= 0) & (since_burn_in < layout.unroll)
        return TensorDict(values, shape, device=self.device)

    def contains(self, item: Any) -> Tensor:
        live, index = self.live(), torch.as_tensor(item)
        return (index >= live.start) & (index < live.stop)

    # Saving.

    def state_dict(self) -> dict[str, Any]:
        if self.example is None:
            return {}
        return {
            "layout": asdict(self.layout),
            "example": self.example.to_dict(),
            "num_envs": self.streams.num_envs,
            "first_round": self.first_round,
            "streams": self.streams.state_dict(),
            "states": list(self.states.values()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and state["layout"] != asdict(self.layout):
            raise ValueError(f"The saved buffer has {state['layout']}; this one, {self.layout}.")
        self._empty()
        if state:
            self._start(TensorDict(state["example"], [state["num_envs"]]))
            self.first_round = state["first_round"]
            self.streams.load_state_dict(state["streams"])
            for stored, saved in zip(self.states.values(), state["states"], strict=True):
                stored.copy_(saved)


def allocate(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, memmap_dir: Path | None
) -> Tensor:
    """Return an uninitialised tensor, which is a file in ``memmap_dir`` if that is given."""
    if memmap_dir is None:
        return torch.empty(shape, dtype=dtype, device=device)
    memmap_dir.mkdir(parents=True, exist_ok=True)
    size = math.prod(shape)
    # The mapping outlives the file's name, so the space is freed however the process ends.
    with tempfile.NamedTemporaryFile(dir=memmap_dir) as file:
        if size and hasattr(os, "posix_fallocate"):
            try:  # Now, since a mapped page that the disk has no room for kills the process.
                os.posix_fallocate(file.fileno(), 0, size * dtype.itemsize)
            except OSError as error:
                raise OSError(error.errno, error.strerror, os.path.dirname(file.name)) from error
        return torch.from_file(file.name, shared=True, size=size, dtype=dtype).view(*shape)
