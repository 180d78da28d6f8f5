"""Atari games through ALE's vector env."""

import difflib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Binary

from trl_explore.envs.adapters.gym_vector import GymVectorEnv
from trl_explore.envs.adapters.ram_labels import ram_addresses
from trl_explore.envs.notes import Notes


class Atari(GymVectorEnv):
    """Copies of one Atari game, as ``[1, 84, 84]`` grey uint8 frames with raw rewards.

    A step is four frames, of which the last two are max-pooled. A game begins with some no-ops.
    ``"game_over"`` marks the end of a whole game, which a score is summed over; ``"done"`` may also
    mark a lost life. Stack frames with TorchRL's ``CatFrames(N, dim=-3)``.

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
    frames_per_step = 4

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
        rom, size = rom_name(game), (210, 160) if full_size else (84, 84)
        if ram:
            from trl_explore.envs.adapters.ale_consoles import ALEConsoles

            env: Any = ALEConsoles(rom, num_envs, size, sticky_actions, noops)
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
        super().__init__(env, seed=seed, device=device)
        self.rom, self.episodic_life, self.max_steps = rom, episodic_life, max_steps
        self._lives, self._steps = np.zeros((2, num_envs), dtype=np.int32)
        self._add_observations(game_over=Binary(1, dtype=torch.bool))

    def _reset_simulators(self, rows: np.ndarray) -> dict[str, Any]:
        info = super()._reset_simulators(rows)
        self._lives = np.where(rows, info["lives"], self._lives)
        self._steps[rows] = 0
        return info

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        return super()._restart(rows) | {"game_over": torch.zeros_like(rows).unsqueeze(1)}

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        observation, reward, terminated, truncated, info = self._step_simulators(tensordict)
        self._steps += 1
        truncated = truncated | (self._steps >= self.max_steps)
        game_over = terminated | truncated
        lost_life = (info["lives"] < self._lives) & self.episodic_life
        self._lives = info["lives"].copy()
        # The next episode begins where this one ended, with the emulator untouched.
        self._already_reset = lost_life & ~game_over
        terminated = terminated | lost_life
        return self._pack(observation, reward, terminated, truncated, game_over=game_over)

    def said(self, keys: Sequence[str]) -> Notes:
        """It tells ``lives``, and with ``ram`` its game's labelled bytes, such as ``room``."""
        labels = ram_addresses(self.rom) if "ram" in self.info else {}
        known = {key: self.info["ram"][:, labels[key]] for key in keys if key in labels}
        known |= {"lives": self._lives} if "lives" in keys else {}
        return {key: torch.tensor(x).double().view(len(x), -1) for key, x in known.items()}

    def draw(self) -> np.ndarray:
        """Render what the first agent sees. A small frame is enlarged three times."""
        zoom = 3 if self._observation.shape[-1] < 160 else 1
        return self._observation[0, 0].repeat(zoom, 0).repeat(zoom, 1)[..., None].repeat(3, 2)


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
