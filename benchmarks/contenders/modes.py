"""Race one recipe's modes briefly. Arguments: device, the file to write, recipe, overrides."""

import json
import sys
from pathlib import Path

from benchmarks.everything import RECIPES
from benchmarks.racing import our_modes, race


def main() -> None:
    device, file, recipe, *overrides = sys.argv[1:]
    turns, keys = RECIPES[recipe]
    modes = our_modes(turns, device, recipe, [*keys.split(), *overrides])
    modes.pop("torch.compile", None)  # A CPU's extra row.
    figures = race(modes, bursts=3, at_once=len(modes))
    times = {name: round(x["ms"]["turn"], 2) for name, x in figures.items()}
    Path(file).write_text(json.dumps({"ms_per_iteration": times}))


if __name__ == "__main__":
    main()
