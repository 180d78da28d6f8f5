"""``init_from=``: beginning with another run's networks."""

from torch import nn

from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.recipes.parts.errors import as_setting_error
from trl_explore.runs.checkpoints import Checkpoints
from trl_explore.runs.files import as_path
from trl_explore.runs.folder import read_config
from trl_explore.runs.weights import warm_start


def has_checkpoint(cfg: RunConfig) -> bool:
    """Whether the run resumes from a checkpoint, and so needs no other run's weights."""
    return bool(cfg.resume and Checkpoints(as_path(cfg.resume)).paths())


class Loaded(list[str]):
    """The names of the networks that a run began with. In its state, they outlast a resume."""

    def state_dict(self) -> dict[str, list[str]]:
        return {"names": list(self)}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self[:] = state["names"]


def init_networks(cfg: RunConfig, networks: nn.ModuleDict) -> Loaded:
    """Load the networks that ``init_from`` offers, and return their names.

    Call it before making a loss, which copies its target network from these.
    """
    if cfg.init_from is None or has_checkpoint(cfg):
        return Loaded()
    names = cfg.init_networks
    if names is not None:
        names = [str(name) for name in (names if isinstance(names, list) else [names])]
    with as_setting_error(f"init_from={cfg.init_from}"):
        saved = read_config(source := as_path(cfg.init_from))[1].get("bonus", {})
        is_another = hasattr(cfg, "bonus") and cfg.bonus.name != saved.get("name")
        return Loaded(warm_start(networks, source, names, unrelated=["bonus"] * is_another))
