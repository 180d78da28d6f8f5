"""Looking up keys in batches and specs, with errors that say what is there instead."""

import inspect
from collections.abc import Mapping
from typing import Any

from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Composite, NonTensor, StackedComposite, TensorSpec
from torchrl.envs import EnvBase, StepCounter, TransformedEnv

from trl_explore.modules.specs import entries_of

Keys = Any
"""A nested key, or a list of them that are read together."""

# TorchRL's mark for the real steps of a padded batch.
MASK_KEY = ("collector", "mask")
# A collector's number for each episode.
EPISODE_KEY = ("collector", "traj_ids")
# In a window of our replay: true between its burn-in and its look-ahead.
LEARNED_KEY = "is_learned"
# Under "next": how long a step took, in an env whose steps differ in length.
ELAPSED_KEY = "elapsed"
# Which entries of an observation were measured, in a log that has missing values.
OBSERVED_KEY = "observed"
# True for each legal action, in an env that has illegal ones.
ACTION_MASK_KEY = "action_mask"
# Under "next": true where a simulator that resets itself lost the episode's last observation.
LOST_KEY = "observation_lost"


def key_parts(key: NestedKey) -> tuple[str, ...]:
    """Return any key as a tuple."""
    return (key,) if isinstance(key, str) else tuple(key)


def members(*keys: Keys) -> list[NestedKey]:
    """Return single keys, with each list of keys taken apart."""
    return [x for key in keys for x in (key if isinstance(key, list) else [key])]


def next_key(key: Keys) -> Any:
    """Return where ``key`` is after a step."""
    return [next_key(x) for x in key] if isinstance(key, list) else ("next", *key_parts(key))


def before_step(key: NestedKey) -> tuple[str, ...]:
    """Return a key without any leading ``"next"``."""
    parts = key_parts(key)
    return parts[1:] if parts[0] == "next" else parts


def sibling_key(key: NestedKey, suffix: str) -> NestedKey:
    """Return ``("a", "b_suffix")`` for ``("a", "b")``."""
    *group, name = key_parts(key)
    return (*group, f"{name}_{suffix}") if group else f"{name}_{suffix}"


def require(source: TensorDictBase | Composite, key: Keys, reader: object) -> Any:
    """Return ``source[key]``, or say who wanted it and which keys there are.

    A list of keys gives one TensorDict or ``Composite``, which holds them without ``"next"``.
    """
    if isinstance(key, list):
        entries = {before_step(x): require(source, x, reader) for x in key}
        if isinstance(source, Composite):
            return Composite(entries, shape=source.shape, device=source.device)
        return TensorDict(entries, source.batch_size)
    value = source.get(key, None)
    if value is None:
        kind = reader if isinstance(reader, type) else type(reader)
        raise KeyError(
            f"{kind.__name__} reads {key!r}, but the keys are "
            f"{sorted(source.keys(True, True), key=str)}."
        )
    return value


def optional_flag(batch: TensorDictBase, key: NestedKey) -> Tensor | None:
    """Return one value a step, shaped like the batch, or None where the key is absent."""
    flag = batch.get(key, None)
    return None if flag is None else flag.reshape(batch.batch_size)


def gates_of(env: EnvBase) -> Any:
    """Return ``env.action_gates``, or None. TorchRL's batched envs answer to any name."""
    return inspect.getattr_static(
        env.base_env if isinstance(env, TransformedEnv) else env, "action_gates", None
    )


def action_mask_key(env: EnvBase) -> str | None:
    """Return where an env marks its legal actions, or None if it does not."""
    return ACTION_MASK_KEY if ACTION_MASK_KEY in env.full_observation_spec.keys() else None  # noqa: SIM118


def agents_under(spec: Composite, key: NestedKey) -> int | None:
    """Return the number of agents in the group that ``key`` is in, or None if it is in none."""
    group: Any = spec.get(key_parts(key)[:-1], None) if key_parts(key)[:-1] else None
    is_group = isinstance(group, Composite | StackedComposite) and group.ndim > spec.ndim
    return group.shape[spec.ndim] if is_group else None


def is_in_group_of(key: NestedKey, other: NestedKey) -> bool:
    """Whether ``key``, before or after a step, is under the group that holds ``other``."""
    group = key_parts(other)[:-1]
    return before_step(key)[: len(group)] == group


def specs_of(
    env: EnvBase, observation_key: Keys, action_key: Keys, out_key: NestedKey = "intrinsic_reward"
) -> tuple[TensorSpec, TensorSpec]:
    """Return one env's observation and action spec, without batch dimensions.

    If ``out_key`` is in a group of agents, they are one agent's.
    """
    observations, actions = env.full_observation_spec_unbatched, env.full_action_spec_unbatched
    is_per_agent = agents_under(observations, out_key) is not None

    def spec_of(name: str, key: Keys, available: Composite) -> TensorSpec:
        if isinstance(key, list):
            entries = {key_parts(x): spec_of(name, x, available) for x in key}
            return Composite(entries, device=available.device)
        keys = list(available.keys(True, True))
        if key_parts(key) not in map(key_parts, available.keys(True)):
            raise KeyError(f"The env has no {key!r}. Set {name} to one of {keys}, or to a list.")
        for path, spec in entries_of(available[key]).items():
            if isinstance(spec, NonTensor) or -1 in spec.shape or spec.dtype.is_complex:
                raise ValueError(
                    f"{(*key_parts(key), *path) if path else key!r} is {spec}, and not a tensor of "
                    f"real numbers with a fixed shape. Set {name} to another of {keys}."
                )
        spec = available[key]
        return spec[0] if is_per_agent and is_in_group_of(key, out_key) else spec

    observation = spec_of("observation_key", observation_key, observations)
    return observation, spec_of("action_key", action_key, actions)


def specs_named_in(env: EnvBase, options: Mapping[str, Any]) -> tuple[TensorSpec, TensorSpec]:
    """As :func:`specs_of`, with the keys among a bonus's options."""
    defaults = {
        "observation_key": "observation",
        "action_key": "action",
        "out_key": "intrinsic_reward",
    }
    return specs_of(env, *(options.get(name, key) for name, key in defaults.items()))


def time_limit(env: EnvBase) -> int | None:
    """Return the most steps in an episode, if the env or a ``StepCounter`` on it declares that."""
    limits = [x.max_steps for x in env.modules() if isinstance(x, StepCounter)]
    while isinstance(env, TransformedEnv):
        env = env.base_env
    own = vars(env)  # Not `getattr`, which a parallel env sends on to its workers.
    registered = getattr(getattr(own.get("_env"), "spec", None), "max_episode_steps", None)
    limits += [own.get("max_steps"), own.get("time_limit"), registered]
    return min((x for x in limits if isinstance(x, int)), default=None)
