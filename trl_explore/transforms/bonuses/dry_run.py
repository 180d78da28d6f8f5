"""Taking one step of a new bonus, so that a mistake in it is named before anything is trained."""

from typing import Any

import torch
from torchrl.envs import EnvBase

from trl_explore.transforms.bonuses.base import IntrinsicReward
from trl_explore.transforms.bonuses.step import BonusStep
from trl_explore.transforms.keys import require

_ROWS, _STEPS = 5, 7


@torch.enable_grad()
def dry_run(bonus: IntrinsicReward, env: EnvBase) -> list[str]:
    """Step on zeros, and return the names of the terms. Lazy layers get their sizes from this."""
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
