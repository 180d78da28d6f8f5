"""What a Gymnasium env's wrappers do: set a time limit, or learn statistics."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

_KINDS: dict[str, Any] = {
    "observations": wrappers.NormalizeObservation,
    "rewards": wrappers.NormalizeReward,
}
_CHANGERS = {"observations": gymnasium.ObservationWrapper, "rewards": gymnasium.RewardWrapper}
# These do the same to values in any units.
_REARRANGERS = (
    wrappers.DelayObservation,
    wrappers.FlattenObservation,
    wrappers.ReshapeObservation,
    wrappers.TimeAwareObservation,
)
_TYPED = (gymnasium.ActionWrapper, *_CHANGERS.values(), *_KINDS.values())


def layers_of(env: gymnasium.Env) -> list[Any]:
    """Return an env's wrappers from the outside in, and then the env itself."""
    return [env, *layers_of(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def is_wrapped_in(env: gymnasium.Env, kind: type) -> bool:
    return any(isinstance(layer, kind) for layer in layers_of(env))


def time_limit_of(env: gymnasium.Env) -> int | None:
    """Return the most steps in an episode, if the env or a ``TimeLimit`` declares that."""
    limits = [vars(x).get("_max_episode_steps") for x in layers_of(env)]
    limits.append(getattr(env.unwrapped, "max_steps", None))
    return min((int(x) for x in limits if isinstance(x, int | np.integer) and x > 0), default=None)


def normalized_by(env: gymnasium.Env) -> list[str]:
    """Return what an env's wrappers normalise: ``"observations"``, ``"rewards"``, or both."""
    return [name for name, kind in _KINDS.items() if is_wrapped_in(env, kind)]


def has_learned(env: gymnasium.Env) -> bool:
    """Whether a normaliser that is still learning has seen an observation."""
    layers = [x for x in layers_of(env) if isinstance(x, wrappers.NormalizeObservation)]
    return any(x.update_running_mean and x.obs_rms.count >= 1 for x in layers)


def freeze_normalizers(env: gymnasium.Env) -> None:
    """Stop their learning, which no weights would keep. A new one passes values on unchanged."""
    layers = layers_of(env)
    for name, kind in _KINDS.items():
        for place, layer in enumerate(layers):
            if isinstance(layer, kind) and layer.update_running_mean:
                layer.update_running_mean = False
                if outer := [x for x in layers[:place] if _may_need_units(x, name)]:
                    raise ValueError(
                        f"{type(outer[-1]).__name__} may rely on the {name} of the {kind.__name__} "
                        "inside it, whose statistics cannot follow the agent into evaluation. Make "
                        f"{kind.__name__} the outer one, or take it out: env.normalize_{name} does "
                        "its work."
                    )


def _may_need_units(layer: gymnasium.Env, name: str) -> bool:
    if isinstance(layer, _TYPED):
        return isinstance(layer, _CHANGERS[name]) and type(layer) not in _REARRANGERS
    return not type(layer).__module__.startswith("gymnasium.")
