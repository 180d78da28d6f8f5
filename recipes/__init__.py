"""Complete training runs, one script each, and the agents that they leave."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trl_explore.runs import Agent

__all__ = ["launch", "load_agent"]

# Each function imports on use, so that `trl-explore` lists the recipes without waiting for torch.


def launch(module: str) -> None:
    """Run a script's ``Config``, ``Agent`` and ``train`` as its command line asks.

    End the script with ``if __name__ == "__main__": launch(__name__)``.
    """
    from trl_explore.recipes.cli import launch, scripts

    with launch.without_traceback():
        launch.launch(scripts.Recipe.of(sys.modules[module]), sys.argv[1:])


def load_agent(
    run: str | Path, *overrides: str, device: str = "cpu", best: bool = False
) -> "Agent":
    """Return the agent of a run folder, wherever it was trained.

    It needs only ``config.yaml`` and ``weights.pt``, and reads nothing but text and tensors. An
    unfinished run gives the networks of its newest checkpoint.

    Args:
        run: the run folder.
        *overrides: other ``env.*`` or ``eval.*`` settings, such as ``"eval.epsilon=0"``.
        device: ``"cpu"``, ``"cuda"``, ``"cuda:N"`` or ``"auto"``.
        best: take the weights that scored best under ``eval.every``, and not the final ones.
    """
    from trl_explore.recipes.cli.tools import SavedRun

    return SavedRun(run, overrides).agent(device, best=best)
