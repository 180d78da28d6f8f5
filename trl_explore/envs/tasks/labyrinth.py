"""The partially observable labyrinth."""

import functools
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical

from trl_explore.envs.batched import BatchedEnv
from trl_explore.envs.notes import Grid
from trl_explore.functional.masks import select
from trl_explore.modules.specs import ImageSpec

_CARVED_AT_ONCE = 1024  # Carving costs about the same for one maze as for this many.
_NOISY_AT_ONCE = 64
_BLOCK = 8  # An image is 3x3 blocks of this many pixels a side.
_DARKEST_FLOOR, _NOISE = 144, 24
_SCENE, _SCENE_SQUARE, _DRIFT = 64, 4, 3  # In pixels.


class Labyrinth(BatchedEnv):
    """Visit every cell of a maze while seeing only the walls around you (arXiv:2010.02302).

    Each episode has a new perfect maze and a random start cell. ``"observation"`` is four floats,
    1 where left, down, right or up is open. The four actions move that way, or stay put at a wall.
    Every step's reward is -1. An episode terminates once all cells are visited, and is truncated at
    ``max_steps``.

    With ``pixels``, the observation is a ``[3, 24, 24]`` uint8 image of the agent's cell and its
    four sides. Each episode has a new dark colour for the walls and a new light one for the floor.
    Each step adds uniform noise of up to 24 levels to every pixel, so no image ever repeats.

    With ``distractor`` too, the corners and the centre of the image are windows on a scene of
    brightly coloured squares. It moves at random by up to 3 pixels each way at every step, whatever
    the agent does. The four sides, which are all that the agent needs, stay in view.

    Args:
        size: the cells along each side.
        num_envs: the mazes that step together.
        max_steps: the time limit.
        seed: fixes the mazes and start cells. By default it comes from torch's generator.
        device: where the mazes live.
        pixels: whether it shows images.
        distractor: whether the images have a moving background.

    Example:
        >>> Labyrinth(size=4, num_envs=3).rollout(10)["observation"].shape
        torch.Size([3, 10, 4])
    """

    steps_in_a_graph = True

    max_steps: int
    openings: Tensor
    visited: Tensor
    position: Tensor
    steps: Tensor
    colours: Tensor
    scene_offset: Tensor
    _scene: Tensor
    _is_window: Tensor
    _offsets: Tensor
    _rows: Tensor
    _places: Tensor

    def __init__(
        self,
        size: int = 4,
        num_envs: int = 1,
        *,
        max_steps: int = 1000,
        seed: int | None = None,
        device: torch.device | str = "cpu",
        pixels: bool = False,
        distractor: bool = False,
    ) -> None:
        if size < 2 or max_steps < 1:
            raise ValueError(f"Need size >= 2 and max_steps >= 1, got {size=} and {max_steps=}.")
        if distractor and not pixels:
            raise ValueError("The distractor is part of an image, so it needs pixels too.")
        image = ImageSpec(0, 255, (3, 3 * _BLOCK, 3 * _BLOCK), dtype=torch.uint8)
        spec = image if pixels else Bounded(0.0, 1.0, (4,))
        super().__init__(num_envs, spec, Categorical(4), device)
        self.size, self.max_steps, self.pixels = size, max_steps, pixels
        self.distractor = distractor
        self._add_supply("mazes", self._new_mazes, max(num_envs, _CARVED_AT_ONCE))
        if pixels:
            self.register_buffer("colours", torch.zeros(num_envs, 2, 3, device=self.device))
            self._add_supply("colours", _new_colours, _CARVED_AT_ONCE)
            self._add_supply("first_noise", _new_noise, _NOISY_AT_ONCE)
            self._add_supply("noise", _new_noise, _NOISY_AT_ONCE)
        if distractor:
            self._add_scene()
        openings = torch.zeros(num_envs, size * size, 4, dtype=torch.bool, device=self.device)
        self.register_buffer("openings", openings)
        self.register_buffer("visited", openings[..., 0].clone())
        for name in ("position", "steps"):
            self.register_buffer(name, openings.new_zeros(num_envs, dtype=torch.long))
        self.register_buffer("_offsets", _offsets(size).to(self.device), persistent=False)
        self.register_buffer("_rows", torch.arange(num_envs, device=self.device), persistent=False)
        cells = torch.arange(size * size, device=self.device)
        self.register_buffer("_places", torch.stack([cells % size, cells // size], 1), False)
        self.grid = Grid.of_squares(size, size, size * size)
        self._set_seed(seed)

    def _add_scene(self) -> None:
        squares = (3, _SCENE // _SCENE_SQUARE, _SCENE // _SCENE_SQUARE)
        scene = 255.0 * torch.randint(2, squares, generator=torch.Generator().manual_seed(0))
        is_window = torch.tensor([[1, 0, 1], [0, 1, 0], [1, 0, 1]])
        for name, values in {
            "_scene": scene.kron(torch.ones(_SCENE_SQUARE, _SCENE_SQUARE)).flatten(1),
            "_is_window": is_window.kron(is_window.new_ones(_BLOCK, _BLOCK)).bool(),
        }.items():
            self.register_buffer(name, values.to(self.device), persistent=False)
        offsets = torch.zeros(self.num_envs, 2, dtype=torch.long, device=self.device)
        self.register_buffer("scene_offset", offsets)
        for name, bounds in {"first_offset": (0, _SCENE), "drift": (-_DRIFT, _DRIFT + 1)}.items():
            self._add_supply(name, functools.partial(_new_offsets, *bounds), _CARVED_AT_ONCE)

    def place(self) -> Tensor:
        return self._places[self.position]

    def _new_mazes(self, generator: torch.Generator) -> list[Tensor]:
        count = max(self.num_envs, _CARVED_AT_ONCE)
        starts = torch.randint(self.size**2, (count,), generator=generator)
        return [carve_mazes(count, self.size, generator), starts]

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        mazes, starts = self.supplies["mazes"].take(rows)
        is_start = starts.unsqueeze(1) == torch.arange(self.size**2, device=rows.device)
        new = [(self.openings, mazes), (self.position, starts), (self.visited, is_start)]
        if self.pixels:
            new.append((self.colours, self.supplies["colours"].take(rows)[0]))
        if self.distractor:
            new.append((self.scene_offset, self.supplies["first_offset"].take(rows)[0]))
        for state, first in new:
            state.copy_(select(rows, first, state))
        self.steps.mul_(~rows)
        return {"observation": self._observe("first_noise", rows)}

    def _observe(self, supply: str, rows: Tensor) -> Tensor:
        is_open = self.openings[self._rows, self.position].float()
        if not self.pixels:
            return is_open
        (noise,) = self.supplies[supply].take(rows)
        left, down, right, up = is_open.unbind(1)
        corner, centre = torch.zeros_like(up), torch.ones_like(up)
        is_floor = torch.stack([corner, up, corner, left, centre, right, corner, down, corner], 1)
        wall, floor = self.colours.unsqueeze(3).unbind(1)
        blocks = (wall + is_floor.unsqueeze(1) * (floor - wall)).view(-1, 3, 3, 1, 3, 1)
        image = blocks.expand(-1, -1, -1, _BLOCK, -1, _BLOCK).reshape(noise.shape)
        if self.distractor:
            image = torch.where(self._is_window, self._scene_in_view(), image)
        return (image + noise).clamp(0, 255).to(torch.uint8)

    def _scene_in_view(self) -> Tensor:
        """Return ``[num_envs, 3, H, W]`` of the scene, whose edges wrap round."""
        pixels = torch.arange(3 * _BLOCK, device=self.scene_offset.device)
        rows, columns = ((self.scene_offset.unsqueeze(2) + pixels) % _SCENE).unbind(1)
        return self._scene[:, rows.unsqueeze(2) * _SCENE + columns.unsqueeze(1)].transpose(0, 1)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        action = tensordict.get("action")
        # TorchRL pauses some envs through "_step", as under `break_when_all_done`.
        active = tensordict.get("_step", None)
        active = torch.ones_like(action) if active is None else active.flatten().long()
        moves = self.openings[self._rows, self.position, action] * active
        self.position.add_(self._offsets[action] * moves)
        self.visited.scatter_(1, self.position.unsqueeze(1), True)
        self.steps.add_(active)
        terminated = self.visited.all(1)
        truncated = (self.steps >= self.max_steps) & ~terminated
        every = torch.ones_like(terminated)
        if self.distractor:
            self.scene_offset.add_(self.supplies["drift"].take(every)[0] * active.unsqueeze(1))
        seen = self._observe("noise", every)
        return self._transition(seen, (-active).float(), terminated, truncated)

    def snapshot(self) -> dict[str, Any]:
        mazes = {name: value.clone() for name, value in self.state_dict().items()}
        return {"mazes": mazes} | self._snapshot_supplies()

    def restore(self, snapshot: dict[str, Any]) -> bool:
        self.load_state_dict(snapshot["mazes"])
        self._restore_supplies(snapshot)
        return True

    def draw(self) -> np.ndarray:
        """Render the first maze: visited cells are blue, and the agent is orange."""
        cell, wall = max(12, 240 // self.size), 2
        picture = np.full((self.size * cell + 2 * wall,) * 2 + (3,), 40, dtype=np.uint8)

        def paint(index: int, margins: list[int], colour: tuple[int, int, int]) -> None:
            top, left = (wall + cell * place for place in divmod(index, self.size))
            west, south, east, north = margins
            picture[top + north : top + cell - south, left + west : left + cell - east] = colour

        for index, (left, down, right, up) in enumerate(self.openings[0].tolist()):
            colour = (170, 205, 240) if self.visited[0, index] else (250, 250, 250)
            paint(index, [wall * (not left), wall, wall * (not right), wall], colour)
            paint(index, [wall, wall * (not down), wall, wall * (not up)], colour)
        paint(int(self.position[0]), [cell // 3] * 4, (230, 120, 20))
        return picture


def _new_colours(generator: torch.Generator) -> list[Tensor]:
    """Return each episode's dark colour for the walls, and its light one for the floor."""
    shades = torch.randint(256 - _DARKEST_FLOOR, (_CARVED_AT_ONCE, 2, 3), generator=generator)
    return [shades + torch.tensor([[0.0], [_DARKEST_FLOOR]])]


def _new_noise(generator: torch.Generator) -> list[Tensor]:
    shape = (_NOISY_AT_ONCE, 3, 3 * _BLOCK, 3 * _BLOCK)
    return [torch.randint(-_NOISE, _NOISE + 1, shape, generator=generator, dtype=torch.int8)]


def _new_offsets(low: int, high: int, generator: torch.Generator) -> list[Tensor]:
    return [torch.randint(low, high, (_CARVED_AT_ONCE, 2), generator=generator)]


def _offsets(size: int) -> Tensor:
    """How left, down, right and up change a cell's number. Cells are numbered row by row."""
    return torch.tensor([-1, size, 1, -size])


def carve_mazes(count: int, size: int, generator: torch.Generator) -> Tensor:
    """Return ``[count, cells, 4]`` openings, carved by random depth-first search from a corner."""
    cells, rows = torch.arange(size * size), torch.arange(count)
    row, column = cells // size, cells % size
    inside = torch.stack([column > 0, row < size - 1, column < size - 1, row > 0], dim=1)
    # A move off the grid leads back to the cell itself, which is always visited.
    neighbours = cells.unsqueeze(1) + _offsets(size) * inside
    openings = torch.zeros(count, len(cells), 4, dtype=torch.bool)
    visited = (cells == 0).repeat(count, 1)
    parent, here = torch.zeros(count, len(cells), dtype=torch.long), torch.zeros_like(rows)
    # The search crosses each passage twice: once to carve it, once to come back.
    for _ in range(2 * (len(cells) - 1)):
        free = ~visited.gather(1, neighbours[here])
        direction = ((1 + torch.rand(count, 4, generator=generator)) * free).argmax(1)
        advances = free.any(1)
        there = torch.where(advances, neighbours[here, direction], parent[rows, here])
        openings[rows, here, direction] |= advances
        openings[rows, there, (direction + 2) % 4] |= advances
        parent[rows, there] = torch.where(advances, here, parent[rows, there])
        visited[rows, there] = True
        here = there
    return openings
