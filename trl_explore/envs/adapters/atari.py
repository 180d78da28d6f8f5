"""Atari games through ALE's vector env."""

import difflib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Bounded, Categorical

from trl_explore.envs.batched import BatchedEnv, spread_seeds
from trl_explore.envs.notes import Notes

_SCREEN, _FRAMES_A_STEP = (210, 160), 4
# Each game's variables by category, as labelled by Anand et al. 2019 (arXiv:1906.08226). A variable
# is one RAM address, or several.
RAM_LABELS: dict[str, dict[str, dict[str, int | list[int]]]] = {
    "pong": {
        "agent": {"player_y": 51, "player_x": 46},
        "small_objects": {"ball_x": 49, "ball_y": 54},
        "other_objects": {"enemy_y": 50, "enemy_x": 45},
        "score_and_clock": {"player_score": 14, "enemy_score": 13},
    },
    "boxing": {
        "agent": {"player_x": 32, "player_y": 34},
        "other_objects": {"enemy_x": 33, "enemy_y": 35},
        "score_and_clock": {"clock": 17, "player_score": 18, "enemy_score": 19},
    },
    "breakout": {
        "agent": {"player_x": 72},
        "small_objects": {"ball_x": 99, "ball_y": 101},
        "score_and_clock": {"score": 84},
        "rest": {"blocks_hit": 77, "block_map": list(range(30))},
    },
    "freeway": {
        "agent": {"player_y": 14},
        "other_objects": {"car_x": list(range(108, 118))},
        "score_and_clock": {"score": 103},
    },
    "montezuma_revenge": {
        "agent": {"player_x": 42, "player_y": 43},
        "other_objects": {"skull_x": 47, "skull_y": 46, "key_x": 44, "key_y": 45},
        "score_and_clock": {"lives": 58, "score": [19, 20, 21]},
        "rest": {"facing": 52, "room": 3, "level": 57, "items": 61, "room_state": 62},
    },
}


class Atari(BatchedEnv):
    """Copies of one Atari game, as ``[1, 84, 84]`` grey uint8 frames with raw rewards.

    A step is four frames, of which the last two are max-pooled. A game begins with some no-ops.
    ``"game_over"`` marks the end of a whole game, which a score is summed over; ``"done"`` may also
    mark a lost life. Stack frames with :class:`FrameStack`.

    At game over ALE repeats the frame before as the last one. No value is bootstrapped from it, but
    a bonus sees no change in that one step.

    Args:
        game: ``"MontezumaRevenge"``, ``"montezuma_revenge"`` or ``"ALE/MontezumaRevenge-v5"``. It
            only picks the game: for the last name's protocol, pass ``**protocol_of(game)`` too.
        num_envs: the games that step together.
        episodic_life: whether a lost life terminates the episode. The game itself goes on.
        max_steps: the steps after which a game is truncated.
        sticky_actions: the chance that the console repeats the previous action.
        noops: the most no-ops that a game begins with.
        full_size: whether frames are the screen's own 210x160.
        ram: whether ``env.info["ram"]`` holds each console's 128 bytes after a step. The consoles
            then run on one thread.
        num_threads: the emulator's threads. By default, as many as torch uses.
        seed: fixes the no-ops and sticky actions. By default it comes from torch's generator.
        device: where the tensors go.

    Example:
        >>> Atari("Pong", num_envs=2).rollout(3)["observation"].shape
        torch.Size([2, 3, 1, 84, 84])
    """

    max_steps: int
    frames_per_step = _FRAMES_A_STEP

    def __init__(
        self,
        game: str,
        num_envs: int = 1,
        *,
        episodic_life: bool = False,
        max_steps: int = 27_000,
        sticky_actions: float = 0.0,
        noops: int = 30,
        full_size: bool = False,
        ram: bool = False,
        num_threads: int | None = None,
        seed: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        import ale_py

        if num_envs < 1:
            raise ValueError(f"num_envs must be at least 1, got {num_envs}.")
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        rom, size = rom_name(game), _SCREEN if full_size else (84, 84)
        if ram:
            env: Any = _Consoles(rom, num_envs, size, sticky_actions, noops)
        else:
            env = ale_py.AtariVectorEnv(
                rom,
                num_envs,
                num_threads=min(num_envs, num_threads or torch.get_num_threads()),
                # At its own time limit ALE returns a stale frame, so steps are counted here.
                max_num_frames_per_episode=2**31 - 1,
                repeat_action_probability=sticky_actions,
                frameskip=self.frames_per_step,
                img_height=size[0],
                img_width=size[1],
                stack_num=1,
                noop_max=noops,
                # ALE's own clipping would also clip the score, and its own life handling hides
                # the end of the game.
                reward_clipping=False,
                use_fire_reset=False,
            )
        frame = Bounded(0, 255, (1, *size), dtype=torch.uint8)
        super().__init__(num_envs, frame, Categorical(int(env.single_action_space.n)), device)
        self.rom, self.episodic_life, self.max_steps = rom, episodic_life, max_steps
        self._games, self._frames = env, np.zeros((num_envs, *frame.shape), np.uint8)
        self._lives, self._steps = np.zeros((2, num_envs), dtype=np.int32)
        self._plays_on = np.zeros(num_envs, bool)  # The games whose episode a lost life ended.
        self.info: dict[str, Any] = {}
        self._add_observations(game_over=Binary(1, dtype=torch.bool))
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        self._pending_seed: int | None = int(spread_seeds(seed, 1)[0] >> 2)

    def _reset(self, tensordict: TensorDictBase | None = None, **options: object) -> TensorDictBase:
        if tensordict is None or tensordict.get("_reset", None) is None:
            self._plays_on[:] = False  # A plain `reset()` always begins new games.
        return super()._reset(tensordict, **options)

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        ended = self.on_the_host(rows).numpy()
        if (over := ended & ~self._plays_on).any():
            self._begin_games(over)
        self._plays_on &= ~ended
        frames = torch.tensor(self._frames).to(self.device)
        return {"observation": frames, "game_over": torch.zeros_like(rows).unsqueeze(1)}

    def _begin_games(self, rows: np.ndarray) -> None:
        if rows.all():
            frames, info = self._games.reset(seed=self._pending_seed)
            self._pending_seed = None
        else:
            frames, info = self._games.reset(options={"reset_mask": rows.copy()})
        self._frames, self._lives = np.array(frames), np.where(rows, info["lives"], self._lives)
        self._steps[rows] = 0

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = self._action_of_all(tensordict).cpu().numpy().astype(np.int64).reshape(-1)
        frames, reward, terminated, truncated, self.info = self._games.step(actions)
        self._frames, self._steps = np.array(frames), self._steps + 1
        truncated = truncated | (self._steps >= self.max_steps)
        game_over = terminated | truncated
        lost_life = (self.info["lives"] < self._lives) & self.episodic_life
        self._lives, self._plays_on = self.info["lives"].copy(), lost_life & ~game_over
        arrays = (self._frames.copy(), reward.astype(np.float32), terminated | lost_life, truncated)
        is_over = torch.from_numpy(game_over[:, None])
        return self._transition(*map(torch.from_numpy, arrays), game_over=is_over)

    def said(self, keys: Sequence[str]) -> Notes:
        """It tells ``lives``, and with ``ram`` that and its labelled bytes, such as ``room``."""
        labels: Any = {**ram_addresses(self.rom), "ram": slice(None)} if "ram" in self.info else {}
        known = {key: self.info["ram"][:, labels[key]] for key in keys if key in labels}
        known |= {"lives": self._lives} if "lives" in keys else {}
        return {key: torch.tensor(x).double().view(len(x), -1) for key, x in known.items()}

    def draw(self) -> np.ndarray:
        """Render what the first agent sees. A small frame is enlarged three times."""
        zoom = 3 if self._frames.shape[-1] < 160 else 1
        return self._frames[0, 0].repeat(zoom, 0).repeat(zoom, 1)[..., None].repeat(3, 2)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._games.close()
        super().close(raise_if_closed=raise_if_closed)


def protocol_of(game: str) -> dict[str, Any]:
    """Return the arguments of :class:`Atari` that a Gymnasium id stands for. A bare name has none.

    Example:
        >>> protocol_of("ALE/Pong-v5")
        {'sticky_actions': 0.25, 'episodic_life': False, 'noops': 0}
    """
    if re.fullmatch(r"(ALE/)?\w+-v5", game, re.IGNORECASE):  # Machado et al. 2018.
        return {"sticky_actions": 0.25, "episodic_life": False, "noops": 0}
    return {"sticky_actions": 0.25} if game.endswith("-v0") else {}


def rom_name(game: str) -> str:
    from ale_py import ALEInterface, roms

    names = {rom.replace("_", ""): rom for rom in roms.get_all_rom_ids()}
    wanted = re.sub(r"^ale/|(noframeskip)?-v\d+$|[^a-z0-9]", "", game.lower())
    if wanted not in names:
        close = [names[name] for name in difflib.get_close_matches(wanted, names, n=3)]
        hint = " or ".join(name.title().replace("_", "") for name in close or ["freeway", "pong"])
        raise ValueError(f"ALE has no game {game!r}. Try {hint}.")
    # A few ROMs that ship with ALE need two players, and loading one would end the process.
    rom = roms.get_rom_path(names[wanted])
    if rom is None or ALEInterface.isSupportedROM(rom) is None:
        raise ValueError(f"ALE cannot run {game!r} with one player. Choose another game.")
    return names[wanted]


class _Consoles:
    """ALE's vector env with ``info["ram"]``, which takes stepping the consoles one by one."""

    def __init__(
        self, rom: str, num_envs: int, size: tuple[int, int], sticky: float, noops: int
    ) -> None:
        from ale_py import ALEInterface, roms
        from gymnasium.spaces import Discrete

        self.num_envs, self.sticky, self.noops = num_envs, sticky, noops
        self.consoles = [ALEInterface() for _ in range(num_envs)]
        for console in self.consoles:
            console.setFloat("repeat_action_probability", 0.0)  # Drawn here, under our seed.
            console.loadROM(str(roms.get_rom_path(rom)))
        self.actions = self.consoles[0].getMinimalActionSet()
        self.single_action_space = Discrete(len(self.actions))
        self._screens = np.zeros((num_envs, 2, *_SCREEN), np.uint8)
        self._held, self.np_random = np.zeros(num_envs, int), np.random.default_rng(0)
        self._down, self._across = map(_area_weights, size, _SCREEN)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        for row in np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs))):
            console, self._held[row] = self.consoles[row], 0
            console.reset_game()
            for _ in range(self.np_random.integers(self.noops + 1)):
                console.act(0)
            self._screens[row] = console.getScreenGrayscale()
        return self._frames(), self._info()

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        rewards = np.zeros(self.num_envs, np.float32)
        sticks = self.np_random.random((self.num_envs, _FRAMES_A_STEP)) < self.sticky
        for row, console in enumerate(self.consoles):
            for frame in range(_FRAMES_A_STEP):
                if not sticks[row, frame]:
                    self._held[row] = actions[row]
                rewards[row] += console.act(self.actions[self._held[row]])
                if frame >= _FRAMES_A_STEP - 2:
                    console.getScreenGrayscale(self._screens[row, frame % 2])
        over = np.array([console.game_over() for console in self.consoles])
        return self._frames(), rewards, over, np.zeros_like(over), self._info()

    def close(self) -> None:
        self.consoles.clear()

    def _frames(self) -> np.ndarray:
        screens = torch.from_numpy(np.maximum(self._screens[:, :1], self._screens[:, 1:]))
        return (self._down @ screens.float() @ self._across.T).round().byte().numpy()

    def _info(self) -> dict[str, np.ndarray]:
        return {
            "lives": np.array([console.lives() for console in self.consoles]),
            "ram": np.stack([console.getRAM() for console in self.consoles]),
        }


def _area_weights(size: int, source: int) -> torch.Tensor:
    """Return the share of each new pixel that each source pixel covers, as ALE resizes."""
    edges, pixels = torch.arange(size + 1).unsqueeze(1) * (source / size), torch.arange(source)
    overlap = torch.minimum(edges[1:], pixels + 1) - torch.maximum(edges[:-1], pixels)
    return overlap.clamp(min=0) * (size / source)


def ram_addresses(rom: str) -> dict[str, int | list[int]]:
    """Return a game's variables by name, without their categories."""
    return {name: x for group in RAM_LABELS.get(rom, {}).values() for name, x in group.items()}
