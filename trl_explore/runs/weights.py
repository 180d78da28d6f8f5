"""A run's networks: saving them, finding them again, and starting another run from them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from trl_explore.runs.checkpoints import Checkpoints
from trl_explore.runs.errors import RunError
from trl_explore.runs.files import read_tensors, replacing
from trl_explore.runs.folder import read_config
from trl_explore.runs.progress import say

BEST_WEIGHTS = "best_weights.pt"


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
            if there != here:
                raise RunError(f"{key} is {there} in the saved run, but {here} in this one.")
        chosen |= offered
    networks.load_state_dict(chosen, strict=False)


def warm_start(networks: nn.Module, folder: Path, names: Sequence[str] | None = None) -> list[str]:
    """Load the named networks from a run, or all that both have. Return their names."""
    weights, own = read_weights(folder), _network_names(networks.state_dict())
    # A schedule belongs to its run, so this one's starts afresh.
    weights = {key: x for key, x in weights.items() if not key.endswith(".annealed")}
    for key, value in networks.state_dict().items():
        if key.endswith(".annealed") and key.partition(".")[0] in _network_names(weights):
            weights[key] = value
    if names is None:
        names = [name for name in own if name in _network_names(weights)] or own
    load_weights(networks, weights, names)
    fresh = [name for name in own if not any(f"{n}.".startswith(f"{name}.") for n in names)]
    untrained = f", and {', '.join(fresh)} afresh" if fresh else ""
    say(f"Starting {', '.join(names)} from {folder}{untrained}.")
    return list(names)


def renamed(weights: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    """Return the networks that ``names`` lists, each under the name that it maps to."""
    return {
        new + key.removeprefix(old): value
        for old, new in names.items()
        for key, value in _under(old, weights).items()
    }


def _under(name: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: value for key, value in weights.items() if key.startswith(f"{name}.")}


def _network_names(weights: Mapping[str, Tensor], depth: int = 1) -> list[str]:
    modules = [key.split(".")[:-1] for key in weights]
    return sorted({".".join(parts[:n]) for parts in modules for n in range(1, depth + 1)})
