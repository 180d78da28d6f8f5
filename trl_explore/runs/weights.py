"""A run's networks: saving them, finding them again, and starting another run from them."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from trl_explore.runs.checkpoints import Checkpoints
from trl_explore.runs.errors import RunError
from trl_explore.runs.files import read_tensors, replacing
from trl_explore.runs.folder import read_config
from trl_explore.runs.progress import say
from trl_explore.transforms.bonuses.carried import CARRIED

BEST_WEIGHTS = "best_weights.pt"
# A run has these only for some of its rewards: MaxInfoSAC's weight, and an explorer's critics.
_PER_REWARD = re.compile(r"temperatures\.information|explorer\.critics\..*")
# PPO's last layer, with a row for each value head. The task's is the first.
_VALUE_HEADS = re.compile(r"actor_critic\.value\.2\.(weight|bias)")


def save_weights(folder: Path, networks: nn.Module) -> None:
    write_weights(folder / "weights.pt", networks.state_dict())


def write_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    with replacing(path) as file:
        torch.save({name: value.cpu() for name, value in weights.items()}, file)


def read_weights(folder: Path, *, best: bool = False) -> dict[str, Tensor]:
    """Return a run's final weights, an unfinished run's newest, or its ``best``, on the CPU."""
    read_config(folder)  # Refuses anything but a run of a known format.
    final = folder / (BEST_WEIGHTS if best else "weights.pt")
    if best and not final.exists():
        raise RunError(f"{folder} has no {BEST_WEIGHTS}: a run keeps those if it has eval.every.")
    if not final.exists():
        saved = Checkpoints(folder).newest_intact(only=["networks"])
        if saved is None:
            raise RunError(f"{folder} has neither weights.pt nor a checkpoint yet.")
        say(f"{folder} has no final weights: taking those of frame {saved.frames:,}.")
        return saved.states["networks"]
    weights = read_tensors(final)
    if not isinstance(weights, dict) or not all(map(torch.is_tensor, weights.values())):
        raise RunError(f"{final} is not a dictionary of tensors.")
    return weights


def load_weights(networks: nn.Module, weights: Mapping[str, Tensor], names: Sequence[str]) -> None:
    """Copy the networks in ``names``, such as ``"bonus.encoder"``. A misfit changes nothing."""
    own = networks.state_dict()
    chosen: dict[str, Tensor] = {}
    for name in names:
        wanted, offered = _under(name, own), _under(name, weights)
        for owner, found, whole in (("The saved run", offered, weights), ("This run", wanted, own)):
            if not found:
                known = ", ".join(_network_names(whole, depth=2))
                raise RunError(f"{owner} has no network {name!r}: it has {known}.")
        for key in sorted(wanted.keys() | offered.keys()):
            there, here = (list(d[key].shape) if key in d else "absent" for d in (offered, wanted))
            if there != here and f".{CARRIED}" not in key:  # A bonus takes a memory of any size.
                raise RunError(f"{key} is {there} in the saved run, but {here} in this one.")
        chosen |= offered
    networks.load_state_dict(chosen, strict=False)


def warm_start(
    networks: nn.Module,
    folder: Path,
    names: Sequence[str] | None = None,
    *,
    unrelated: Collection[str] = (),
) -> list[str]:
    """Load the named networks from a run, and return their names.

    By default they are all that both have, but those that are ``unrelated`` despite their name.
    """
    weights = _for_other_rewards(read_weights(folder), networks.state_dict())
    own = _network_names(networks.state_dict())
    if names is None:
        shared = set(_network_names(weights)) - set(unrelated)
        names = [name for name in own if name in shared] or own
    load_weights(networks, weights, names)
    fresh = [name for name in own if not any(f"{n}.".startswith(f"{name}.") for n in names)]
    untrained = f", and {', '.join(fresh)} afresh" if fresh else ""
    say(f"Starting {', '.join(names)} from {folder}{untrained}.")
    return list(names)


def _for_other_rewards(saved: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Fit saved weights to a run with other bonuses. What is new starts from ``own``."""
    weights = {
        key: value
        for key, value in saved.items()
        if not key.endswith(".annealed") and (key in own or not _PER_REWARD.fullmatch(key))
    }
    offered = _network_names(weights)
    for key, value in own.items():
        # A schedule belongs to its run, so this one's starts afresh.
        if key.endswith(".annealed") or _PER_REWARD.fullmatch(key):
            if key.partition(".")[0] in offered:
                weights.setdefault(key, value)
        elif _VALUE_HEADS.fullmatch(key) and key in saved:
            kept = saved[key][: len(value)]
            if kept.shape[1:] == value.shape[1:]:
                weights[key] = torch.cat([kept, value[len(kept) :].cpu()])
    return weights


def renamed(weights: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    """Return the networks that ``names`` lists, each under the name that it maps to."""
    return {
        new + key.removeprefix(old): value
        for old, new in names.items()
        for key, value in _under(old, weights).items()
    }


def _under(name: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: value for key, value in weights.items() if f"{key}.".startswith(f"{name}.")}


def _network_names(weights: Mapping[str, Tensor], depth: int = 1) -> list[str]:
    modules = [key.split(".")[:-1] or [key] for key in weights]
    return sorted({".".join(parts[:n]) for parts in modules for n in range(1, depth + 1)})
