"""Bringing what earlier releases stored to the layout that today's code reads."""

import pickle
import pickletools
from typing import Any

import torch
from torch import Tensor

# The modules and classes that pickles of simulators name, and what they are called now.
_MOVED_MODULES = {
    "ElapsedAsFloat": "gymnasium.Wrapper",  # As its module reaches it. It has no work left.
    "trl_explore.envs.adapters.gym_positions": "trl_explore.envs.adapters.gym_families",
    "trl_explore.envs.gym_spaces": "trl_explore.envs.adapters.gym_spaces",
    "trl_explore.envs.mujoco": "trl_explore.envs.adapters.mujoco",
}


def gather_measures(states: dict[str, Any]) -> None:
    """Give the run's state its ``"measures"``, which were saved in three places or not at all."""
    run = states["run"]
    if "measures" in run:
        return
    nothing_seen = {
        "info": {"open": {}, "unrated": 0},
        "watch": {"peaks": {}, "streaks": {}, "warnings": []},
        "unseen": [],
    }
    never_scored: Any = {"at": 0, "last": None, "best": None, "best_at": 0, "best_weights": {}}
    parts = run.pop("observer", nothing_seen)
    parts["evaluations"] = run.pop("evaluations", never_scored)
    run["measures"] = {"parts": parts, "unseen": parts.pop("unseen")}
    if "metrics" in states:
        states["metrics"].setdefault("largest_return", 0.0)
        figures = states["metrics"]["figures"]
        of_info = [name for name in figures if name == "success" or name.startswith("info_")]
        parts["info"]["ended"] = {name: figures.pop(name).tolist() for name in of_info}


def with_current_modules(state: Any) -> Any:
    """Return a collector's state in which each pickle of simulators names today's modules."""
    if isinstance(state, list):
        return [with_current_modules(part) for part in state]
    if not isinstance(state, dict):
        return state
    return {
        key: _renamed(part) if key == "pickle" else with_current_modules(part)
        for key, part in state.items()
    }


def _renamed(data: Tensor) -> Tensor:
    """Rewrite a pickle's module names opcode by opcode, without loading it."""
    old, new = data.numpy().tobytes(), bytearray()
    opcodes = list(pickletools.genops(old))
    ends = [start for _, _, start in opcodes[1:]] + [len(old)]
    for (opcode, value, start), end in zip(opcodes, ends, strict=True):
        if opcode.name == "SHORT_BINUNICODE" and value in _MOVED_MODULES:
            name = _MOVED_MODULES[value].encode()
            new += pickle.SHORT_BINUNICODE + bytes([len(name)]) + name
        elif opcode.name != "FRAME":  # Frames are optional, and their lengths would be wrong.
            new += old[start:end]
    return torch.frombuffer(new, dtype=torch.uint8)
