"""Complete training runs, one script each, and the agents that they leave."""

from typing import Any

__all__ = ["load_agent"]


def __getattr__(name: str) -> Any:
    # Imported on use, so that `trl-explore` lists the recipes without waiting for torch.
    if name == "load_agent":
        from trl_explore.recipes.cli.agents import load_agent

        return load_agent
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
