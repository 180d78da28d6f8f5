"""Write the tables and the plot of `docs/results.md` from the result files.

python benchmarks/tables.py
"""

import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records

TITLES = {
    "labyrinth": "4x4 labyrinth",
    "labyrinth_long": "4x4 labyrinth, longer",
    "labyrinth_5x5": "5x5 labyrinth",
    "freeway": "Freeway",
    "cartpole": "CartPole",
}


def markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)


def _race(name: str, device: str) -> str:
    result = records.load(f"speed_{device}/{name}")
    contenders = result["contenders"]
    best = contenders.get("graphed", contenders["compiled"])["ms"]["turn"]
    rows = []
    for label, figures in contenders.items():
        ms = figures["ms"]
        if "collect" in ms:
            ms["env"] = ms["collect"] - ms["policy"] - ms["bonus"]
        stages = ("turn", "env", "policy", "bonus", "replay", "update")
        rows.append(
            [
                f"ours, {label}" if "collect" in ms else label.replace(" ", ", "),
                f"{1e3 * result['frames_per_turn'] / ms['turn']:,.0f}",
                f"{ms['turn'] / best:.2f}x",
                *(f"{ms[stage]:.1f}" if stage in ms else "" for stage in stages),
                f"{figures['compile_seconds']:.0f}" if figures.get("compile_seconds") else "",
                f"{figures['peak_mb']:,.0f}",
            ]
        )
    header = ["", "frames/s", "time", "ms a turn", "env", "policy", "bonus", "replay", "update"]
    return markdown([*header, "compile s", "peak MB"], rows)


def labyrinth(device: str = "cpu") -> str:
    return _race("labyrinth", device)


def atari(device: str = "cpu") -> str:
    return _race("atari", device)


def scan(device: str = "cpu") -> str:
    result = records.load(f"speed_{device}/scan")
    ms, compiled = result["ms"], f"compiled in {result['compile_seconds']:.0f} s"
    names = {"nn.GRU": "`nn.GRU`", "eager": "ours, eager", "compiled": f"ours, {compiled}"}
    rows = [[names[key], f"{ms[key]:.1f}", f"{ms['nn.GRU'] / ms[key]:.2f}x"] for key in ms]
    return markdown(["", "ms", "speed"], rows)


def replay(device: str = "cpu") -> str:
    ms = records.load(f"speed_{device}/replay")["ms"]
    rows = [[size, f"{ms[size]:.2f}", f"{ms[size] / ms['1e5']:.2f}x"] for size in ms]
    return markdown(["steps stored", "ms", "time"], rows)


def saving(device: str = "cpu") -> str:
    result = records.load(f"speed_{device}/saving")
    sizes = [f"{result[key] / 1e9:.2f}" for key in ("file", "peak_before", "peak_after")]
    header = ["GB written", "peak GB before", "peak GB after", "seconds"]
    return markdown(header, [[*sizes, f"{result['seconds']:.0f}"]])


def _runs(name: str) -> list[dict[str, Any]]:
    files = sorted((records.RESULTS / "learning").glob(f"{name}_seed*.json"))
    return [records.load(f"learning/{file.stem}") for file in files]


def learning() -> str:
    rows = []
    for name, title in TITLES.items():
        if not (runs := _runs(name)):
            continue
        figure = "eval_length_mean" if name.startswith("labyrinth") else "eval_return_mean"
        scores = [
            ", ".join(f"{run['summary'][figure]:.1f}" for run in group) or "not run"
            for group in (runs, _runs(f"{name}_control"))
        ]
        times = [
            f"{run['process_seconds'] / 60:.1f} min ({run['summary']['compile_seconds']:.0f} s)"
            for run in runs
            if run["process_seconds"]
        ]
        rows.append(
            [
                title,
                " ".join(f"`{override}`" for override in runs[0]["overrides"]) or "none",
                f"{runs[0]['summary']['frames'] / 1e6:.2f}M",
                ", ".join(str(run["seed"]) for run in runs),
                *scores,
                ", ".join(times) or "not timed",
            ]
        )
    header = ["task", "overrides", "frames", "seeds", "with the bonus", "`bonus=none`"]
    return markdown([*header, "time (compiling)"], rows)


def plot(path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in ("labyrinth", "labyrinth_5x5", "freeway") if _runs(name)]
    figure = Figure(figsize=(3.6 * len(names), 2.9), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for suffix, label, colour in (
            ("", "with the bonus", "C0"),
            ("_control", "bonus=none", "C1"),
        ):
            for place, run in enumerate(_runs(name + suffix)):
                curve = run["training_return"]
                frames = [int(frames) / 1e6 for frames in curve]
                axes.plot(frames, list(curve.values()), colour, label=None if place else label)
        axes.set(title=TITLES[name], xlabel="million frames")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("return in training")
    figure.axes[0].legend()
    figure.savefig(path, dpi=110)


def filled(text: str) -> str:
    """Return ``text`` with each ``<!-- table: NAME -->`` block rewritten from the results."""
    makers: list[Callable[[], str]] = [learning, labyrinth, atari, scan, replay, saving]
    for make in makers:
        opening = f"<!-- table: {make.__name__} -->"
        text = re.sub(rf"{opening}\n(\|.*\n)*", f"{opening}\n{make()}\n", text)
    return text


if __name__ == "__main__":
    page = records.ROOT / "docs" / "results.md"
    page.write_text(filled(page.read_text()))
    plot(page.with_name("learning.png"))
