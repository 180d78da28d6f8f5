"""The machine's devices, threads, memory and processes."""

import ctypes
import gc
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from tqdm import tqdm

from trl_explore.runs.errors import SettingError
from trl_explore.runs.files import as_path
from trl_explore.runs.progress import say


def choose_device(name: str, *, slower_on_a_gpu: str | None = None) -> torch.device:
    """Return the device that ``device=`` names.

    ``"auto"`` is CUDA where torch can use it, unless ``slower_on_a_gpu`` gives a reason not to. If
    that leaves an NVIDIA GPU unused, it says why.
    """
    if name == "auto":
        return _best_device(slower_on_a_gpu)
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise SettingError(f"device={name} is not supported: use auto, cpu, cuda or cuda:N.")
    if device.type == "cpu":
        return torch.device("cpu")
    if problem := _problem_with_gpu(device.index or 0):
        raise SettingError(
            f"device={name} names a GPU that torch cannot see or use: {problem}. Or use device=cpu."
        )
    return _on_gpu(device.index or 0)


def allow_tf32(allowed: bool) -> None:
    """Set whether CUDA's float32 products and convolutions may round their inputs to 10 bits."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def _best_device(slower_on_a_gpu: str | None) -> torch.device:
    if slower_on_a_gpu:
        if torch.cuda.is_available():
            say(f"Using the CPU, since {slower_on_a_gpu}. Set device=cuda to use the GPU anyway.")
    elif (problem := _problem_with_gpu(0)) is None:
        return _on_gpu(0)
    elif torch.cuda.is_available() or _has_nvidia_gpu():
        say(f"Using the CPU, although this machine has an NVIDIA GPU: {problem}.")
    return torch.device("cpu")


def _on_gpu(index: int) -> torch.device:
    torch.cuda.set_device(device := torch.device("cuda", index))
    return device


def _problem_with_gpu(index: int) -> str | None:
    advice = "install a torch build for this GPU and its driver, as pytorch.org/get-started shows"
    if not torch.cuda.is_available():
        if not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} is built without CUDA, so {advice}"
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
            return f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU"
    elif index >= (count := torch.cuda.device_count()):
        return f"torch sees {count}, numbered from 0"
    try:
        # An old driver fails to start, and a GPU that this build has dropped fails at a kernel.
        torch.ones(1, device=torch.device("cuda", index)).item()
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[0].rstrip(".")
        return f'torch {torch.__version__} reports "{reason}", so {advice}'
    return None


def _has_nvidia_gpu() -> bool:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return False
    # It fails in this way when the driver was updated without a reboot.
    return b"GPU 0" in listing.stdout or b"mismatch" in listing.stdout


@contextmanager
def one_thread() -> Iterator[None]:
    if (threads := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def keep_freed_memory() -> None:
    """Ask glibc to reuse freed memory instead of returning it to the system.

    By default each large temporary tensor is mapped afresh and faults in page by page, which can
    cost more than the arithmetic done on it. This applies to the whole process.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # From malloc.h.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def release_earlier_runs() -> None:
    """Free what a sweep's earlier runs have left in this process.

    Their graphs and buffers sit in reference cycles, which Python frees when it chooses to, and
    torch keeps a GPU's freed memory to itself.
    """
    torch.compiler.reset()  # Their graphs would also count towards the recompile limit.
    gc.collect()
    torch.cuda.empty_cache()


def family_of(pid: int) -> list[psutil.Process]:
    """Return a process and all that descend from it, or nothing if it has ended."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def check_replay_fits(needed: int, device: torch.device, memmap_dir: str | None) -> None:
    """Refuse a buffer of ``needed`` bytes now, since its pages are only claimed as it fills."""
    if memmap_dir is not None:
        folder = as_path(memmap_dir).absolute()
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise SettingError(
                f"replay.memmap_dir={memmap_dir} is not a writable folder: choose one."
            )
        free, place = shutil.disk_usage(existing).free, f"on the disk of {memmap_dir}"
        remedy = "move replay.memmap_dir"
    elif device.type == "cuda":
        free, place = torch.cuda.mem_get_info(device)[0], "on the GPU"
        remedy = "set replay.on_cpu=true"
    else:
        free, place = _free_memory(), "in memory"
        remedy = "set replay.memmap_dir to a folder on a large disk"
    if needed > free:
        raise SettingError(
            f"replay.capacity needs {as_bytes(needed)}, but {as_bytes(max(free, 0))} is free "
            f"{place}: lower it, or {remedy}."
        )


def as_bytes(count: int) -> str:
    """Return a size such as ``12.3MB``."""
    return tqdm.format_sizeof(count, "B")


def _free_memory() -> int:
    """The machine's available memory, or less in a container or a Slurm job with its own limit."""
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(x - used for x in _memory_limits())])


def _memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the limit of each cgroup that holds this process, in either version of cgroups."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, own = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            for group in (Path(own), *Path(own).parents):
                file = root / "sys/fs/cgroup" / controller / group.relative_to("/") / name
                if file.exists() and (limit := file.read_text().strip()).isdigit():
                    yield int(limit)


def total_memory(device: torch.device) -> int:
    """Return the bytes of main memory, and of the device's if that is a GPU."""
    on_a_gpu = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else 0
    return psutil.virtual_memory().total + on_a_gpu
