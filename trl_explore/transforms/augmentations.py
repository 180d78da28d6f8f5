"""Image augmentations as transforms for batches and replay buffers."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import Transform

from trl_explore.functional.images import (
    is_image,
    map_images,
    random_crop,
    random_intensity,
    random_overlay,
    random_shift,
)
from trl_explore.functional.nested import leaves, map_entries
from trl_explore.transforms.keys import key_parts, require


class Augmentation(Transform):
    """Give each sample of a batch its own random augmentation, which all its frames share.

    A sample is one row of the batch's first dimension. Its frames are its stacked channels, its
    time steps, and its images under each key. A subclass writes :meth:`augment`.

    Images are ``[C, H, W]``, ``[H, W, C]`` or ``[H, W]``. The batch's tensors are replaced and not
    overwritten, so stored frames stay as they were.

    Args:
        in_keys: the images. A composite observation stands for its images of 36 pixels or more.
        out_keys: where the results go. By default, in their place.
        share_across_keys: with False, each key gets its own augmentation, as in DrQ.
    """

    def __init__(
        self,
        in_keys: Sequence[NestedKey] = ("observation", ("next", "observation")),
        out_keys: Sequence[NestedKey] | None = None,
        *,
        share_across_keys: bool = True,
    ) -> None:
        in_keys = [in_keys] if isinstance(in_keys, str) else list(in_keys)
        out_keys = [out_keys] if isinstance(out_keys, str) else list(out_keys or in_keys)
        if len(in_keys) != len(out_keys):
            raise ValueError(f"Expected an out_key for each of {in_keys}, got {out_keys}.")
        super().__init__(in_keys=in_keys, out_keys=out_keys)
        self.share_across_keys = share_across_keys

    def augment(self, images: Tensor) -> Tensor:
        """Augment ``[N, C, H, W]`` images, each with its own random parameters."""
        raise NotImplementedError

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        keys = [
            x
            for pair in zip(self.in_keys, self.out_keys, strict=True)
            for x in self._images(batch, *pair)
        ]
        images, dims = [batch.get(key) for key, _ in keys], batch.ndim
        if dims == 0 or any(value.ndim - dims not in (2, 3) for value in images):
            raise ValueError(
                f"{type(self).__name__} needs a batch of images, but {self.in_keys} have shapes "
                f"{[list(value.shape) for value in images]} in one of {list(batch.batch_size)}."
            )
        if self.share_across_keys and len(images) > 1:
            if any((x.shape, x.dtype) != (images[0].shape, images[0].dtype) for x in images):
                raise ValueError(f"{self.in_keys} differ in kind: pass share_across_keys=False.")
            results = map_images(self.augment, torch.stack(images, dim=1), dims + 1).unbind(1)
        else:
            results = tuple(map_images(self.augment, value, dims) for value in images)
        for (_, key), value in zip(keys, results, strict=True):
            batch.set(key, value)
        return batch

    def _images(
        self, batch: TensorDictBase, key: NestedKey, out_key: NestedKey
    ) -> list[tuple[NestedKey, NestedKey]]:
        """Return where each image under ``key`` is, and where its result goes."""
        if isinstance(value := require(batch, key, self), Tensor):
            return [(key, out_key)]
        entries = {key_parts(x): y for x, y in leaves(value).items()}
        paths = sorted(x for x, y in entries.items() if is_image(y.shape[batch.ndim :]))
        if not paths:
            raise ValueError(f"{key!r} holds no image of 36 pixels a side: name one in in_keys.")
        batch.set(out_key, map_entries(lambda x: x, value))
        return [((*key_parts(key), *x), (*key_parts(out_key), *x)) for x in paths]

    def _call(self, *_: Any) -> TensorDictBase:
        raise RuntimeError(
            f"{type(self).__name__} is for batches: append it to a replay buffer, not to an env."
        )

    _reset = _call


class RandomShift(Augmentation):
    """Move images by up to ``max_shift`` pixels each way, and repeat the edge into the gap.

    Example:
        >>> from trl_explore.envs import Atari
        >>> RandomShift(4)(Atari("Pong", num_envs=2).rollout(3))["observation"].shape
        torch.Size([2, 3, 1, 84, 84])
    """

    def __init__(self, max_shift: int = 4, **options: Any) -> None:
        super().__init__(**options)
        self.max_shift = max_shift

    def augment(self, images: Tensor) -> Tensor:
        return random_shift(images, self.max_shift)


class RandomCrop(Augmentation):
    """Cut a window of ``size`` from images. Act on ``images.center_crop`` of the same size."""

    def __init__(self, size: int | tuple[int, int], **options: Any) -> None:
        super().__init__(**options)
        self.size = size

    def augment(self, images: Tensor) -> Tensor:
        return random_crop(images, self.size)


class RandomIntensity(Augmentation):
    """Multiply images by ``1 + scale * clip(normal, -2, 2)``. Bytes stay bytes."""

    def __init__(self, scale: float = 0.05, **options: Any) -> None:
        super().__init__(**options)
        self.scale = scale

    def augment(self, images: Tensor) -> Tensor:
        return random_intensity(images, self.scale)


class RandomOverlay(Augmentation):
    """Blend images with random textures, whose share is up to ``amount``. Bytes stay bytes.

    Use it where the background must not matter. Shifts alone leave the background recognisable.
    """

    def __init__(self, amount: float = 0.5, **options: Any) -> None:
        super().__init__(**options)
        self.amount = amount

    def augment(self, images: Tensor) -> Tensor:
        return random_overlay(images, self.amount)
