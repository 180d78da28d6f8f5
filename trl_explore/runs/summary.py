"""What a finished run says about itself."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from trl_explore.runs.compile.accelerator import Accelerator
from trl_explore.runs.files import replacing
from trl_explore.runs.folder import FORMAT_VERSION
from trl_explore.runs.progress import as_score, print_result

_PACKAGES = ("trl_explore", "torch", "torchrl", "tensordict", "gymnasium", "ale-py", "numpy")


def write_summary(
    folder: Path, figures: dict[str, Any], accelerator: Accelerator
) -> dict[str, Any]:
    """Write ``summary.json``, print the result, and return the summary."""
    summary = {
        "format_version": FORMAT_VERSION,
        **figures,
        "device": str(accelerator.device),
        "compiled": accelerator.compiles,
        "compiler": accelerator.compiler.name,
        "eager_parts": accelerator.compiler.eager_parts,
        "cuda_graphs": accelerator.cuda_graphs,
        "threads": torch.get_num_threads(),
        "versions": {package: version(package) for package in _PACKAGES},
    }
    with replacing(folder / "summary.json") as file:
        file.write(f"{as_json(summary, indent=2)}\n".encode())
    print_result(
        f"Return {as_score(summary['eval_return_mean'])} and {summary['eval_length_mean']:.1f} "
        f"steps an episode, over {summary['eval_episodes']} fresh episodes.",
        "{frames:,} frames and {updates:,} updates in {wall_seconds:.0f} s, of which "
        "{compile_seconds:.0f} s compiling.".format(**summary),
        *result_details(summary),
        *_measures(summary),
        f"Files are in {folder}",
    )
    return summary


def _measures(summary: dict[str, Any]) -> list[str]:
    lines = {
        "solved_frames": "It reached eval.stop_at={stop_at:g} after {solved_frames:,} frames.",
        "best_frames": "The best weights (frame {best_frames:,}) return {best_return_mean:z.4g}.",
        "rooms_visited": "Training visited {rooms_visited} rooms.",
    }
    return [line.format(**summary) for key, line in lines.items() if key in summary]


def as_json(figures: Any, indent: int | None = None) -> str:
    """NaN and infinity are no JSON, so they become null."""
    return json.dumps(json.loads(json.dumps(figures), parse_constant=lambda _: None), indent=indent)


def result_details(figures: dict[str, Any]) -> list[str]:
    """Return a line for each task's return, or else for the discounted return, if there is one."""
    discounted = "eval_discounted_return_"
    names = [key.removeprefix("eval_return_") for key in figures if key.startswith("eval_return_")]
    lines = [
        f"{name}: return {as_score(figures[f'eval_return_{name}'])}"
        + (
            f", discounted {as_score(figures[discounted + name])}."
            if discounted + name in figures
            else "."
        )
        for name in names
        if name not in ("mean", "std")
    ]
    if not lines and f"{discounted}mean" in figures:
        lines = [f"Discounted return {figures[f'{discounted}mean']:.4g}."]
    if "eval_crafter_score" in figures:
        lines.append(f"Its achievements give a score of {figures['eval_crafter_score']:.1f}%.")
    if "eval_success" in figures:
        lines.append(f"It succeeds in {figures['eval_success']:.0%} of those episodes.")
    return lines
