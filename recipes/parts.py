"""What any recipe makes from the shared keys: its set-up, env, bonus and collector."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium.error import Error as GymnasiumError
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import CatFrames, EnvBase
from trl_explore.recipes.configs.common import (
    AtariConfig,
    BonusConfig,
    EncoderConfig,
    GymConfig,
    LabyrinthConfig,
    RunConfig,
)

from trl_explore.envs import Atari, GymVectorEnv, Labyrinth
from trl_explore.modules import ConvEncoder, default_encoder
from trl_explore.runs import Accelerator, RunError, SettingError
from trl_explore.runs.checkpoints import Checkpoints
from trl_explore.runs.compiling import Step
from trl_explore.runs.files import as_path
from trl_explore.runs.resources import choose_device, keep_freed_memory
from trl_explore.runs.weights import warm_start
from trl_explore.transforms import (
    IntrinsicReward,
    LatentWorldModelReward,
    MeanStdNormalizer,
    MixRewards,
)

_LONGEST_EPISODE = 27_000  # Half an hour of Atari.


@contextmanager
def blame(key: str) -> Iterator[None]:
    """Report a part's refusal as a mistake in ``key``."""
    try:
        yield
    except (RunError, ValueError, GymnasiumError, ImportError) as error:
        raise SettingError(f"{key}: {str(error).strip()}") from error


def seed_everything(seed: int) -> None:
    """Our parts take their seeds from torch. A user's env may draw from the other two."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def set_up(cfg: RunConfig) -> Accelerator:
    """Seed the run, and choose its device."""
    seed_everything(cfg.seed)
    keep_freed_memory()
    if cfg.threads is not None:
        torch.set_num_threads(cfg.threads)
    device = choose_device(cfg.device)
    return Accelerator(device, compile=cfg.compile, cuda_graphs=cfg.cuda_graphs, bf16=cfg.bf16)


def make_env(cfg: RunConfig, device: torch.device, *, for_eval: bool = False) -> EnvBase:
    """Return the training env, or one with the evaluation's time limit and number of copies."""
    env = cfg.env
    max_steps = cfg.eval.max_steps if for_eval else env.max_steps
    if isinstance(env, LabyrinthConfig):
        num_envs = min(cfg.eval.episodes, 1024) if for_eval else env.num_envs
        return Labyrinth(env.size, num_envs, max_steps=max_steps or 1000, device=device)
    num_envs = min(cfg.eval.episodes, env.num_envs) if for_eval else env.num_envs
    assert isinstance(env, AtariConfig | GymConfig)
    with blame(f"env.id={env.id}"):
        if isinstance(env, GymConfig):
            return GymVectorEnv.from_id(
                env.id,
                num_envs,
                max_steps=max_steps,
                fallback_max_steps=_LONGEST_EPISODE if for_eval else None,
                render=for_eval,
                device=device,
            )
        games = Atari(
            env.id,
            num_envs,
            episodic_life=env.episodic_life,
            max_steps=max_steps or _LONGEST_EPISODE,
            sticky_actions=env.sticky_actions,
            device=device,
        )
    if env.frame_stack == 1:
        return games
    return games.append_transform(CatFrames(env.frame_stack, dim=-3, in_keys=["observation"]))


def make_bonus(
    cfg: BonusConfig, encoder_cfg: EncoderConfig, env: EnvBase, **options: Any
) -> LatentWorldModelReward | None:
    """Return the bonus that ``bonus=`` names, or None for the control."""
    if cfg.name == "none":
        return None
    spec = env.full_observation_spec_unbatched["observation"]
    with blame("encoder.layers"):
        encoder = default_encoder(spec, encoder_cfg.size, encoder_cfg.layers)
    if cfg.prediction != "real" and (isinstance(encoder, ConvEncoder) or not _is_unit(env)):
        raise SettingError(
            f"bonus.prediction={cfg.prediction} needs a vector of observations between 0 and 1: "
            "use bonus.prediction=real."
        )
    return LatentWorldModelReward.from_env(
        env,
        encoder=encoder,
        input_size=cfg.input_size,
        hidden_size=cfg.hidden_size,
        prediction=cfg.prediction,
        normalizer=MeanStdNormalizer(cfg.momentum),
        scale=cfg.scale,
        clip=cfg.clip,
        **options,
    )


def make_mix(cfg: RunConfig, bonus: IntrinsicReward | None) -> MixRewards:
    """Return what sums the task's reward and the bonus into ``"total_reward"``."""
    streams = ["reward"] if bonus is None else ["reward", bonus.out_key]
    clip = cfg.env.clip_reward
    return MixRewards(streams, clip_streams=None if clip is None else {"reward": clip})


def init_networks(cfg: RunConfig, networks: nn.ModuleDict) -> list[str]:
    """Load the networks that ``init_from`` offers, and return their names.

    Call it before making a loss, which copies its target network from these.
    """
    if cfg.init_from is None or (cfg.resume and Checkpoints(as_path(cfg.resume)).paths()):
        return []
    names = cfg.init_networks
    if names is not None:
        names = [str(name) for name in (names if isinstance(names, list) else [names])]
    with blame(f"init_from={cfg.init_from}"):
        return warm_start(networks, as_path(cfg.init_from), names)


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


def _is_unit(env: EnvBase) -> bool:
    space = env.full_observation_spec["observation"].space
    return not hasattr(space, "low") or bool(space.low.min() >= 0 and space.high.max() <= 1)
