"""The env that ``env=`` names."""

from typing import Any

import torch
from torchrl.data import Categorical
from torchrl.envs import CatFrames, EnvBase

from trl_explore import envs
from trl_explore.envs.adapters.atari import ram_addresses, rom_name
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.recipes.parts.errors import as_setting_error
from trl_explore.recipes.parts.own_envs import (
    announce,
    announce_bonus,
    check_wrappers,
    keys_for,
    make_own_env,
    taken_over,
)
from trl_explore.recipes.parts.units import ask_for_standardizing
from trl_explore.runs import SettingError
from trl_explore.transforms.keys import action_mask_key

# Each env's class, and the keys that are its arguments. An `id` is the first.
_KINDS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "labyrinth": (envs.Labyrinth, ("size", "pixels")),
    "social": (envs.SocialRoom, ()),
    "catch": (envs.Catch, ("backgrounds",)),
    "changing": (envs.ChangingRoom, ("change_at",)),
    "hiv": (envs.HIVTreatment, ("partial", "perturbation")),
    "windy": (envs.WindyGrid, ()),
    "acrobot": (envs.TimedAcrobot, ()),
    "crafter": (envs.Crafter, ()),
    "dmc": (envs.DMControl, ("action_repeat",)),
    "minigrid": (envs.MiniGrid, ("backend", "noise", "stagger")),
    "atari": (envs.Atari, ("episodic_life", "sticky_actions", "full_size", "noops")),
}
# Their copies step one after another, so more of them would not speed an evaluation up.
_SERIAL = ("atari", "gym", "torchrl", "mujoco", "crafter")


def make_env(
    cfg: RunConfig,
    device: torch.device,
    *,
    for_eval: bool = False,
    joint_actions: bool = True,
    ram: bool = False,
    timed: bool = False,
    quiet: bool = False,
    **options: bool,
) -> EnvBase:
    """Return the training env, or one with the evaluation's time limit and number of copies.

    A user's env gives the length of its steps if ``timed``, or if a bonus reads it, and takes
    ``options`` as ``UserEnv`` does. It is announced unless ``quiet``, as an actor's copy is.
    """
    env: Any = cfg.env
    task, max_steps = getattr(env, "id", None), cfg.eval.max_steps if for_eval else env.max_steps
    most_at_once = env.num_envs if env.name in _SERIAL else 1024
    count = min(cfg.eval.episodes, most_at_once) if for_eval else env.num_envs
    if (own := keys_for(env)) is not None:
        bonuses = getattr(getattr(cfg, "bonus", None), "kinds", {}).values()
        options |= {"timed": timed or any(kind.reads_elapsed for kind in bonuses)}
        with as_setting_error(env.as_typed):
            made = make_own_env(
                own,
                device,
                count,
                max_steps,
                for_eval=for_eval,
                joint_actions=joint_actions,
                **options,
            )
        is_the_learners = not (for_eval or quiet)
        if is_the_learners and not cfg.resume:
            check_wrappers(own, made)
        is_asked = own.normalize_observations or "observations" in taken_over(own, made)
        is_standardized = is_asked and "env.normalize_observations" not in cfg.unused_keys()
        if is_standardized:
            ask_for_standardizing(made, calibrate=is_the_learners)
        if is_the_learners and own is env:
            announce(own, made, is_standardized=is_standardized)
            announce_bonus(getattr(cfg, "bonus", None))
        return made

    kind, keys = _KINDS[env.name]
    arguments: dict[str, Any] = {"num_envs": count, "device": device}
    arguments |= {key: getattr(env, key) for key in keys}
    if max_steps is not None and env.name != "catch":
        arguments["max_steps"] = max_steps
    if env.name == "atari":
        with as_setting_error(env.as_typed):
            in_ram = ram_addresses(rom_name(env.id)).keys() - {"lives"}
        arguments["ram"] = ram or bool(in_ram & set(cfg.wanted_info))
    if env.name == "minigrid" and for_eval:
        arguments["stagger"] = False
    if env.name == "catch":
        arguments["unseen"] = for_eval
    if env.name == "changing" and for_eval and env.change_at < cfg.total_frames:
        arguments["change_at"] = 0  # An agent is scored on the task as it is at the end.
    with as_setting_error(env.as_typed):
        made = kind(**arguments) if task is None else kind(task, **arguments)
    return stack_frames(made, getattr(env, "frame_stack", 1))


def refuse_action_masks(cfg: RunConfig, env: EnvBase, agent: str) -> None:
    if action_mask_key(env) is not None:
        raise SettingError(
            f"{cfg.env.as_typed} marks its legal actions in {env.simulators.mask_source}, and "
            f"{agent} cannot keep to them in imagination. Use ppo_bonus, r2d2_curiosity or a DQN, "
            "or if the env takes illegal actions too, set env.action_mask=null."
        )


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
