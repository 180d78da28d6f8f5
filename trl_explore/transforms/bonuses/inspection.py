"""Learning a bonus's arguments and terms, and naming its mistakes, before anything is trained."""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torchrl.envs import EnvBase

from trl_explore.modules import CustomEncoder
from trl_explore.transforms.bonuses.base import IntrinsicReward
from trl_explore.transforms.bonuses.core import BonusStep
from trl_explore.transforms.keys import require
from trl_explore.transforms.networks import Sizes

_ROWS, _STEPS = 5, 7


def arguments_of(kind: type[IntrinsicReward]) -> dict[str, inspect.Parameter]:
    """Return the named arguments of ``kind.from_env``, with those that it passes on."""
    home = next(x for x in kind.__mro__ if "from_env" in vars(x))
    signatures = [_parameters(kind.from_env)]
    # A subclass's own `from_env` may make its networks in another way.
    sizes = kind.default_sizes if home is IntrinsicReward else vars(home).get("default_sizes")
    if sizes is not None:
        fields = inspect.signature(Sizes).parameters.values()
        defaults = [x.replace(default=getattr(sizes, x.name)) for x in fields]
        signatures.append([*defaults, *_parameters(kind.from_sizes)])
    signatures += [_parameters(vars(x)["__init__"]) for x in kind.__mro__ if "__init__" in vars(x)]
    # Whatever builds the networks supplies the constructor's required arguments.
    supplies = sizes is not None or home is not IntrinsicReward
    found: dict[str, inspect.Parameter] = {}
    for parameters in signatures:
        for x in parameters:
            is_supplied = supplies and x.default is x.empty and parameters is not signatures[0]
            if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY) and not is_supplied:
                found.setdefault(x.name, x)
        if not any(x.kind is x.VAR_KEYWORD for x in parameters):
            break
    return found


def _parameters(function: Any) -> list[inspect.Parameter]:
    """Leave out the first, which is the bonus, the env or its sizes."""
    return list(inspect.signature(function).parameters.values())[1:]


@torch.enable_grad()
def dry_run(bonus: IntrinsicReward, env: EnvBase) -> list[str]:
    """Step on zeros, and return the names of the terms. Lazy layers get their sizes from this.

    It leaves the bonus in eval mode, as TorchRL does on an env.
    """
    built_to_train = [layer for layer in bonus.modules() if layer.training]
    terms = _one_step(bonus.eval(), env)
    _refuse_layers_with_modes(bonus, env, built_to_train)
    return terms


def _refuse_layers_with_modes(
    bonus: IntrinsicReward, env: EnvBase, layers: list[nn.Module]
) -> None:
    """In eval mode for good, batch norm would never normalise, and dropout never drop."""
    served = {x for own in bonus.modules() if isinstance(own, CustomEncoder) for x in own.modules()}
    with ExitStack() as stack:
        stack.callback(bonus.eval)
        for name, layer in bonus.named_modules():
            drops = "Dropout" in type(layer).__name__ and getattr(layer, "p", 0) > 0
            has_modes = drops or getattr(layer, "track_running_stats", False)
            if has_modes and layer in layers and layer not in served:
                layer.training = True
                stack.enter_context(layer.register_forward_pre_hook(partial(_refuse, name)))
        if any(layer.training for layer in layers):
            _one_step(bonus, env)


def _refuse(name: str, layer: nn.Module, inputs: Any) -> None:
    if layer.training:  # Our own bonuses put their encoders in eval mode, and move the statistics.
        raise ValueError(
            f"Its {name} is a {type(layer).__name__}, which would do nothing: a bonus runs in eval "
            "mode, so that a step's reward does not depend on its batch. Use LayerNorm or "
            "GroupNorm, or take the network as bonus.encoder. If the layer is pretrained, call "
            "eval() on it in the constructor."
        )


def _one_step(bonus: IntrinsicReward, env: EnvBase) -> list[str]:
    for method in ("encode", "step"):
        if getattr(type(bonus), method) is getattr(IntrinsicReward, method):
            raise ValueError(f"It must define {method}().")
    batch = env.fake_tensordict().reshape(-1)[0].expand(_ROWS, _STEPS).clone()
    values = [require(batch, key, bonus) for key in bonus.read_keys]
    try:
        inputs = bonus.encode(*values)
    except Exception as error:
        if all(map(torch.is_tensor, values)):
            raise
        raise ValueError(
            f"encode() fails on an observation with several entries, which is a TensorDict "
            f"({error!r}). If it takes a tensor, pick one entry with bonus.observation_keys"
        ) from error
    if not isinstance(inputs, dict) or any(
        _shape(x)[:2] != [_ROWS, _STEPS] for x in inputs.values()
    ):
        raise ValueError("encode() must return a dict of tensors that keep its leading dimensions.")
    blanks = [bonus._outputs_at_reset()[key] for key in bonus.training_keys]
    values += [x.expand(*batch.shape, *x.shape) for x in blanks]
    inputs |= bonus.training_inputs(values, bonus.scale.new_ones(batch.shape, dtype=torch.bool))
    state = {name: x.expand(_ROWS, *x.shape).clone() for name, x in bonus.initial_state().items()}
    result = bonus.step({name: x[:, 0] for name, x in inputs.items()}, dict(state))
    if not isinstance(result, BonusStep):
        raise ValueError("step() must return a BonusStep(reward, losses, state).")
    for name, value in {"reward": result.reward, **result.losses}.items():
        if _shape(value) != [_ROWS]:
            raise ValueError(
                f"step() must return a {name} of shape [B], but for B={_ROWS} and observations of "
                f"{_shape(batch[bonus.observation_key])[2:]} it gave {_shape(value)}."
            )
        if name.startswith("loss_") and not value.requires_grad:
            raise ValueError(f"{name} has no gradient.")
    given, returned = (
        {k: (_shape(x), x.dtype) for k, x in y.items()} for y in (state, result.state)
    )
    if given != returned:
        raise ValueError(f"step() got the state {given}, but returned {returned}.")
    return list(result.losses)


def _shape(value: Any) -> list[int]:
    return list(getattr(value, "shape", ()))
