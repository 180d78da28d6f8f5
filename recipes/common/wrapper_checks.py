"""Refusing a user's wrappers that learn statistics, which no weights would keep."""

import dataclasses
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from gymnasium.vector import VectorWrapper
from gymnasium.wrappers import vector

from trl_explore.envs import GymSimulators, UserEnv
from trl_explore.runs import SettingError, randomness_set_aside, seed_everything

_TRIAL_STEPS = 16


def taken_over(keys: Any, env: UserEnv) -> Sequence[str]:
    """Return what the agent normalises in place of one of Gymnasium's wrappers."""
    return () if keys.learning_wrappers else env.simulators.normalizers


def check_wrappers(keys: Any, env: UserEnv) -> None:
    """Refuse wrappers whose statistics could not follow the agent into evaluation."""
    if "rewards" in taken_over(keys, env) and not keys.normalize_rewards:
        env.close()
        raise SettingError(
            "The agent does the work of NormalizeReward, so that scores stay the task's own: set "
            "env.normalize_rewards=true, or take that wrapper out."
        )
    if keys.learning_wrappers or not keys.wrappers:
        return
    bare = dataclasses.replace(keys, wrappers=None)
    count = 1 if isinstance(env.simulators, GymSimulators) else env.num_envs
    # The last two rule out noise that no seed fixes, and a memory in the env itself.
    if _differs(keys, count, 2) and not (_differs(keys, count, 1) or _differs(bare, count, 2)):
        env.close()
        names = " or ".join(name for name, _ in keys.wrapper_arguments())
        raise SettingError(
            f"In env.wrappers, {names} learns from earlier episodes, so evaluation, act and an "
            "export would see other observations than training did. Give it fixed statistics, or "
            "take it out: env.normalize_observations=true standardises with statistics that are "
            "saved with the weights."
        )


def refuse_vector_normalizers(env: Any) -> None:
    """Its scores would not be the task's, and its statistics would not be saved."""
    while env is not None:
        if isinstance(env, vector.NormalizeObservation | vector.NormalizeReward):
            raise SettingError(
                f"Take the vector wrapper {type(env).__name__} out: env.normalize_observations and "
                "env.normalize_rewards do its work, with statistics that the weights keep."
            )
        env = env.env if isinstance(env, VectorWrapper) else None


def _differs(keys: Any, count: int, seed: int) -> bool:
    """Whether an episode begins differently after play from seed 1, and from ``seed``."""
    keys = dataclasses.replace(keys, asynchronous=False) if hasattr(keys, "asynchronous") else keys

    def play(seed: int, steps: int) -> tuple[int, Any]:
        with closing(UserEnv(keys.simulators(count, None, None))) as spare:
            rollouts = []
            for own, length in ((seed, steps), (0, 2)):
                seed_everything(own)
                spare.set_seed(own)
                rollouts.append(spare.rollout(length))
        return rollouts[0].shape[-1], rollouts[1].select("observation", ("next", "observation"))

    # An env that fails here does so in the run too, which says where.
    with randomness_set_aside(), suppress(Exception):
        (steps, first), (other_steps, second) = play(1, _TRIAL_STEPS), play(seed, _TRIAL_STEPS)
        if steps != other_steps:  # A wrapper's own generator must have moved equally far.
            first, second = (play(own, min(steps, other_steps))[1] for own in (1, seed))
        return not (first[:, 0] == second[:, 0]).all()
    return False
