"""Bringing stored runs of formats 1 and 2 to format 3. No other code knows of those two.

Both say ``format_version: 1``, and a config of format 2 has a ``compiler`` key. A key that an old
config lacks takes its default, so whoever changes a default must give the old one here.
"""

import pickle
import pickletools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trl_explore.runs.errors import RunError

# The modules and classes that pickles of simulators name, and what they are called now.
_MOVED_MODULES = {
    "ElapsedAsFloat": "gymnasium.Wrapper",  # As its module reaches it. It has no work left.
    "trl_explore.envs.adapters.gym_positions": "trl_explore.envs.adapters.gym_families",
    "trl_explore.envs.gym_spaces": "trl_explore.envs.adapters.gym_spaces",
    "trl_explore.envs.mujoco": "trl_explore.envs.adapters.mujoco",
}


# What held for a run whose config lacks the key: by section, and by `env.name`.
_OLD_VALUES: dict[str, dict[str, Any]] = {
    "eval": {"stop_at": None},
    "bonus": {"standardize_all": False, "tiles": 0, "pairs": 0, "find_context": False}
    | {"first_cost_weight": 1.0, "fade_steps": 0.0},
}
_AS_IT_IS = {"action_mask": None, "learning_wrappers": True, "rescale_actions": False}
_AS_IT_IS |= {"normalize_observations": False, "normalize_rewards": False, "exact_integers": False}
_OLD_ENV_VALUES: dict[str, dict[str, Any]] = {
    "gym": _AS_IT_IS | {"flatten": True},
    "torchrl": _AS_IT_IS,
    "minigrid": {"backend": "envpool"},
}
_OLD_RECIPE_VALUES: dict[str, dict[str, dict[str, Any]]] = {
    "ppo_bonus": {
        "network": {"presence": False, "layer_norm": False, "local_contrast": False},
        "learner": {"advantage_floor": 0.0, "barrier_coeff": 0.0, "max_std": None},
    },
    "latent_ode": {"policy": {"layer_norm": False}},
    "latent_ode_mpc": {"policy": {"layer_norm": False}},
}
# Format 1 has no mark at its end, but each recipe wrote these sections last.
_LAST_SECTIONS = {"r2d2_curiosity": "encoder", "ppo_bonus": "encoder", "dqn": "learner"}
_LAST_SECTIONS |= {"curl_dqn": "augment", "multitask_dqn": "score", "representations": "probe"}
_LAST_SECTIONS |= {"latent_ode": "imagine", "latent_ode_mpc": "planner"}
_LAST_SECTIONS |= {"curious_dreamer": "explore"}


def upgrade_config(config: dict[str, Any], path: Path) -> None:
    """Change the contents of an old ``config.yaml`` in place."""
    recipe, text = config["recipe"], path.read_bytes()
    lacks_its_end = b"# The config of a run." in text and b"# The end of the config." not in text
    if lacks_its_end or not isinstance(config.get(_LAST_SECTIONS.get(recipe, "env")), dict):
        raise RunError(f"{path} was cut short: it lacks its last lines.")
    old = _OLD_VALUES | _OLD_RECIPE_VALUES.get(recipe, {})
    old["env"] = _OLD_ENV_VALUES.get(config["env"]["name"], {})
    for section in old.keys() & config.keys():
        config[section] = old[section] | config[section]
    if "max_shift" in (encoder := config.get("encoder", {})):
        _drop_unused_augmentation(encoder)
        if encoder.get("name") in ("auto", "wmse"):
            config["encoder"] = {"ridge": 1e-4, "may_collapse": True} | encoder
    config |= {"script": None, "code": {}}


def _drop_unused_augmentation(encoder: dict[str, Any]) -> None:
    """Every method's config had these keys, and only some methods read them."""
    name = encoder.get("name")
    if name != "curl":
        encoder["intensity"] = None
    if name not in ("auto", "wmse"):
        encoder["colour_jitter"] = 0.0
    if name not in ("auto", "wmse", "curl"):
        encoder["max_shift"] = None


def upgrade_checkpoint(states: dict[str, Any]) -> None:
    """Change the parts of an old checkpoint in place."""
    states["run"] = {"stages": {}, "stage_steps": 0, "warming_up": False} | states["run"]
    states.setdefault("loaded", {"names": []})
    states.setdefault("episodic_memory", {})
    _gather_measures(states)
    if "collector" in states:
        states["collector"] = _with_current_snapshots(states["collector"])


def _gather_measures(states: dict[str, Any]) -> None:
    """Give the run's state its ``"measures"``, which were saved in three places or not at all."""
    run = states["run"]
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


def _with_current_snapshots(state: Any) -> Any:
    """Return a collector's state with each env's snapshot as the env now takes it."""
    if isinstance(state, list):
        return [_with_current_snapshots(part) for part in state]
    if not isinstance(state, dict):
        return state
    if isinstance(state.get("transforms"), dict):  # `CatFrames` kept a copy of the stack.
        kept = {key: x for key, x in state["transforms"].items() if "_cat_buffers" not in key}
        state = state | {"transforms": kept}
    return {
        key: _current_snapshot(part) if key == "simulators" else _with_current_snapshots(part)
        for key, part in state.items()
    }


def _current_snapshot(saved: dict[str, Any] | None) -> dict[str, Any] | None:
    if saved is None:
        return None
    if "tasks" in saved:
        return {"tasks": [_current_snapshot(part) for part in saved["tasks"]]}
    if "pickle" in saved:  # Format 1 lacks each copy's episode and step, which only messages use.
        nowhere = torch.zeros(2, 1, dtype=torch.long)
        return {"place": nowhere} | saved | {"pickle": _renamed(saved["pickle"])}
    if "mazes" in saved or "rooms" in saved or "paddle" in saved.get("states", ()):
        # The state of a task's first supply of random items lay at the top, beside the others.
        first = {"generator": saved["generator"], "spares": saved.get("spares", [])}
        others = saved.keys() & {"colours", "first_noise", "noise", "wandering"}
        supplies = {"mazes" if "mazes" in saved else "starts": first}
        return saved | {"supplies": supplies | {name: saved[name] for name in others}}
    return saved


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
