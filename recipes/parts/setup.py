"""A run's seeds, threads, device and compiler."""

import random

import numpy as np
import torch

from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.recipes.configs.shared.sizes import check_sizes
from trl_explore.runs import Accelerator, SettingError, say
from trl_explore.runs.resources import allow_tf32, choose_device, keep_freed_memory


def seed_everything(seed: int) -> None:
    """Our parts take their seeds from torch. A user's env may sample from the other two."""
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
    check_sizes(cfg, device)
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
