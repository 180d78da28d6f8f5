"""The memory and time that one checkpoint of a million Atari frames takes."""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

from trl_explore.data import SequenceReplayBuffer
from trl_explore.envs import Atari
from trl_explore.runs.checkpoints import Checkpoints


def measure(device: str) -> dict[str, Any]:
    """One checkpoint of a million 84x84 frames, in its own process since a peak never falls."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_save_a_full_buffer, (device,))


def _save_a_full_buffer(device: str) -> dict[str, Any]:
    steps = Atari("Freeway", num_envs=4, device=device).rollout(500)
    steps["next", "done"][:, -1] = True  # So that the same steps can follow again.
    buffer = SequenceReplayBuffer(10**6, burn_in=40, unroll=80, device=device)
    while buffer.write_count < 10**6:
        buffer.extend(steps)
    with tempfile.TemporaryDirectory() as folder:
        before, start = _peak_bytes(), time.perf_counter()
        Checkpoints(Path(folder)).save({"replay": buffer}, buffer.write_count, keep=1)
        return {
            "seconds": time.perf_counter() - start,
            "file": sum(file.stat().st_size for file in Path(folder).rglob("*.pt")),
            "peak_before": before,
            "peak_after": _peak_bytes(),
        }


def _peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
