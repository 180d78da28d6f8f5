"""Windows of steps as the single transitions that TorchRL's losses take."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives import ValueEstimators, default_value_kwargs

from trl_explore.functional.masks import blank_input
from trl_explore.functional.private_ops import assert_on_device
from trl_explore.functional.returns import first_step_return
from trl_explore.transforms.batches import check
from trl_explore.transforms.keys import (
    ELAPSED_KEY,
    LEARNED_KEY,
    MASK_KEY,
    next_key,
    optional_flag,
    require,
)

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

    if batch.get(("next", "original_reward"), None) is not None:
        raise ValueError(
            f"{type(reader).__name__} sums rewards over its [B, n] windows itself, so it takes "
            "steps that MultiStep or NStepReturns has not merged."
        )
    check_learns_from(
        batch,
        0,
        1,
        "This loss learns from each window's first step alone: give the buffer unroll=1, "
        "burn_in=0 and lookahead=n - 1.",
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


def discount_asked_for(value_type: Any, hyperparams: dict[str, Any]) -> float:
    """Return the ``gamma`` of a call to ``make_value_estimator``, if that is all that it sets."""
    if value_type not in (None, ValueEstimators.TD0) or set(hyperparams) - {"gamma"}:
        raise NotImplementedError(
            "This loss makes its own n-step targets, so make_value_estimator can only set gamma."
        )
    return float(hyperparams.get("gamma", default_value_kwargs(ValueEstimators.TD0)["gamma"]))


def check_learns_from(batch: TensorDictBase, first: int, stop: int, advice: str) -> None:
    """Refuse windows of our replay that are meant to be learned from at other steps than these."""
    if (marked := batch.get(LEARNED_KEY, None)) is not None and batch.ndim == 2:
        times = torch.arange(batch.shape[1], device=marked.device)
        verify = check if marked.is_cpu else assert_on_device  # A loss never waits for a GPU.
        verify((marked == ((times >= first) & (times < stop))).all(), advice)
