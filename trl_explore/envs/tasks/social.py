"""A small task that takes speaking to a peer."""

from typing import Any, ClassVar

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Categorical, MultiCategorical

from trl_explore.envs.batched import BatchedEnv
from trl_explore.functional.masks import select

_SIZE, _SIGHT, _EARSHOT, _WANDERING = 6, 3, 1, 0.2
_OPEN, _STAY = 4, 4  # Our fifth move, and the peer's.
_MADE_AT_ONCE = 16384
_REQUEST = (1, 2, 5)  # Speak, with this template and this word.


class SocialRoom(BatchedEnv):
    """Ask a peer for help, and open the box that it names. After arXiv:2307.07871.

    A 6x6 room has a locked box in each corner, and a peer who wanders. An action has four heads:
    the move (left, down, right, up, open, or wait), whether to speak, one of 4 templates, and one
    of 16 words. One of the 64 sentences is the request. Said from the peer's cell or one beside it,
    it makes the peer unlock the boxes, name the right one, once, and walk to it. Opening that box
    gives 1. Opening another ends the episode with nothing, as does the time limit.

    ``"observation"`` is the agent's column and row, the peer's offset in each if it is within 3
    cells, and what the peer just said. ``"utterance"`` is that last entry: 0 for silence, or a box
    from 1 to 4. ``"peer_action"`` is the peer's last move and utterance, and ``"peer_visible"``
    whether it is in sight.

    Args:
        num_envs: the rooms that step together.
        max_steps: the time limit.
        seed: fixes the starts, boxes and wandering. By default it comes from torch's generator.
        device: where the rooms live.

    Attributes:
        action_gates: the template and the word matter only when speaking.

    Example:
        >>> SocialRoom(num_envs=3).rollout(4)["action"].shape
        torch.Size([3, 4, 4])
    """

    action_gates: ClassVar = {2: (1, 1), 3: (1, 1)}
    steps_in_a_graph = True

    max_steps: int
    agent: Tensor
    peer: Tensor
    box: Tensor
    helped: Tensor
    peer_action: Tensor
    steps: Tensor
    _moves: Tensor
    _corners: Tensor
    _request: Tensor
    _silence: Tensor

    def __init__(
        self,
        num_envs: int = 1,
        *,
        max_steps: int = 40,
        seed: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        if max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, got {max_steps}.")
        offsets = 2 * _SIGHT + 2  # The last stands for out of sight.
        view = MultiCategorical([_SIZE, _SIZE, offsets, offsets, 5])
        super().__init__(num_envs, view, MultiCategorical([6, 2, 4, 16]), device)
        self._add_observations(
            utterance=Categorical(5),
            peer_action=MultiCategorical([5, 5]),
            peer_visible=Binary(1, dtype=torch.bool),
        )
        self.max_steps = max_steps
        shapes = {"agent": [2], "peer": [2], "peer_action": [2], "box": [], "steps": []}
        for name, shape in shapes.items():
            self.register_buffer(
                name, torch.zeros(num_envs, *shape, dtype=torch.long, device=device)
            )
        self.register_buffer("helped", torch.zeros(num_envs, dtype=torch.bool, device=device))
        far = _SIZE - 1
        for name, table in (
            ("_moves", [[-1, 0], [0, 1], [1, 0], [0, -1], [0, 0], [0, 0]]),
            ("_corners", [[0, 0], [far, 0], [0, far], [far, far]]),
            ("_request", _REQUEST),
            ("_silence", [_STAY, 0]),
        ):
            self.register_buffer(name, torch.tensor(table, device=device), persistent=False)
        self._add_supply("starts", _new_starts, _MADE_AT_ONCE)
        self._add_supply("wandering", _new_wandering, _MADE_AT_ONCE)
        self._set_seed(seed)

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        firsts = [*self.supplies["starts"].take(rows), self._silence.expand_as(self.peer_action)]
        states = (self.agent, self.peer, self.box, self.peer_action)
        for state, first in zip(states, firsts, strict=True):
            state.copy_(select(rows, first, state))
        self.steps.mul_(~rows)
        self.helped.logical_and_(~rows)
        return self._observe()

    def _observe(self) -> dict[str, Tensor]:
        offset, peer_action = self.peer - self.agent, self.peer_action.clone()
        visible = offset.abs().amax(1, keepdim=True) <= _SIGHT
        offset = torch.where(visible, offset + _SIGHT, 2 * _SIGHT + 1)
        return {
            "observation": torch.cat([self.agent, offset, peer_action[:, 1:]], dim=1),
            "utterance": peer_action[:, 1].clone(),
            "peer_action": peer_action,
            "peer_visible": visible,
        }

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        action = tensordict.get("action")
        # TorchRL pauses some envs through "_step", as under `break_when_all_done`.
        active = tensordict.get("_step", None)
        active = torch.ones_like(self.helped) if active is None else active.flatten()
        move, target = action[:, 0], self._corners[self.box]
        is_near = (self.peer - self.agent).abs().amax(1) <= _EARSHOT
        asks = active & is_near & ~self.helped & (action[:, 1:] == self._request).all(1)
        at_a_box = (self.agent % (_SIZE - 1) == 0).all(1)
        opens = active & self.helped & at_a_box & (move == _OPEN)
        reward = (opens & (self.agent == target).all(1)).float()

        self.helped.logical_or_(asks)
        (wandering,) = self.supplies["wandering"].take(torch.ones_like(asks))
        peer_move = torch.where(self.helped, self._towards(target), wandering)
        self.peer_action.copy_(torch.stack([peer_move, asks * (self.box + 1)], dim=1))
        for place, chosen in ((self.agent, move), (self.peer, peer_move)):
            place.add_(self._moves[chosen] * active.unsqueeze(1)).clamp_(0, _SIZE - 1)
        self.steps.add_(active)
        seen, truncated = self._observe(), (self.steps >= self.max_steps) & ~opens
        return self._transition(seen.pop("observation"), reward, opens, truncated).update(seen)

    def _towards(self, target: Tensor) -> Tensor:
        across, down = (target - self.peer).sign().unbind(1)
        return torch.where(across != 0, 1 + across, torch.where(down != 0, 2 - down, _STAY))

    def snapshot(self) -> dict[str, Any]:
        rooms = {name: value.clone() for name, value in self.state_dict().items()}
        return {"rooms": rooms} | self._snapshot_supplies()

    def restore(self, snapshot: dict[str, Any]) -> bool:
        self.load_state_dict(snapshot["rooms"])
        self._restore_supplies(snapshot)
        return True

    def draw(self) -> np.ndarray:
        """Render the first room: the agent is orange, the peer blue, and a named box green."""
        cell = 40
        picture = np.full((_SIZE * cell, _SIZE * cell, 3), 245, dtype=np.uint8)
        picture[::cell], picture[:, ::cell] = 215, 215

        def paint(place: Tensor, margin: int, colour: tuple[int, int, int]) -> None:
            left, top = (cell * place).tolist()
            picture[top + margin : top + cell - margin, left + margin : left + cell - margin] = (
                colour
            )

        for box, corner in enumerate(self._corners):
            is_named = self.helped[0] and box == self.box[0]
            paint(corner, 3, (80, 180, 100) if is_named else (150, 130, 110))
        paint(self.peer[0], 8, (60, 125, 215))
        paint(self.agent[0], 13, (230, 120, 20))
        return picture


def _new_starts(generator: torch.Generator) -> list[Tensor]:
    """Return the agents' cells, the peers' cells, and the right boxes."""
    agents, peers = torch.randint(_SIZE, (2, _MADE_AT_ONCE, 2), generator=generator)
    return [agents, peers, torch.randint(4, (_MADE_AT_ONCE,), generator=generator)]


def _new_wandering(generator: torch.Generator) -> list[Tensor]:
    moves = torch.randint(round(4 / _WANDERING), (_MADE_AT_ONCE,), generator=generator)
    return [moves.clamp(max=_STAY)]
