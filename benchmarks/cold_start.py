"""The default R2D2 run from empty caches, as a new user's first. Run it on an idle machine.

python benchmarks/cold_start.py [key=value ...]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records
from benchmarks.racing import CACHES


def first_run(*overrides: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        run, start = Path(folder, "run"), time.perf_counter()
        recipe = [sys.executable, "-m", "trl_explore.recipes.r2d2_curiosity", f"out='{run}'"]
        caches = dict.fromkeys(CACHES, folder)
        subprocess.run([*recipe, *overrides], env=os.environ | caches, check=True)
        seconds = time.perf_counter() - start
        return {"seconds": seconds, "summary": json.loads((run / "summary.json").read_text())}


def main() -> None:
    modes = {"compiled": [], "torch.compile": ["compiler=torch"], "eager": ["compile=false"]}
    runs = {name: first_run(*keys, *sys.argv[1:]) for name, keys in modes.items()}
    device = runs["eager"]["summary"]["device"]
    records.save(f"speed_{device}/cold_start", {"overrides": sys.argv[1:], "runs": runs})


if __name__ == "__main__":
    main()
