"""Gymnasium's wrappers that learn statistics, which an agent's weights would not keep."""

from typing import Any

import gymnasium
from gymnasium import wrappers

from trl_explore.envs.adapters.gym_spaces import layers_of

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


def kinds_in(env: gymnasium.Env) -> list[str]:
    """Return what an env's wrappers normalise: ``"observations"``, ``"rewards"``, or both."""
    return [x for x, kind in _KINDS.items() if any(isinstance(y, kind) for y in layers_of(env))]


def has_learned(env: gymnasium.Env) -> bool:
    """Whether a normaliser that is still learning has seen an observation."""
    layers = [x for x in layers_of(env) if isinstance(x, wrappers.NormalizeObservation)]
    return any(x.update_running_mean and x.obs_rms.count >= 1 for x in layers)


def freeze(env: gymnasium.Env) -> None:
    """Stop the normalisers' learning. A new one then passes values on unchanged."""
    layers: list[Any] = list(layers_of(env))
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
