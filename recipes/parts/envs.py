"""The env that ``env=`` names."""

from typing import Any

import torch
from torchrl.data import Categorical
from torchrl.envs import CatFrames, EnvBase

from trl_explore import envs
from trl_explore.recipes.configs.shared.classes import allow_imports_from_here
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.recipes.parts.errors import as_setting_error
from trl_explore.runs import SettingError

_LONGEST_EPISODE = 27_000  # Half an hour of Atari.
# Each env's class, and the keys that are its arguments. An `id` is the first.
_KINDS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "labyrinth": (envs.Labyrinth, ("size",)),
    "social": (envs.SocialRoom, ()),
    "catch": (envs.Catch, ()),
    "changing": (envs.ChangingRoom, ("change_at",)),
    "hiv": (envs.HIVTreatment, ("partial", "perturbation")),
    "windy": (envs.WindyGrid, ()),
    "acrobot": (envs.TimedAcrobot, ()),
    "crafter": (envs.Crafter, ()),
    "dmc": (envs.DMControl, ("action_repeat",)),
    "minigrid": (envs.MiniGrid, ()),
    "atari": (envs.Atari, ("episodic_life", "sticky_actions", "full_size")),
}
# Their copies step one after another, so more of them would not speed an evaluation up.
_SERIAL = ("atari", "gym", "mujoco", "crafter")


def make_env(
    cfg: RunConfig,
    device: torch.device,
    *,
    for_eval: bool = False,
    joint_actions: bool = True,
    ram: bool = False,
    timed: bool = False,
) -> EnvBase:
    """Return the training env, or one with the evaluation's time limit and number of copies.

    A Gymnasium env gives the length of its steps if ``timed``, or if a bonus reads it.
    """
    env: Any = cfg.env
    task, max_steps = getattr(env, "id", None), cfg.eval.max_steps if for_eval else env.max_steps
    most_at_once = env.num_envs if env.name in _SERIAL else 1024
    count = min(cfg.eval.episodes, most_at_once) if for_eval else env.num_envs
    options: dict[str, Any] = {"num_envs": count, "device": device}
    if max_steps is not None and env.name != "catch":
        options["max_steps"] = max_steps
    bonuses = getattr(getattr(cfg, "bonus", None), "kinds", {}).values()
    timed = timed or any(kind.reads_elapsed for kind in bonuses)

    with as_setting_error(env.as_typed):
        if env.name in ("gym", "mujoco") or (env.name == "minigrid" and ":" in env.id):
            allow_imports_from_here()
            return (envs.TimedGymEnv if timed else envs.GymVectorEnv).from_id(
                f"trl_explore.envs.adapters.mujoco:Timed{task}-v0"
                if env.name == "mujoco"
                else env.id,
                fallback_max_steps=_LONGEST_EPISODE if for_eval else None,
                render=for_eval and env.name != "mujoco",  # Its renderer needs a display.
                joint_actions=joint_actions,
                **options,
            )
        kind, keys = _KINDS[env.name]
        options |= {key: getattr(env, key) for key in keys}
        if env.name == "atari":
            options["ram"] = ram
        if env.name == "changing" and for_eval and env.change_at < cfg.total_frames:
            options["change_at"] = 0  # An agent is scored on the task as it is at the end.
        made = kind(**options) if task is None else kind(task, **options)
    return stack_frames(made, getattr(env, "frame_stack", 1))


def stack_frames(env: EnvBase, frames: int) -> EnvBase:
    if frames == 1:
        return env
    return env.append_transform(CatFrames(frames, dim=-3, in_keys=["observation"]))


def num_actions(cfg: RunConfig, env: EnvBase, agent: str) -> int:
    if not isinstance(env.action_spec_unbatched, Categorical):
        raise SettingError(
            f"{cfg.env.as_typed} has continuous actions: {agent} needs an env with discrete ones."
        )
    return env.action_spec_unbatched.n
