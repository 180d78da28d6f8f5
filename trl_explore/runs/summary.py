"""What a finished run says about itself."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from trl_explore.runs.compiling import Accelerator
from trl_explore.runs.files import replacing
from trl_explore.runs.folder import FORMAT_VERSION

_PACKAGES = ("trl_explore", "torch", "torchrl", "tensordict", "gymnasium", "ale-py", "numpy")


def write_summary(folder: Path, figures: dict[str, Any], fast: Accelerator) -> dict[str, Any]:
    """Write ``summary.json``, print the result, and return the summary."""
    summary = {
        "format_version": FORMAT_VERSION,
        **figures,
        "device": str(fast.device),
        "compiled": fast.compiles,
        "threads": torch.get_num_threads(),
        "versions": {package: version(package) for package in _PACKAGES},
    }
    with replacing(folder / "summary.json") as file:
        file.write(f"{json.dumps(summary, indent=2)}\n".encode())
    print(
        "Return {eval_return_mean:.1f} and {eval_length_mean:.1f} steps an episode, over "
        "{eval_episodes} fresh episodes.\n{frames:,} frames and {updates:,} updates in "
        "{wall_seconds:.0f} s, of which {compile_seconds:.0f} s compiling.".format(**summary)
    )
    print(f"Files are in {folder}")
    return summary
