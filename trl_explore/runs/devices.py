"""Choosing the device, and saying why a GPU is left unused."""

import os
import subprocess

import torch

from trl_explore.runs.errors import SettingError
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
