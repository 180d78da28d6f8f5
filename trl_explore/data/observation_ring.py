"""Observations stored once each."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trl_explore.functional.masks import select

Allocator = Callable[[Sequence[int], torch.dtype], Tensor]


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
        fill_first_rows(self.frames, state["frames"])
        self._allocate_finals(state["finals_size"])
        fill_first_rows(self.finals, state["finals"])


def first_rows(tensor: Tensor, count: int) -> Tensor:
    """Return a view that ``torch.save`` writes alone. For a plain slice it writes all rows."""
    return torch.from_dlpack(tensor[:count]) if count else tensor[:0].clone()


def fill_first_rows(tensor: Tensor, rows: Tensor) -> None:
    tensor[: len(rows)].copy_(rows)
