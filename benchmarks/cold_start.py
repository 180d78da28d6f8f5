"""The default R2D2 run from empty caches, as a new user's first. Run it alone on the machine.

python benchmarks/cold_start.py [key=value ...]

It writes one results file for each torch version and compiler.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled headers under TMPDIR, wherever its cache is.
        caches = dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME"), folder)
        run, start = Path(folder, "run"), time.perf_counter()
        recipe = [sys.executable, "-m", "trl_explore.recipes.r2d2_curiosity", f"out='{run}'"]
        subprocess.run([*recipe, *sys.argv[1:]], env=os.environ | caches, check=True)
        seconds = time.perf_counter() - start
        summary = json.loads((run / "summary.json").read_text())
    version = summary["versions"]["torch"].rsplit(".", 1)[0]
    figures = {"overrides": sys.argv[1:], "seconds": seconds, "summary": summary}
    records.save(f"cold_start/torch_{version}_{summary['compiler']}", figures)


if __name__ == "__main__":
    main()
