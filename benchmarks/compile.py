"""Time a loss, a bonus or a policy eagerly, and in each of torch.compile's modes.

  python benchmarks/compile.py rnd lwm R2D2Loss my_module:MyBonus
  python benchmarks/compile.py icm --observation 4 84 84 --steps 8 --out new.json --against old.json

Your own part is a subclass of IntrinsicReward or EncoderLoss, or else a function that takes a
benchmarks.parts.Size and returns a module with a TensorDict to call it on.

A call is the forward pass, and the backward pass of any outputs named `loss*`. The columns are:
  speed-up     the median eager call over the median compiled one, which alternate in one process
  compile s    the first call, in a new process with an empty cache
  breaks       the graph breaks in the first call
  recompiles   the graphs that later batches of the same shape needed
  peak MB      the most that a call allocates at once, or on CUDA all that torch has reserved
  difference   the largest error in an output or gradient, over that tensor's size if it exceeds 1
"""

import argparse
import difflib
import functools
import json
import re
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import parts, records
from benchmarks.compile_trial import in_a_new_process
from benchmarks.parts import PARTS, Part, Size
from trl_explore.objectives import EncoderLoss
from trl_explore.recipes.common.classes import import_named, in_one_line, is_class_name
from trl_explore.runs import SettingError
from trl_explore.transforms import IntrinsicReward

MODES = ("default", "reduce-overhead", "max-autotune-no-cudagraphs", "max-autotune")
# The two others differ from these only in their CUDA graphs.
_MODES_ON_A_CPU = ("default", "max-autotune")
_COLUMNS = {
    "ms": "ms",
    "speed_up": "speed-up",
    "compile_seconds": "compile s",
    "graph_breaks": "breaks",
    "recompiles": "recompiles",
    "peak_mb": "peak MB",
    "difference": "difference",
}


def maker_of(name: str) -> Callable[[Size], Part]:
    """Return what builds the part that a user named."""
    if name in PARTS:
        return PARTS[name]
    if not is_class_name(name):
        close = difflib.get_close_matches(name, PARTS, 1)
        hint = f"Did you mean {close[0]}?" if close else "--help lists ours."
        raise SettingError(f"There is no part {name}. {hint} Write your own as module:Name.")
    module, _, attribute = name.partition(":")
    with in_one_line(f"{name} cannot be imported"):
        found = getattr(import_named(module), attribute, None)
    if not callable(found):
        raise SettingError(f"{module} has no class or function named {attribute}.")
    if not isinstance(found, type):
        return found
    if issubclass(found, IntrinsicReward):
        return functools.partial(parts.bonus, found)
    if issubclass(found, EncoderLoss):
        return functools.partial(parts.encoder_loss, found)
    raise SettingError(
        f"{name} is neither an IntrinsicReward nor an EncoderLoss, so its arguments are not known. "
        "Name a function that takes a Size, and returns the module and a TensorDict for it."
    )


def _made(name: str, size: Size) -> Part:
    match maker_of(name)(size):
        case (torch.nn.Module() as part, TensorDictBase() as batch):
            return part, batch
    raise SettingError(f"{name} must return two things: a module, and a TensorDict to call it on.")


def line(mode: str, figures: dict[str, Any], earlier: dict[str, Any] | None) -> str:
    """Return a row of the table. Its last cell compares it with the ``earlier`` figures."""
    if "error" in figures:
        return f"  {mode:<27} failed: {figures['error']}"
    formats = {"speed_up": "{:.2f}x", "difference": "{:.0e}", "ms": "{:.3f}"}
    formats |= dict.fromkeys(("compile_seconds", "peak_mb"), "{:.1f}")
    cells = [formats.get(x, "{}").format(figures[x]) if x in figures else "" for x in _COLUMNS]
    if earlier and "ms" in earlier:
        cells.append(f"{earlier['ms'] / figures['ms']:.2f}x")
    return f"  {mode:<27}" + "".join(f"{cell:>12}" for cell in cells)


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", help=f"module:Name, or any of {', '.join(PARTS)}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--modes", nargs="+", choices=MODES, help="by default, all that differ")
    sizes = {"envs": "rows in a batch", "steps": "steps in a row", "width": "the layers' width"}
    for name, meaning in sizes.items():
        parser.add_argument(f"--{name}", type=_positive, default=getattr(Size, name), help=meaning)
    meaning = "an observation's shape; C H W is an image"
    parser.add_argument(
        "--observation", nargs="+", type=_positive, default=Size.observation, help=meaning
    )
    parser.add_argument("--out", type=Path, help="the JSON file; by default a new one in runs/")
    parser.add_argument("--against", type=Path, help="an earlier JSON file, to compare times with")
    return parser


def _earlier_results(path: Path, size: Size) -> dict[str, Any]:
    with in_one_line(f"--against {path} cannot be read"):
        saved = json.loads(path.read_bytes())
        sizes, version, results = saved["size"], saved["machine"]["torch"], saved["parts"]
    if sizes != json.loads(json.dumps(asdict(size))):
        raise SettingError(f"{path} was measured at another size, {sizes}.")
    print(f"The last column is the speed-up over {path}, which is from torch {version}.")
    return results


def main(arguments: list[str] | None = None) -> None:
    options = (parser := _parser()).parse_args(arguments)
    size = Size(options.envs, options.steps, options.width, (*options.observation,), options.device)
    out = options.out or Path("runs", "compile", time.strftime("%Y-%m-%d_%H-%M-%S.json"))
    try:
        with in_one_line(f"--device {size.device}"):
            is_on_a_cpu = torch.zeros(1, device=size.device).is_cpu
        earlier = _earlier_results(options.against, size) if options.against else {}
        for name in options.parts:
            with in_one_line(f"{name} cannot be built at this size"):
                _made(name, size)
        with in_one_line(f"{out} cannot be written"):
            out.parent.mkdir(parents=True, exist_ok=True)
            out.open("a").close()
    except SettingError as error:
        # The place of a fault is worth giving only if it is in the user's own file.
        parser.exit(2, re.sub(rf" \({re.escape(__file__)}, line \d+\)", "", f"{error}\n"))
    modes = options.modes or (_MODES_ON_A_CPU if is_on_a_cpu else MODES)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {size}")
    if is_on_a_cpu and not options.modes:
        print("The two other modes only add or drop CUDA graphs, so they are left out on a CPU.")
    machine = records.machine() | {"threads": torch.get_num_threads()}
    results: dict[str, dict[str, Any]] = {}
    for name in options.parts:
        print(f"\n{name:<29}" + "".join(f"{title:>12}" for title in _COLUMNS.values()), flush=True)
        own = results[name] = {}
        for mode in modes:
            for row, figures in in_a_new_process(
                functools.partial(_made, name, size), mode
            ).items():
                if own.setdefault(row, figures) is figures:
                    print(line(row, figures, earlier.get(name, {}).get(row)), flush=True)
            document = {"machine": machine, "size": asdict(size), "parts": results}
            out.write_text(json.dumps(document, indent=1) + "\n")
    print(f"\nWrote {out}")
    if any("error" in figures for own in results.values() for figures in own.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
