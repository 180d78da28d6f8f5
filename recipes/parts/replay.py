"""The buffer that ``replay.*`` describes."""

from typing import Any, Protocol

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from trl_explore.data import SequenceReplayBuffer
from trl_explore.recipes.configs.shared.envs import EnvConfig
from trl_explore.recipes.configs.shared.replay import StorageConfig
from trl_explore.runs.resources import check_replay_fits
from trl_explore.transforms.keys import action_mask_key


class WithReplay(Protocol):
    """The config of a recipe that has replay."""

    @property
    def env(self) -> EnvConfig: ...

    @property
    def replay(self) -> StorageConfig: ...


def make_replay(
    cfg: WithReplay,
    env: EnvBase,
    example: TensorDictBase | None = None,
    tasks: int = 1,
    **options: Any,
) -> SequenceReplayBuffer:
    """Return a buffer of the size and in the place that ``replay.*`` gives, if it fits there.

    ``example`` is a step of all envs, if it has more keys than the env's.
    With several ``tasks`` it is one task's, and there must be room for them all.
    """
    replay = cfg.replay
    device = torch.device("cpu") if replay.on_cpu or replay.memmap_dir else env.device
    if (mask := action_mask_key(env)) is not None:
        options["observation_keys"] = [*options.get("observation_keys", ["observation"]), mask]
    buffer = SequenceReplayBuffer(
        replay.capacity,
        frame_stack=getattr(cfg.env, "frame_stack", 1),
        device=device,
        memmap_dir=replay.memmap_dir,
        pin_memory=device != env.device,
        prefetch=getattr(replay, "prefetch", 0) or None,
        **options,
    )
    example = env.fake_tensordict() if example is None else example
    needed = tasks * buffer.bytes_needed(example[::tasks])
    check_replay_fits(needed, device, replay.memmap_dir)
    return buffer
