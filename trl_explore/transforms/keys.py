"""Looking up keys in batches and specs, with errors that say what is there instead."""

import inspect
from typing import Any

from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Composite, NonTensor, TensorSpec
from torchrl.envs import EnvBase, TransformedEnv

from trl_explore.modules.specs import entries_of

# TorchRL's mark for the real steps of a padded batch.
MASK_KEY = ("collector", "mask")
# Under "next": how long a step took, in an env whose steps differ in length.
ELAPSED_KEY = "elapsed"
# True for each legal action, in an env that has illegal ones.
ACTION_MASK_KEY = "action_mask"


def key_parts(key: NestedKey) -> tuple[str, ...]:
    """Return any key as a tuple."""
    return (key,) if isinstance(key, str) else tuple(key)


def next_key(key: NestedKey) -> tuple[str, ...]:
    """Return where ``key`` is after a step."""
    return ("next", *key_parts(key))


def sibling_key(key: NestedKey, suffix: str) -> NestedKey:
    """Return ``("a", "b_suffix")`` for ``("a", "b")``."""
    *group, name = key_parts(key)
    return (*group, f"{name}_{suffix}") if group else f"{name}_{suffix}"


def require(source: TensorDictBase | Composite, key: NestedKey, reader: object) -> Any:
    """Return ``source[key]``, or say who wanted it and which keys there are."""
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


def specs_of(
    env: EnvBase, observation_key: NestedKey, action_key: NestedKey
) -> tuple[TensorSpec, TensorSpec]:
    """Return one env's observation and action spec, without batch dimensions."""
    specs = []
    for name, key, available in (
        ("observation_key", observation_key, env.full_observation_spec_unbatched),
        ("action_key", action_key, env.full_action_spec_unbatched),
    ):
        keys = list(available.keys(True, True))
        may_be_composite = name == "observation_key"
        if key_parts(key) not in map(key_parts, available.keys(True, not may_be_composite)):
            raise KeyError(f"The env has no {key!r}. Set {name} to one of {keys}.")
        for path, spec in entries_of(available[key]).items():
            if isinstance(spec, NonTensor) or -1 in spec.shape or spec.dtype.is_complex:
                raise ValueError(
                    f"{(*key_parts(key), *path) if path else key!r} is {spec}, and not a tensor of "
                    f"real numbers with a fixed shape. Set {name} to another of {keys}."
                )
        specs.append(available[key])
    return specs[0], specs[1]
