"""Windows of transitions, laid out as the moments that a recurrent state passes through."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_explore.functional.masks import blank, blank_input, episode_starts
from trl_explore.transforms.keys import MASK_KEY, next_key, optional_flag, require


class Moments(NamedTuple):
    """``[B, T]`` observations, each with the action, reward and flag that came with it.

    Attributes:
        starts: an episode's first observation, which no action or reward led to.
        valid: false in padding.
        step: the transition that led to the moment, or at a start the one that follows it.
    """

    observations: dict[str, Tensor]
    action: Tensor
    reward: Tensor
    terminated: Tensor
    starts: Tensor
    valid: Tensor
    step: Tensor

    def per_step(self, values: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        """Give each transition the value of the moment that it led to, and say which have one."""
        counted = counted & self.valid & ~self.starts
        spread = torch.zeros_like(values).scatter_add(1, self.step, blank(values, counted))
        return spread, torch.zeros_like(values).scatter_add(
            1, self.step, counted.to(values.dtype)
        ) > 0


def as_moments(
    batch: TensorDictBase, observation_keys: Iterable[str], keys: Any, reader: object
) -> Moments:
    """Return the last ``T`` moments of each window of ``T`` transitions.

    Each transition gives its next observation. Where an episode begins inside the window, its first
    observation is one more moment, and one falls off the front. So a window's last step is always
    learned from, and an episode's true last observation is too.
    """
    if batch.ndim != 2 or batch.shape[1] < 2:
        raise ValueError(
            f"{type(reader).__name__} needs [B, T] windows with T >= 2, got {list(batch.shape)}."
        )
    mask = optional_flag(batch, MASK_KEY)
    reward, done, terminated = (
        blank(require(batch, next_key(key), reader).reshape(batch.shape), mask)
        for key in (keys.reward, keys.done, keys.terminated)
    )
    valid = torch.ones_like(done) if mask is None else mask
    begins = episode_starts(done | terminated, optional_flag(batch, "is_init"), mask) & valid
    times = torch.arange(batch.shape[1], device=done.device)
    # Where each transition's next observation falls.
    places = times + begins.cumsum(1) - begins.sum(1, keepdim=True)
    step = (places.unsqueeze(1) < times.view(1, -1, 1)).sum(2)
    starts, rows = (
        places.gather(1, step) != times,
        torch.arange(len(batch), device=done.device).unsqueeze(1),
    )
    valid = valid.gather(1, step)
    arrived = valid & ~starts

    def observed(key: str) -> Tensor:
        both = torch.cat([require(batch, side, reader) for side in (next_key(key), key)], dim=1)
        return blank_input(both[rows, step + starts * len(times)], valid)

    return Moments(
        {key: observed(key) for key in observation_keys},
        blank(require(batch, keys.action, reader)[rows, step], arrived),
        blank(reward.gather(1, step).float(), arrived),
        terminated.gather(1, step) & arrived,
        starts,
        valid,
        step,
    )
