"""MiniGrid's step and its agent's view, as functions of tensors.

A cell is one integer. From the lowest bit up, it holds MiniGrid's three codes, whether the task is
about this very object, and for a box the whole integer of what is inside.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

UNSEEN, EMPTY, WALL, FLOOR, DOOR, KEY, BALL, BOX, GOAL, LAVA = range(10)
OPEN, CLOSED, LOCKED = range(3)
COLOUR_SHIFT, STATE_SHIFT, CONTENTS_SHIFT = 4, 7, 10
KIND, COLOUR, STATE, IS_TARGET = 0xF, 0x7 << COLOUR_SHIFT, 0x3 << STATE_SHIFT, 1 << 9
LOOKS = KIND | COLOUR | STATE
GREY_WALL = WALL | 5 << COLOUR_SHIFT
VIEW = 7
MARGIN = VIEW - 1  # The walls around each grid, so that no view reaches outside it.
LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE, DONE = range(7)
_OWN_CELL = VIEW // 2 * VIEW + VIEW - 1


def packed(thing: Any, target: Any = None) -> int:
    """Return the integer for one of the package's objects, or for None."""
    if thing is None:
        return EMPTY
    kind, colour, state = thing.encode()
    cell = kind | colour << COLOUR_SHIFT | state << STATE_SHIFT | IS_TARGET * (thing is target)
    return cell | packed(thing.contains, target) << CONTENTS_SHIFT if kind == BOX else cell


def codes_of(cell: Any) -> tuple[Any, Any, Any]:
    """Return the object, colour and state of an integer, or of a tensor of them."""
    return cell & KIND, (cell & COLOUR) >> COLOUR_SHIFT, (cell & STATE) >> STATE_SHIFT


class GridState(NamedTuple):
    """All that differs between episodes, with a row for each env."""

    grid: Tensor
    """The cells with their margin, row after row."""
    place: Tensor
    """The agent's index in that."""
    direction: Tensor
    carried: Tensor
    steps: Tensor


class GridRules(nn.Module):
    """Step and observe a batch of grids. It has fixed shapes and no state, and so it compiles.

    An episode is won at a goal, or by picking up or opening the object that is marked as the
    target. It is lost in lava.

    Args:
        width: the grid's, without its margin.
        max_steps: the time limit, towards which the reward falls from 1 to 0.1.
        sees_through_walls: whether nothing hides what is behind it.
    """

    moves: Tensor
    offsets: Tensor
    turns: Tensor
    codes: Tensor
    is_walkable: Tensor
    is_portable: Tensor
    is_clear: Tensor
    toggles: Tensor
    bits: Tensor
    lit: Tensor
    passed_on: Tensor

    def __init__(self, width: int, max_steps: int, sees_through_walls: bool) -> None:
        super().__init__()
        self.max_steps, self.sees_through_walls = max_steps, sees_through_walls
        self.stride = width + 2 * MARGIN
        moves = torch.tensor([1, self.stride, -1, -self.stride])
        # A view's first axis runs to the agent's right, and its second towards the agent.
        across, ahead = torch.arange(VIEW) - VIEW // 2, VIEW - 1 - torch.arange(VIEW)
        offsets = across[:, None] * moves.roll(-1)[:, None, None] + ahead * moves[:, None, None]
        tables = {"moves": moves, "offsets": offsets.flatten(1), **_tables_by_looks()}
        tables |= {"turns": torch.tensor([3, 1, 0, 0, 0, 0, 0]), **_tables_of_light()}
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def step(self, state: GridState, action: Tensor) -> tuple[GridState, Tensor, Tensor, Tensor]:
        """Return the next state, the reward, and which episodes terminate or are truncated."""
        ahead = state.place + self.moves[state.direction]
        front, carried = state.grid.gather(1, ahead.unsqueeze(1)).squeeze(1), state.carried
        looks, kind = front & LOOKS, front & KIND
        walks = (action == FORWARD) & self.is_walkable[looks]
        takes = (action == PICK_UP) & self.is_portable[looks] & (carried == EMPTY)
        swaps = takes | ((action == DROP) & (front == EMPTY))
        has_key = (carried & LOOKS) == ((front & COLOUR) | KEY)
        toggled = front ^ self.toggles[has_key.long(), looks]
        toggled = torch.where(kind == BOX, front >> CONTENTS_SHIFT, toggled)
        left = torch.where(swaps, carried, torch.where(action == TOGGLE, toggled, front))
        after = GridState(
            state.grid.scatter(1, ahead.unsqueeze(1), left.unsqueeze(1)),
            torch.where(walks, ahead, state.place),
            (state.direction + self.turns[action]) & 3,
            torch.where(swaps, front, carried),
            state.steps + 1,
        )
        opens = (left & ~COLOUR) == (DOOR | IS_TARGET)
        wins = (walks & (kind == GOAL)) | ((after.carried & IS_TARGET) != 0) | opens
        reward = (wins * (1 - 0.9 * (after.steps.double() / self.max_steps))).float()
        return after, reward, wins | (walks & (kind == LAVA)), after.steps >= self.max_steps

    def observe(self, state: GridState) -> Tensor:
        """Return each agent's ``[7, 7, 3]`` view. Its own cell shows what it carries."""
        places = state.place.unsqueeze(1) + self.offsets.index_select(0, state.direction)
        looks = state.grid.gather(1, places) & LOOKS
        if not self.sees_through_walls:
            looks = looks * self._is_visible(looks)
        looks[:, _OWN_CELL] = state.carried & LOOKS
        return self.codes.index_select(0, looks.flatten()).view(-1, VIEW, VIEW, 3)

    def _is_visible(self, looks: Tensor) -> Tensor:
        """Light spreads from the agent one row at a time. Each row is seven bits."""
        is_clear = self.is_clear.index_select(0, looks.flatten()).view(-1, VIEW, VIEW)
        rows, light = [], 1 << (VIEW // 2 + VIEW)
        for clear in reversed((is_clear * self.bits).sum(1).unbind(1)):
            rows.append(clear + light)
            light = self.passed_on.index_select(0, rows[-1])  # type: ignore[assignment]
        lit = self.lit.index_select(0, torch.stack(rows[::-1], 1).flatten())
        return lit.view(-1, VIEW, VIEW).mT.flatten(1)


def _tables_by_looks() -> dict[str, Tensor]:
    kind, colour, state = codes_of(torch.arange(LOOKS + 1, dtype=torch.int32))
    is_door = kind == DOOR
    is_shut = is_door & (state != OPEN)
    floors = kind.new_tensor([EMPTY, FLOOR, DOOR, GOAL, LAVA])
    # The bits of a door's state that a toggle flips, without its key and with it.
    flips = kind.new_tensor([[1, 1, 0, 0], [1, 1, LOCKED, 0]])[:, state]
    return {
        "codes": torch.stack([kind, colour, state], 1).byte(),
        "is_walkable": torch.isin(kind, floors) & ~is_shut,
        "is_portable": torch.isin(kind, kind.new_tensor([KEY, BALL, BOX])),
        "is_clear": (kind != WALL) & ~is_shut,
        "toggles": (is_door * flips) << STATE_SHIFT,
    }


@functools.cache
def _tables_of_light() -> dict[str, Tensor]:
    """For the light that enters a row and the row's clear cells: what is lit, and what goes on."""
    row, everything = torch.arange(1 << 2 * VIEW), (1 << VIEW) - 1
    lit, clear = row >> VIEW, row & everything
    for _ in range(VIEW):
        shining = lit & clear
        spread = (shining | shining << 1 | shining >> 1) & everything
        lit = lit | spread
    bits = 1 << torch.arange(VIEW)
    return {"bits": bits[:, None], "lit": (lit[:, None] & bits) != 0, "passed_on": spread << VIEW}
