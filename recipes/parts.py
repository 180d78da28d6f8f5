"""What any recipe makes from the shared keys: its set-up, env and collector."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium.error import Error as GymnasiumError
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import EnvBase

from trl_explore.data import SequenceReplayBuffer
from trl_explore.modules import ConvEncoder
from trl_explore.recipes.configs.common import RunConfig
from trl_explore.runs import Accelerator, RunError, SettingError, say
from trl_explore.runs.checkpoints import Checkpoints
from trl_explore.runs.devices import allow_tf32, choose_device
from trl_explore.runs.files import as_path
from trl_explore.runs.resources import check_replay_fits, keep_freed_memory
from trl_explore.runs.weights import warm_start

Networks: TypeAlias = Any  # An nn.ModuleDict, whose entries each have a class of their own.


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
    """Seed the run, and choose its device and its compiler."""
    seed_everything(cfg.seed)
    keep_freed_memory()
    if cfg.threads is not None:
        torch.set_num_threads(cfg.threads)
    device = choose_device(cfg.device, slower_on_a_gpu=cfg.SLOWER_ON_A_GPU)
    if device.type == "cuda":
        allow_tf32(cfg.tf32)
    if cfg.compiler != "auto" and not cfg.compile:
        say(f"compiler={cfg.compiler} has no effect, since compile=false. Add compile=true.")
    accelerator = Accelerator(
        device,
        compile=cfg.compile,
        compiler=cfg.compiler,
        cuda_graphs=cfg.cuda_graphs,
        bf16=cfg.bf16,
        warm_up=True,
    )
    if accelerator.cuda_graphs and (
        prefetch := getattr(getattr(cfg, "replay", None), "prefetch", 0)
    ):
        raise SettingError(
            f"replay.prefetch={prefetch} cannot be used with CUDA graphs, since a thread that "
            "calls CUDA during a capture breaks it: set replay.prefetch=0, or cuda_graphs=false."
        )
    return accelerator


def random_policy(env: EnvBase) -> TensorDictModule:
    return TensorDictModule(env.action_spec.rand, in_keys=[], out_keys=["action"])


def random_play(env: EnvBase) -> TensorDictBase:
    """Return enough steps to take the mean and spread of observations from."""
    return env.rollout(math.ceil(1024 / env.batch_size[0]), break_when_any_done=False)


def standardize_on_random_play(encoder: nn.Module, env: EnvBase) -> None:
    encoder = getattr(encoder, "trunk", encoder)
    if isinstance(encoder, ConvEncoder):
        encoder.standardize_on(random_play(env)["observation"])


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
        pin_memory=device != env.device,
        prefetch=getattr(replay, "prefetch", 0) or None,
        **options,
    )
    example = env.fake_tensordict() if example is None else example
    needed = tasks * buffer.bytes_needed(example[::tasks])
    check_replay_fits(needed, device, replay.memmap_dir)
    return buffer
