"""Finding the package that registers a Gymnasium id."""

import importlib

import gymnasium

# The modules that register ids, by how those begin.
_FAMILIES = {
    "minigrid": ("MiniGrid-", "BabyAI-"),
    "minatar.gym": ("MinAtar/",),
    "popgym": ("popgym-",),
    "vizdoom.gymnasium_wrapper": ("Vizdoom",),
    "gymnasium_robotics": ("Fetch", "PointMaze_", "AntMaze_", "AdroitHand", "FrankaKitchen"),
    "nle": ("NetHack",),
}


def register_family(env_id: str) -> None:
    """Import the package whose id this is, where Gymnasium would not."""
    if env_id.startswith((".", ":")) or env_id.count(":") > 1:
        raise ValueError("An id is Name-v0, or module:Name-v0 with a module's full name.")
    if env_id.startswith("ALE/") or "NoFrameskip" in env_id:
        gymnasium.register_envs(importlib.import_module("ale_py"))
    name = env_id.rpartition(":")[2]
    for module, starts in _FAMILIES.items():
        is_elsewhere = (
            ":" in env_id and env_id.partition(":")[0].split(".")[0] != module.split(".")[0]
        )
        if name.startswith(starts) and name not in gymnasium.registry and not is_elsewhere:
            package = module.partition(".")[0].replace("_", "-")
            try:
                family = importlib.import_module(module)
            except ModuleNotFoundError as error:
                raise ImportError(
                    f"This needs another package: run `pip install {package}`."
                ) from error
            if package == "minatar":
                family.register_envs()
