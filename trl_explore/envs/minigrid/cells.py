"""One of MiniGrid's objects as one integer.

From the lowest bit up, it holds MiniGrid's three codes, whether the task is about this very object,
and for a box the whole integer of what is inside.
"""

from typing import Any

LARGEST_CODES = (10, 5, 2)
"""Of a cell's object, colour and state. MiniGrid's own space claims all of a byte's range."""

UNSEEN, EMPTY, WALL, FLOOR, DOOR, KEY, BALL, BOX, GOAL, LAVA = range(10)
OPEN, CLOSED, LOCKED = range(3)
COLOUR_SHIFT, STATE_SHIFT, CONTENTS_SHIFT = 4, 7, 10
KIND, COLOUR, STATE, IS_TARGET = 0xF, 0x7 << COLOUR_SHIFT, 0x3 << STATE_SHIFT, 1 << 9
LOOKS = KIND | COLOUR | STATE
GREY_WALL = WALL | 5 << COLOUR_SHIFT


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
