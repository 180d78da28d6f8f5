"""Count the rooms that a trained agent reaches in Montezuma's Revenge, and film its best game.

python benchmarks/atari_rooms.py runs/atari/montezuma_features_seed18

It writes `results/atari_rooms.json` and `docs/montezuma.gif`. Only the count reads the RAM.
"""

import argparse
import sys
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records
from trl_explore.envs.adapters.atari import Atari, protocol_of
from trl_explore.recipes import load_agent

_GAME, _GAMES, _SEED = "ALE/MontezumaRevenge-v5", 32, 10
_STEPS_A_PICTURE, _ZOOM = 3, (4, 3)  # The screen is wider than it is high.


@torch.no_grad()
def play(run: Path, games: int, max_steps: int = 4500) -> tuple[Tensor, Tensor, Tensor]:
    """Return ``[games, T]`` rewards, rooms and frames. After its game's end, a row's room is -1."""
    torch.manual_seed(_SEED)
    agent = load_agent(run)
    console = Atari(_GAME, games, ram=True, max_steps=max_steps, seed=_SEED, **protocol_of(_GAME))
    env, steps, is_on = agent.attach(console), [], torch.ones(games, dtype=torch.bool)
    state = env.reset()
    while is_on.any():
        step, state = env.step_and_maybe_reset(agent.policy(state))
        rooms = console.said(["room"])["room"][:, 0].long().where(is_on, -1)
        steps.append((step["next", "reward"][:, 0] * is_on, rooms, step["next", "observation"]))
        is_on = is_on & ~step["next", "game_over"][:, 0]
    rewards, rooms, frames = (torch.stack(x, 1) for x in zip(*steps, strict=True))
    return rewards, rooms, frames[:, :, 0]


def shares_of(rooms: Tensor) -> dict[int, float]:
    """Return the share of the games that entered each room."""
    entered = rooms[rooms >= 0].unique().tolist()
    return {room: (rooms == room).any(1).float().mean().item() for room in entered}


def film(path: Path, frames: Tensor) -> None:
    size = [side * zoom for side, zoom in zip(frames.shape[:0:-1], _ZOOM, strict=True)]
    first, *others = (
        Image.fromarray(x.numpy()).resize((size[0], size[1]), Image.Resampling.NEAREST)
        for x in frames[::_STEPS_A_PICTURE]
    )
    first.save(path, save_all=True, append_images=others, duration=70, loop=0)


def rooms_entered() -> str:
    shares = records.load("atari_rooms")["rooms"]
    return records.markdown(["room", *shares], [["games", *(f"{x:.0%}" for x in shares.values())]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    rewards, rooms, frames = play(run, _GAMES)
    scores = rewards.sum(1)
    best = int(scores.argmax())
    film(records.ROOT / "docs" / "montezuma.gif", frames[best][rooms[best] >= 0])
    figures = {"run": run.name, "scores": scores.tolist(), "rooms": shares_of(rooms)}
    records.save("atari_rooms", figures)


if __name__ == "__main__":
    main()
