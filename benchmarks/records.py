"""The result files, from which `benchmarks/tables.py` writes the tables in the docs."""

import json
import os
import platform
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"


def machine() -> dict[str, Any]:
    processor, info = platform.processor(), Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            processor = line.split(":")[1].strip()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return {"cpu": processor, "cores": os.cpu_count(), "gpu": gpu, "torch": torch.__version__}


def save(name: str, figures: dict[str, Any]) -> None:
    """Write ``results/<name>.json``, to five significant digits."""
    text = json.dumps({"machine": machine(), **figures})
    rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.5g}"))
    path = RESULTS / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(rounded, indent=1) + "\n")


def load(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())


def markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)
