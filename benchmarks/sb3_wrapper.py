"""Stable-Baselines3's PPO with and without `VecBonus`, as `examples/sb3_ppo.py` runs it.

python benchmarks/sb3_wrapper.py --seed 3 4 5
"""

import argparse
import runpy
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, nargs="+", default=[3, 4, 5])
    train = runpy.run_path(str(records.ROOT / "examples" / "sb3_ppo.py"))["main"]
    for seed in parser.parse_args().seed:
        returns = {bonus: train(bonus=bonus, seed=seed) for bonus in ("rnd", "none")}
        records.save(f"learning/sb3_wrapper_seed{seed}", returns)


if __name__ == "__main__":
    main()
