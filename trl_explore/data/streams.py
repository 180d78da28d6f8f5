"""Each env's recent steps, in order, with each observation stored once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_explore.functional.masks import select
from trl_explore.transforms.keys import next_key

Allocator = Callable[[Sequence[int], torch.dtype], Tensor]

DONE, TERMINATED, TRUNCATED = (next_key(flag) for flag in ("done", "terminated", "truncated"))

Values = dict[NestedKey, Tensor]


class ObservationRing:
    """One observation key of several envs' streams, with no copy for ``"next"`` or for stacks.

    A step's next observation is the following step's own, except at an episode's end. Those last
    observations go to a second ring, numbered in the order they arrive, which grows when short
    episodes need it to. Its last row takes the writes of steps that end nothing. Of a stack only
    the newest frame is kept.

    Positions are flat: ``time * num_envs + env``, where time counts from the stream's start.
    """

    def __init__(
        self, example: Tensor, steps: int, num_envs: int, stack: int, allocate: Allocator
    ) -> None:
        if stack > 1 and (example.ndim == 0 or len(example) % stack):
            raise ValueError(
                f"frame_stack is {stack}, but an observation's shape is {list(example.shape)}. "
                "Frames must be stacked along its first dimension."
            )
        self.num_envs, self.stack, self.allocate = num_envs, stack, allocate
        shape = example.shape if stack == 1 else (len(example) // stack, *example.shape[1:])
        # The oldest step needs the frames before it, and the newest the frame after it.
        self.frames = allocate(((steps + stack) * num_envs, *shape), example.dtype)
        self._allocate_finals(max(num_envs, math.ceil(steps * num_envs / 256)))

    def _allocate_finals(self, size: int) -> None:
        self.finals = self.allocate((size + 1, *self.frames.shape[1:]), self.frames.dtype)
        self.finals_size = size

    def _newest(self, observations: Tensor) -> Tensor:
        return observations if self.stack == 1 else observations[:, -self.frames.shape[1] :]

    def write(self, positions: Tensor, observations: Tensor) -> None:
        self.frames.index_copy_(0, positions % len(self.frames), self._newest(observations))

    def write_history(self, first: Tensor) -> None:
        """Keep the older frames of the streams' first stacks, at the positions before zero."""
        if self.stack > 1:
            older = first.unflatten(1, (self.stack, -1))[:, :-1].transpose(0, 1).flatten(0, 1)
            self.frames[-len(older) :] = older

    def make_room(self, kept: range, needed: int) -> None:
        """Have room for ``needed`` last observations, of which the numbers ``kept`` are stored."""
        if needed > self.finals_size:
            numbers = kept.start + torch.arange(len(kept), device=self.finals.device)
            stored = self.finals[numbers % self.finals_size]
            self._allocate_finals(max(2 * self.finals_size, needed))
            self.finals[numbers % self.finals_size] = stored

    def write_finals(self, observations: Tensor, done: Tensor, numbers: Tensor) -> None:
        """Keep the next observations that are ``done``, under their ``numbers``."""
        rows = torch.where(done, numbers % self.finals_size, self.finals_size)
        self.finals.index_copy_(0, rows, self._newest(observations))

    def read(self, positions: Tensor, age: Tensor) -> Tensor:
        """Return observations. A stack repeats the first frame of an episode ``age`` steps old."""
        if self.stack == 1:
            return self.frames.index_select(0, positions % len(self.frames))
        back = torch.arange(self.stack - 1, -1, -1, device=age.device).minimum(age.unsqueeze(1))
        sources = (positions.unsqueeze(1) - back * self.num_envs) % len(self.frames)
        frames = self.frames.index_select(0, sources.flatten())
        return frames.unflatten(0, (len(positions), self.stack)).flatten(1, 2)

    def read_next(self, positions: Tensor, age: Tensor, done: Tensor, numbers: Tensor) -> Tensor:
        """Return true next observations. Rows that are ``done`` have the last ones, ``numbers``."""
        observations = self.read(positions + self.num_envs, age + 1)
        newest, rows = self._newest(observations), numbers % self.finals_size
        if done.is_cpu and not torch.compiler.is_compiling():  # This reads less memory.
            if len(ended := done.nonzero().squeeze(1)):
                newest[ended] = self.finals[rows[ended]]
            return observations
        newest = select(done, self.finals.index_select(0, rows * done), newest)
        if self.stack == 1:
            return newest
        return torch.cat([observations[:, : -newest.shape[1]], newest], dim=1)

    def written(self, time: int, endings: int) -> dict[str, Any]:
        """Return what ``time`` steps and ``endings`` episodes have written, without a copy."""
        history = (self.stack - 1) * self.num_envs
        return {
            "frames": first_rows(self.frames, (time + 1) * self.num_envs),
            "history": self.frames[len(self.frames) - history :].clone(),
            "finals": first_rows(self.finals, min(endings, self.finals_size)),
            "finals_size": self.finals_size,
        }

    def load_written(self, state: dict[str, Any]) -> None:
        self.frames[len(self.frames) - len(state["history"]) :] = state["history"]
        self.frames[: len(state["frames"])] = state["frames"]
        self._allocate_finals(state["finals_size"])
        self.finals[: len(state["finals"])] = state["finals"]


def first_rows(tensor: Tensor, count: int) -> Tensor:
    """Return a view that ``torch.save`` writes alone. For a plain slice it writes all rows."""
    return torch.from_dlpack(tensor[:count]) if count else tensor[:0].clone()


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
        self.time = 0
        # A graph cannot see `time` change, so it reads `clock`.
        self.clock, self.endings = (self.age.new_zeros((), dtype=torch.long) for _ in range(2))

    def tensors(self) -> list[Tensor]:
        rings = [part for ring in self.observations.values() for part in (ring.frames, ring.finals)]
        return [*rings, *self.columns.values(), *self._bookkeeping()]

    def _bookkeeping(self) -> list[Tensor]:
        return [self.done, self.terminated, self.age, self.endings_before]

    def append(self, chunk: TensorDictBase) -> None:
        """Add ``[num_envs, T]`` steps, T being at most ``steps``. A refusal changes nothing."""
        (envs, length), (values, terminated, done, is_init) = chunk.shape, self._flat(chunk)
        first_age, abandoned = self._join(is_init)
        age = self._ages(first_age, done)
        self._check_layout(values, age == 0)
        for key, ring in self.observations.items():
            if self.time:
                expected = ring.read(self._newest_positions() + envs, first_age)
                _check_follows(key, expected, values[key][:envs], first_age == 0)
            later = values[next_key(key)][:-envs]
            _check_follows(key, later, values[key][envs:], done[:-1].flatten())

        if abandoned.any():
            self._truncate_newest(abandoned)
        if self.time == 0:
            for key, ring in self.observations.items():
                ring.write_history(values[key][:envs])
        if ends := int(done.sum()):
            self._make_room(ends, self.time + length)
        self._write(values, terminated, done, age)
        self.time += length

    def write(self, chunk: TensorDictBase) -> None:
        """Do as :meth:`append` does, in fixed shapes and without its checks.

        The steps must continue stored ones, :meth:`make_all_room` must have been called, and the
        caller adds to ``time``.
        """
        values, terminated, done, is_init = self._flat(chunk)
        self._write(values, terminated, done, self._ages(self._join(is_init)[0], done))

    def _flat(self, chunk: TensorDictBase) -> tuple[Values, Tensor, Tensor, Tensor | None]:
        """Return the values by position, two ``[T, num_envs]`` flags, and the first ``is_init``."""
        keys = [*self.columns, *self.observations, *map(next_key, self.observations)]
        values = {key: chunk.get(key).detach().transpose(0, 1).flatten(0, 1) for key in keys}
        terminated = chunk.get(TERMINATED).reshape(chunk.shape).T
        done = chunk.get(DONE).reshape(chunk.shape).T | terminated
        if (is_init := chunk.get("is_init", None)) is None:
            return values, terminated, done, None
        is_init = is_init.reshape(chunk.shape).T
        done[:-1] |= is_init[1:]
        return values, terminated, done, is_init[0]

    def _write(self, values: Values, terminated: Tensor, done: Tensor, age: Tensor) -> None:
        (length, envs), device = done.shape, done.device
        positions = self.clock * envs + torch.arange((length + 1) * envs, device=device)
        slots = positions[:-envs] % self.size
        columns = [(column, values[key]) for key, column in self.columns.items()]
        columns += [(self.terminated, terminated.flatten()), (self.age, age.to(self.age.dtype))]
        for column, new in columns:
            column.index_copy_(0, slots, new)
        for key, ring in self.observations.items():
            ring.write(positions[:-envs], values[key])
            ring.write(positions[-envs:], values[next_key(key)][-envs:])
        self.clock.add_(length)
        self._end_episodes(slots, done.flatten(), values)

    def _end_episodes(self, slots: Tensor, done: Tensor, steps: Values) -> None:
        """Record which of the newest ``slots`` ended an episode, and their last observations."""
        endings = self.endings + done.cumsum(0)
        numbers = endings - done.long()
        self.done.index_copy_(0, slots, done)
        self.endings_before.index_copy_(0, slots, numbers)
        for key, ring in self.observations.items():
            ring.write_finals(steps[next_key(key)], done, numbers)
        self.endings.copy_(endings[-1])

    def _endings_kept(self, time: int) -> range:
        """Return the numbers of the stored endings that are still needed at ``time``."""
        oldest, stop = max(0, time - self.steps), int(self.endings)
        slot = oldest * self.num_envs % self.size
        return range(int(self.endings_before[slot]) if oldest < self.time else stop, stop)

    def _make_room(self, new_endings: int, time: int) -> None:
        kept = self._endings_kept(time)
        for ring in self.observations.values():
            ring.make_room(kept, len(kept) + new_endings)

    def make_all_room(self) -> None:
        """Allow for every step to end an episode, so that no tensor is ever moved again."""
        for ring in self.observations.values():
            ring.make_room(self._endings_kept(self.time), self.size)

    def _newest_positions(self) -> Tensor:
        return (self.clock - 1) * self.num_envs + torch.arange(
            self.num_envs, device=self.age.device
        )

    def _join(self, is_init: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the age of each env's first new step, and which envs were reset in mid-episode."""
        if self.time == 0:
            never = self.done.new_zeros(self.num_envs)
            return torch.where(~never if is_init is None else is_init, 0, self.frame_stack), never
        slots = self._newest_positions() % self.size
        ended = self.done[slots]
        restarted = ended if is_init is None else ended | is_init
        return (self.age[slots].long() + 1) * ~restarted, restarted & ~ended

    def _truncate_newest(self, abandoned: Tensor) -> None:
        """Close the episodes of envs that were reset from outside, as a time limit would have."""
        positions = self._newest_positions()
        slots = positions % self.size
        steps, done = self.read(positions), self.done[slots] | abandoned
        self.endings.copy_(self.endings_before[slots[0]])
        self._make_room(int(done.sum()), self.time)
        self._end_episodes(slots, done, steps)

    def _ages(self, first_age: Tensor, done: Tensor) -> Tensor:
        times = torch.arange(len(done), device=done.device).unsqueeze(1)
        began = torch.where(done[:-1], times[1:], -first_age)
        began = torch.cat([-first_age.unsqueeze(0), began]).cummax(0).values
        return (times - began).clamp(max=self.frame_stack).flatten()

    def _check_layout(self, values: Values, is_first: Tensor) -> None:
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

    def read(self, positions: Tensor) -> Values:
        """Return the steps at ``positions``, a vector."""
        slots = positions % self.size
        done, terminated, age = self.done[slots], self.terminated[slots], self.age[slots].long()
        steps = {key: column.index_select(0, slots) for key, column in self.columns.items()}
        flags = {"is_init": age == 0, DONE: done, TERMINATED: terminated}
        flags[TRUNCATED] = done & ~terminated
        steps |= {key: flag.unsqueeze(1) for key, flag in flags.items()}
        numbers = self.endings_before[slots]
        for key, ring in self.observations.items():
            steps[key] = ring.read(positions, age)
            steps[next_key(key)] = ring.read_next(positions, age, done, numbers)
        return steps

    def draw_pairs(
        self, count: int, max_gap: int, keys: Sequence[NestedKey], generator: torch.Generator | None
    ) -> Values:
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
        done, numbers = self.done[slots], self.endings_before[slots]
        pairs: Values = {"gap": (last - first) // self.num_envs + 1}
        pairs |= {key: self.columns[key][first % self.size] for key in self.columns if key in keys}
        for key, ring in self.observations.items():
            pairs[key] = ring.read(first, self.age[first % self.size].long())
            pairs[next_key(key)] = ring.read_next(last, self.age[slots].long(), done, numbers)
        return pairs

    def state_dict(self) -> dict[str, Any]:
        """Only the filled part, so that an early checkpoint is small."""
        rings, columns = self.observations.values(), [*self.columns.values(), *self._bookkeeping()]
        return {
            "time": self.time,
            "endings": (endings := int(self.endings)),
            "observations": [ring.written(self.time, endings) for ring in rings],
            "columns": [first_rows(column, self.time * self.num_envs) for column in columns],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.time = state["time"]
        self.clock.fill_(self.time)
        self.endings.fill_(state["endings"])
        for ring, saved in zip(self.observations.values(), state["observations"], strict=True):
            ring.load_written(saved)
        columns = [*self.columns.values(), *self._bookkeeping()]
        for column, saved in zip(columns, state["columns"], strict=True):
            column[: len(saved)] = saved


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
