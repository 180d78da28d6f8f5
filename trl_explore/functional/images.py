"""Batched image augmentation."""

import torch
from torch import Tensor


def random_shift(images: Tensor, max_shift: int) -> Tensor:
    """Move each ``[N, C, H, W]`` image by its own offset of up to ``max_shift`` pixels each way.

    The channels of an image move together. Edge pixels fill the gap, and the dtype is kept.

    Example:
        >>> random_shift(torch.zeros(8, 1, 84, 84, dtype=torch.uint8), 4).shape
        torch.Size([8, 1, 84, 84])
    """
    if images.ndim != 4:
        raise ValueError(f"Expected [N, C, H, W] images, got {list(images.shape)}.")
    count, _, height, width = images.shape
    down, across = torch.randint(-max_shift, max_shift + 1, (2, count, 1), device=images.device)
    rows = (torch.arange(height, device=images.device) + down).clamp(0, height - 1)
    columns = (torch.arange(width, device=images.device) + across).clamp(0, width - 1)
    images = images.gather(2, rows[:, None, :, None].expand_as(images))
    return images.gather(3, columns[:, None, None, :].expand_as(images))
