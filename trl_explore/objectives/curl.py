"""Contrastive learning between augmented views."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from trl_explore.functional.images import (
    map_images,
    map_large_images,
    random_intensity,
    random_overlay,
    random_shift,
)
from trl_explore.functional.nested import Observation
from trl_explore.functional.private_ops import lerp_all_
from trl_explore.functional.statistics import info_nce
from trl_explore.objectives.common import Reduction
from trl_explore.objectives.encoder import EncoderLoss
from trl_explore.transforms.networks import Sized, embed_fixed


def shift_and_brighten(
    images: Tensor, max_shift: int = 4, intensity: float = 0.05, overlay: float = 0.0
) -> Tensor:
    """CURL's default augmentation. It has no flips, since control needs left and right.

    With an ``overlay``, each image is also blended with a random texture, by up to that share.
    """
    images = random_intensity(random_shift(images, max_shift), intensity)
    return random_overlay(images, overlay) if overlay else images


class CURLLoss(EncoderLoss):
    """Match two augmented views of each observation (Srinivas et al. 2020, arXiv:2004.04136).

    One view goes through the encoder, and the other through a key encoder, which has no gradient
    and trails it. ``loss_curl`` is InfoNCE between them, and ``curl_accuracy`` is how often the
    right key wins. It reads ``"observation"``. Call :meth:`after_update` after each step.

    Args:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``.
        embedding_size: ``D``.
        temperature: with None, the score is the paper's ``q^T W k``, with ``W`` learned. Otherwise
            it is the cosine over this. At 1 the loss cannot fall far below chance: try 0.1.
        key_update_rate: the share of the way that the key encoder moves at each update.
        augment: makes a view of each ``[N, C, H, W]`` image, or ``[N, D]`` vector. By default,
            images of 36 pixels a side or more are shifted by up to 4 and change their intensity,
            and anything else is left as it is, which leaves the loss little to learn. Of a
            composite observation, only such images are augmented.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for one loss an observation.

    Example:
        >>> from trl_explore.envs import Atari
        >>> game = Atari("Pong", num_envs=2)
        >>> loss = CURLLoss.from_env(game)
        >>> loss(game.rollout(4))["loss_curl"].backward()
        >>> loss.after_update()
    """

    def __init__(
        self,
        encoder: nn.Module,
        embedding_size: int,
        *,
        temperature: float | None = None,
        key_update_rate: float = 0.05,
        augment: Callable[[Tensor], Tensor] | None = None,
        reduction: Reduction = "mean",
    ) -> None:
        if (temperature is not None and temperature <= 0) or not 0 < key_update_rate <= 1:
            raise ValueError(
                "temperature must be positive or None, and key_update_rate in (0, 1], got "
                f"{temperature=}, {key_update_rate=}."
            )
        heads = {"key_encoder": copy.deepcopy(encoder).requires_grad_(False)}
        if temperature is None:
            heads["bilinear"] = nn.Linear(embedding_size, embedding_size, bias=False)
        super().__init__(encoder, reduction, **heads)
        self.temperature, self.key_update_rate = temperature, key_update_rate
        self.augment = functools.partial(_view_of, augment)

    @classmethod
    def _from_sizes(cls, sized: Sized, **options: Any) -> Self:
        return cls(sized.encoder, sized.width, **options)

    def _reads(self) -> list[NestedKey]:
        return [self.tensor_keys.observation]

    def _returns(self) -> list[str]:
        return ["loss_curl", "curl_accuracy"]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        first, second = (self._rows(batch, self.tensor_keys.observation) for _ in range(2))
        queries, keys = self.encoder(first).float(), embed_fixed(self.heads.key_encoder, second)
        if self.temperature is None:
            queries = self.heads.bilinear(queries)
        else:
            queries, keys = nn.functional.normalize(queries), nn.functional.normalize(keys)
            queries = queries / self.temperature
        valid = self._valid(batch)
        loss, hit = info_nce(queries, keys, valid)
        return self._results(batch, valid, loss_curl=loss, curl_accuracy=hit)

    @torch.no_grad()
    def after_update(self) -> None:
        """Move the key encoder's weights towards the encoder's, and copy its buffers."""
        key, online = self.heads.key_encoder, self.encoder
        lerp_all_([*key.parameters()], [*online.parameters()], self.key_update_rate)
        for theirs, ours in zip(key.buffers(), online.buffers(), strict=True):
            theirs.copy_(ours)

    def restart(self) -> None:
        self.heads.key_encoder.load_state_dict(self.encoder.state_dict())


def _view_of(augment: Callable[[Tensor], Tensor] | None, rows: Observation) -> Observation:
    if augment is None or not isinstance(rows, Tensor):
        return map_large_images(augment or shift_and_brighten, rows)
    return map_images(augment, rows) if rows.ndim > 2 else augment(rows)
