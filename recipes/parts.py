"""What any recipe makes from the shared keys: its set-up, env and collector."""

import math
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium.error import Error as GymnasiumError
from tensordict import TensorDictBase
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Categorical
from torchrl.envs import CatFrames, EnvBase
from trl_explore.recipes.configs.common import (
    AtariConfig,
    LabyrinthConfig,
    MiniGridConfig,
    RunConfig,
)

from trl_explore.data import SequenceReplayBuffer
from trl_explore.envs import (
    Atari,
    Catch,
    ChangingRoom,
    Crafter,
    DMControl,
    GymVectorEnv,
    HIVTreatment,
    Labyrinth,
    MiniGrid,
    SocialRoom,
    TimedAcrobot,
    TimedGymEnv,
    WindyGrid,
)
from trl_explore.modules import ConvEncoder
from trl_explore.runs import Accelerator, RunError, SettingError
from trl_explore.runs.checkpoints import Checkpoints
from trl_explore.runs.compiling import Step
from trl_explore.runs.files import as_path
from trl_explore.runs.resources import check_replay_fits, choose_device, keep_freed_memory
from trl_explore.runs.weights import warm_start

_LONGEST_EPISODE = 27_000  # Half an hour of Atari.
_TIMED = {"hiv": HIVTreatment, "windy": WindyGrid, "acrobot": TimedAcrobot}


@contextmanager
def blame(key: str) -> Iterator[None]:
    """Report a part's refusal as a mistake in ``key``."""
    try:
        yield
    except (RunError, ValueError, KeyError, GymnasiumError, ImportError) as error:
        reason = error.args[0] if isinstance(error, KeyError) else error
        raise SettingError(f"{key}: {str(reason).strip()}") from error


def seed_everything(seed: int) -> None:
    """Our parts take their seeds from torch. A user's env may draw from the other two."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def set_up(cfg: RunConfig) -> Accelerator:
    """Seed the run, and choose its device."""
    seed_everything(cfg.seed)
    keep_freed_memory()
    # Inductor warns of its own code when it compiles `diagonal`.
    warnings.filterwarnings("ignore", "`torch._prims_common.check`", FutureWarning)
    if cfg.threads is not None:
        torch.set_num_threads(cfg.threads)
    device = choose_device(cfg.device)
    return Accelerator(device, compile=cfg.compile, cuda_graphs=cfg.cuda_graphs, bf16=cfg.bf16)


def make_env(
    cfg: RunConfig,
    device: torch.device,
    *,
    for_eval: bool = False,
    joint_actions: bool = True,
    ram: bool = False,
    timed: bool = False,
) -> EnvBase:
    """Return the training env, or one with the evaluation's time limit and number of copies."""
    env: Any = cfg.env
    timed = timed or "ode" in getattr(getattr(cfg, "bonus", None), "scales", ())
    max_steps = cfg.eval.max_steps if for_eval else env.max_steps
    most_at_once = env.num_envs if env.name in ("atari", "gym", "mujoco", "crafter") else 1024
    num_envs = min(cfg.eval.episodes, most_at_once) if for_eval else env.num_envs
    if isinstance(env, LabyrinthConfig):
        return Labyrinth(env.size, num_envs, max_steps=max_steps or 1000, device=device)
    if env.name == "catch":
        return Catch(num_envs, device=device)
    if env.name == "social":
        return SocialRoom(num_envs, max_steps=max_steps or 40, device=device)
    if env.name == "changing":  # An agent is scored on the task as it is at the end.
        change_at = 0 if for_eval and env.change_at < cfg.total_frames else env.change_at
        return ChangingRoom(num_envs, change_at=change_at, max_steps=max_steps or 32, device=device)
    if env.name == "crafter":
        with blame("env=crafter"):
            return Crafter(num_envs, max_steps=max_steps or 10_000, device=device)
    if env.name in _TIMED:
        own = {key: getattr(env, key) for key in ("partial", "perturbation") if hasattr(env, key)}
        return _TIMED[env.name](num_envs, max_steps=max_steps, device=device, **own)
    with blame(f"env.id={env.id}"):
        if env.name == "dmc":
            return DMControl(
                env.id,
                num_envs,
                action_repeat=env.action_repeat,
                max_steps=max_steps,
                device=device,
            )
        if isinstance(env, MiniGridConfig) and ":" not in env.id:
            return MiniGrid(env.id, num_envs, max_steps=max_steps, device=device)
        if not isinstance(env, AtariConfig):
            return (TimedGymEnv if timed else GymVectorEnv).from_id(
                f"trl_explore.envs.mujoco:Timed{env.id}-v0" if env.name == "mujoco" else env.id,
                num_envs,
                max_steps=max_steps,
                fallback_max_steps=_LONGEST_EPISODE if for_eval else None,
                render=for_eval and env.name != "mujoco",  # Its renderer needs a display.
                joint_actions=joint_actions,
                device=device,
            )
        games = Atari(
            env.id,
            num_envs,
            episodic_life=env.episodic_life,
            max_steps=max_steps or _LONGEST_EPISODE,
            sticky_actions=env.sticky_actions,
            full_size=env.full_size,
            ram=ram,
            device=device,
        )
    return stack_frames(games, env.frame_stack)


def stack_frames(env: EnvBase, frames: int) -> EnvBase:
    if frames == 1:
        return env
    return env.append_transform(CatFrames(frames, dim=-3, in_keys=["observation"]))


def num_actions(cfg: Any, env: EnvBase, agent: str) -> int:
    if not isinstance(env.action_spec_unbatched, Categorical):
        raise SettingError(
            f"env.id={cfg.env.id} has continuous actions: {agent} needs an env with discrete ones."
        )
    return env.action_spec_unbatched.n


def standardize_on_random_play(encoder: nn.Module, env: EnvBase) -> None:
    encoder = getattr(encoder, "trunk", encoder)
    if isinstance(encoder, ConvEncoder):
        play = env.rollout(math.ceil(1024 / env.batch_size[0]), break_when_any_done=False)
        encoder.standardize_on(play["observation"])


def has_checkpoint(cfg: RunConfig) -> bool:
    """Whether the run resumes from a checkpoint, and so needs no other run's weights."""
    return bool(cfg.resume and Checkpoints(as_path(cfg.resume)).paths())


class Loaded(list[str]):
    """The names of the networks that a run began with. In its state, they outlast a resume."""

    def state_dict(self) -> dict[str, list[str]]:
        return {"names": list(self)}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self[:] = state["names"]


def init_networks(cfg: RunConfig, networks: nn.ModuleDict) -> Loaded:
    """Load the networks that ``init_from`` offers, and return their names.

    Call it before making a loss, which copies its target network from these.
    """
    if cfg.init_from is None or has_checkpoint(cfg):
        return Loaded()
    names = cfg.init_networks
    if names is not None:
        names = [str(name) for name in (names if isinstance(names, list) else [names])]
    with blame(f"init_from={cfg.init_from}"):
        return Loaded(warm_start(networks, as_path(cfg.init_from), names))


def make_replay(
    cfg: Any, env: EnvBase, example: TensorDictBase | None = None, tasks: int = 1, **options: Any
) -> SequenceReplayBuffer:
    """Return a buffer of the size and in the place that ``replay.*`` gives, if it fits there.

    ``example`` is a step of all envs, if it has more keys than the env's.
    With several ``tasks`` it is one task's, and there must be room for them all.
    """
    replay = cfg.replay
    device = torch.device("cpu") if replay.on_cpu or replay.memmap_dir else env.device
    buffer = SequenceReplayBuffer(
        replay.capacity,
        frame_stack=getattr(cfg.env, "frame_stack", 1),
        device=device,
        memmap_dir=replay.memmap_dir,
        **options,
    )
    example = env.fake_tensordict() if example is None else example
    needed = tasks * buffer.bytes_needed(example[::tasks])
    check_replay_fits(needed, device, replay.memmap_dir)
    return buffer


def make_collector(env: EnvBase, policy: Step, steps: int, total_frames: int) -> Collector:
    """Return a collector of ``[num_envs, steps]`` rollouts, without the extras that cost time."""
    frames = env.batch_size.numel() * steps
    return Collector(
        env,
        policy,
        frames_per_batch=frames,
        total_frames=math.ceil(total_frames / frames) * frames,
        trust_policy=True,
        track_traj_ids=False,
        use_buffers=False,
        # Each rollout is new anyway, so this only spares a copy. On CUDA it would add streams.
        return_same_td=env.device.type == "cpu",
        auto_register_policy_transforms=False,
    )
