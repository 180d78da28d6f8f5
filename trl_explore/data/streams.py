"""Each env's recent steps, in order."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_explore.data.observation_ring import (
    Allocator,
    ObservationRing,
    fill_first_rows,
    first_rows,
)
from trl_explore.transforms.keys import next_key

DONE, TERMINATED, TRUNCATED = (next_key(flag) for flag in ("done", "terminated", "truncated"))


class Streams:
    """A ring of the last ``steps`` steps of each env. It knows episodes, and nothing of windows.

    Positions are flat: ``time * num_envs + env``, where time counts from the streams' start.

    Args:
        example: one step of every env, which sets the shapes and dtypes.
        steps: how many steps of each env are kept.
        observation_keys: the keys stored once for both the root and ``"next"``.
        step_keys: the other keys stored with every step. The done flags always are.
        frame_stack: the number of frames in each observation.
        allocate: makes an uninitialised tensor where the steps are to live.
    """

    def __init__(
        self,
        example: TensorDictBase,
        steps: int,
        observation_keys: Sequence[NestedKey],
        step_keys: Sequence[NestedKey],
        frame_stack: int,
        allocate: Allocator,
    ) -> None:
        self.num_envs, self.steps, self.frame_stack = len(example), steps, frame_stack
        self.size = steps * self.num_envs
        self.observations = {
            key: ObservationRing(example[key][0], steps, self.num_envs, frame_stack, allocate)
            for key in observation_keys
        }
        self.columns = {
            key: allocate((self.size, *example[key].shape[1:]), example[key].dtype)
            for key in step_keys
        }
        self.done, self.terminated = (allocate((self.size,), torch.bool) for _ in range(2))
        # Steps since the episode began, counted only as far back as a stack reaches.
        self.age = allocate((self.size,), torch.int16)
        # How many episodes had ended before each step: at an end, its last observation's number.
        self.endings_before = allocate((self.size,), torch.int64)
        self.time = self.endings = 0

    def tensors(self) -> list[Tensor]:
        rings = [part for ring in self.observations.values() for part in (ring.frames, ring.finals)]
        return [*rings, *self.columns.values(), *self._bookkeeping()]

    def _bookkeeping(self) -> list[Tensor]:
        return [self.done, self.terminated, self.age, self.endings_before]

    def append(self, chunk: TensorDictBase) -> None:
        """Add ``[num_envs, T]`` steps, T being at most ``steps``. A refusal changes nothing."""
        envs, length = chunk.shape
        keys = [*self.columns, *self.observations, *map(next_key, self.observations)]
        values = {key: chunk.get(key).detach().transpose(0, 1).flatten(0, 1) for key in keys}
        terminated = chunk.get(TERMINATED).reshape(envs, length).T
        done = chunk.get(DONE).reshape(envs, length).T | terminated
        is_init = chunk.get("is_init", None)
        if is_init is not None:
            is_init = is_init.reshape(envs, length).T
            done[:-1] |= is_init[1:]
        first_age, abandoned = self._join(values, None if is_init is None else is_init[0])
        age = self._ages(first_age, done)
        self._check_layout(values, age == 0)
        for key in self.observations:
            _check_follows(
                key, values[next_key(key)][:-envs], values[key][envs:], done[:-1].flatten()
            )

        positions = self.time * envs + torch.arange(length * envs, device=done.device)
        if abandoned.any():
            self._truncate_newest(abandoned)
        slots, done = positions % self.size, done.flatten()
        for key, column in self.columns.items():
            column.index_copy_(0, slots, values[key])
        self.terminated[slots], self.age[slots] = terminated.flatten(), age.to(self.age.dtype)
        for key, ring in self.observations.items():
            if self.time == 0:
                ring.write_history(values[key][:envs])
            ring.write(positions, values[key])
            ring.write(positions[-envs:] + envs, values[next_key(key)][-envs:])
        self.time += length
        self._end_episodes(slots, done, values)

    def _end_episodes(self, slots: Tensor, done: Tensor, steps: dict[NestedKey, Tensor]) -> None:
        """Record which of the newest ``slots`` ended an episode, and their last observations."""
        self.done[slots] = done
        if not done.any():
            self.endings_before[slots] = self.endings
            return
        self.endings_before[slots] = self.endings + done.cumsum(0) - done.long()
        oldest_slot = max(0, self.time - self.steps) * self.num_envs % self.size
        oldest_needed = int(self.endings_before[oldest_slot])
        for key, ring in self.observations.items():
            ring.write_finals(steps[next_key(key)][done], self.endings, oldest_needed)
        self.endings += int(done.sum())

    def _newest_positions(self) -> Tensor:
        return (self.time - 1) * self.num_envs + torch.arange(self.num_envs, device=self.age.device)

    def _join(
        self, values: dict[NestedKey, Tensor], is_init: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the age of each env's first new step, and which envs were reset in mid-episode."""
        if self.time == 0:
            never = self.done.new_zeros(self.num_envs)
            return torch.where(~never if is_init is None else is_init, 0, self.frame_stack), never
        positions = self._newest_positions()
        ended, age = self.done[positions % self.size], self.age[positions % self.size].long()
        restarted = ended if is_init is None else ended | is_init
        for key, ring in self.observations.items():
            expected = ring.read(positions + self.num_envs, age + 1)
            _check_follows(key, expected, values[key][: self.num_envs], restarted)
        return torch.where(restarted, 0, age + 1), restarted & ~ended

    def _truncate_newest(self, abandoned: Tensor) -> None:
        """Close the episodes of envs that were reset from outside, as a time limit would have."""
        positions = self._newest_positions()
        slots = positions % self.size
        steps, done = self.read(positions), self.done[slots] | abandoned
        self.endings = int(self.endings_before[slots[0]])
        self._end_episodes(slots, done, steps)

    def _ages(self, first_age: Tensor, done: Tensor) -> Tensor:
        times = torch.arange(len(done), device=done.device).unsqueeze(1)
        began = torch.where(done[:-1], times[1:], -first_age)
        began = torch.cat([-first_age.unsqueeze(0), began]).cummax(0).values
        return (times - began).clamp(max=self.frame_stack).flatten()

    def _check_layout(self, values: dict[NestedKey, Tensor], is_first: Tensor) -> None:
        stored = {key: ring.frames for key, ring in self.observations.items()} | self.columns
        for key, column in stored.items():
            value = values[key]
            stack = self.frame_stack if key in self.observations else 1
            if value.dtype != column.dtype or value[0].numel() != stack * column[0].numel():
                raise ValueError(f"{key!r} changed its shape or dtype since the buffer was made.")
            if stack > 1:
                frames = value[is_first].unflatten(1, (stack, -1))
                if not (frames == frames[:, -1:]).all():
                    raise ValueError(
                        "With frame_stack, an episode's first stack must repeat its first frame, "
                        "as CatFrames(padding='same') does."
                    )

    def read(self, positions: Tensor) -> dict[NestedKey, Tensor]:
        """Return the steps at ``positions``, a vector."""
        slots = positions % self.size
        done, terminated, age = self.done[slots], self.terminated[slots], self.age[slots].long()
        steps = {key: column.index_select(0, slots) for key, column in self.columns.items()}
        flags = {"is_init": age == 0, DONE: done, TERMINATED: terminated}
        flags[TRUNCATED] = done & ~terminated
        steps |= {key: flag.unsqueeze(1) for key, flag in flags.items()}
        ended = done.nonzero().squeeze(1)
        numbers = self.endings_before[slots[ended]]
        for key, ring in self.observations.items():
            steps[key] = ring.read(positions, age)
            steps[next_key(key)] = ring.read_next(positions, age, ended, numbers)
        return steps

    def draw_pairs(
        self, count: int, max_gap: int, keys: Sequence[NestedKey], generator: torch.Generator | None
    ) -> dict[NestedKey, Tensor]:
        """Sample observations, each with one up to ``max_gap`` steps later in its episode."""
        device, stop = self.age.device, self.time * self.num_envs
        first = torch.randint(
            max(0, stop - self.size), stop, (count,), device=device, generator=generator
        )
        gap = torch.randint(1, max_gap + 1, (count,), device=device, generator=generator)
        last = first
        for taken in range(1, max_gap):
            go_on = (taken < gap) & ~self.done[last % self.size] & (last + self.num_envs < stop)
            last = last + go_on * self.num_envs
        slots = last % self.size
        ended = self.done[slots].nonzero().squeeze(1)
        numbers = self.endings_before[slots[ended]]
        pairs: dict[NestedKey, Tensor] = {"gap": (last - first) // self.num_envs + 1}
        pairs |= {key: self.columns[key][first % self.size] for key in self.columns if key in keys}
        for key, ring in self.observations.items():
            pairs[key] = ring.read(first, self.age[first % self.size].long())
            pairs[next_key(key)] = ring.read_next(last, self.age[slots].long(), ended, numbers)
        return pairs

    def state_dict(self) -> dict[str, Any]:
        """Only the filled part, so that an early checkpoint is small."""
        rings, columns = self.observations.values(), [*self.columns.values(), *self._bookkeeping()]
        return {
            "time": self.time,
            "endings": self.endings,
            "observations": [ring.written(self.time, self.endings) for ring in rings],
            "columns": [first_rows(column, self.time * self.num_envs) for column in columns],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.time, self.endings = state["time"], state["endings"]
        for ring, saved in zip(self.observations.values(), state["observations"], strict=True):
            ring.load_written(saved)
        columns = [*self.columns.values(), *self._bookkeeping()]
        for column, saved in zip(columns, state["columns"], strict=True):
            fill_first_rows(column, saved)


def _check_follows(key: NestedKey, promised: Tensor, given: Tensor, restarted: Tensor) -> None:
    """A next observation is not stored, so it has to be the following step's own."""
    if promised.equal(given):
        return
    if not promised[~restarted].nan_to_num().equal(given[~restarted].nan_to_num()):
        raise ValueError(
            f"These steps do not continue one another: {key!r} differs from the last next "
            "observation. Add [num_envs, T] rollouts in order and unflattened, and mark resets "
            "with 'is_init' (InitTracker)."
        )
