"""Windows of steps as the single transitions that TorchRL's losses take."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from trl_explore.functional.masks import blank_input
from trl_explore.functional.returns import first_step_return
from trl_explore.transforms.keys import ELAPSED_KEY, MASK_KEY, next_key, optional_flag, require

# TorchRL discounts by one gamma to the power of "steps_to_next_obs". With this gamma, that power
# can stand for any discount of a transition's own.
BASE_GAMMA = 0.5


def fold_steps(
    batch: TensorDictBase,
    gamma: float,
    observation_keys: Sequence[NestedKey],
    keys: Any,
    reader: object,
) -> TensorDictBase:
    """Return ``[B]`` transitions, each from a window's first step to its last in that episode.

    ``keys`` names the batch's action, reward and flags. The result has the usual names.
    """
    if batch.ndim not in (1, 2):
        raise ValueError(
            f"{type(reader).__name__} needs [B] steps or [B, n] windows, got {list(batch.shape)}."
        )

    def windows(key: NestedKey) -> Tensor:
        value = require(batch, key, reader)
        return value if batch.ndim == 2 else value.unsqueeze(1)

    def per_step(key: NestedKey) -> Tensor | None:
        value = optional_flag(batch, key)
        return None if value is None else value.reshape(len(batch), -1)

    reward, done, terminated = (
        windows(next_key(key)).reshape(len(batch), -1)
        for key in (keys.reward, keys.done, keys.terminated)
    )
    ends = done | terminated
    for key, is_break in (("is_init", True), (MASK_KEY, False)):
        if (flag := per_step(key)) is not None:
            ends = ends | (flag == is_break).roll(-1, 1)
    discount = per_step("gamma")
    discount = torch.full_like(reward, gamma) if discount is None else discount
    if (elapsed := per_step(next_key(ELAPSED_KEY))) is not None:
        discount = discount**elapsed
    total, discount, last = first_step_return(reward, discount, ends)

    rows = torch.arange(len(batch), device=reward.device)
    stop = terminated[rows, last].unsqueeze(1)
    steps = {
        "action": windows(getattr(keys, "action", "action"))[:, 0],
        "steps_to_next_obs": -discount.log2().unsqueeze(1),
        ("next", "reward"): total.unsqueeze(1),
        ("next", "done"): stop,
        ("next", "terminated"): stop,
    }
    for key in observation_keys:
        later = windows(next_key(key))
        steps[key] = windows(key)[:, 0]
        steps[next_key(key)] = later[:, 0] if later.shape[1] == 1 else later[rows, last]
    if (valid := per_step(MASK_KEY)) is not None:
        steps = {key: blank_input(value, valid[:, 0]) for key, value in steps.items()}
    return TensorDict(steps, batch_size=[len(batch)])


def window_weights(batch: TensorDictBase, weight_key: NestedKey) -> Tensor | None:
    """Return each window's importance weight, or zero where it begins in padding."""
    weight, valid = (optional_flag(batch, key) for key in (weight_key, MASK_KEY))
    weight = valid if weight is None else blank_input(weight, valid)
    return None if weight is None else weight.reshape(len(batch), -1)[:, 0]


def transition_keys(observation_keys: Sequence[NestedKey], keys: Any) -> list[NestedKey]:
    """Return the entries that :func:`fold_steps` needs."""
    after = (*observation_keys, keys.reward, keys.done, keys.terminated)
    return [*observation_keys, getattr(keys, "action", "action"), *map(next_key, after)]
