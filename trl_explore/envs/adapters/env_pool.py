"""Making one of EnvPool's batches of simulators."""

from typing import Any

import numpy as np
import torch


def make_pool(task: str, num_envs: int, seed: int | None, **options: Any) -> Any:
    """Seed each env apart. Given one number, EnvPool would share envs between nearby seeds."""
    import envpool

    seed = int(torch.randint(2**62, ())) if seed is None else seed
    seeds = (np.random.SeedSequence(seed).generate_state(num_envs) >> 1).tolist()
    return envpool.make_gymnasium(task, num_envs=num_envs, seed=seeds, **options)
