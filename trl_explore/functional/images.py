"""Batches of images: their layouts, and their augmentation.

Each image gets its own random sample, which its channels share.
"""

import math
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from trl_explore.functional.nested import Observation, map_entries

_PIXELS_IN_CACHE = 400_000
_LEAST_CONTRAST = 0.02  # In standard deviations. It keeps a flat background from being amplified.
_SMALLEST_IMAGE = 36  # The Nature CNN needs this many pixels a side.


def is_image(shape: Sequence[int]) -> bool:
    """Whether one observation of this shape is an image, rather than a vector or a small grid."""
    return len(shape) in (2, 3) and sorted(shape)[-2] >= _SMALLEST_IMAGE


def has_channels_last(images: Tensor, batch_dims: int = 1) -> bool:
    """Whether each image of a batch is ``[H, W, C]``."""
    return images.ndim == batch_dims + 3 and images.shape[-1] < images.shape[-3]


def channels_first(images: Tensor) -> Tensor:
    """View a batch of images in any layout as ``[N, C, H, W]``."""
    if images.ndim == 3:
        return images.unsqueeze(1)
    return images.permute(0, 3, 1, 2) if has_channels_last(images) else images


def map_images(function: Callable[[Tensor], Tensor], images: Tensor, batch_dims: int = 1) -> Tensor:
    """Apply a function of ``[N, C, H, W]`` to images in any layout, and keep that layout.

    Batch dimensions after the first join the channels.
    """
    is_last = has_channels_last(images, batch_dims)
    planes = images.movedim(-1, -3) if is_last else images
    mapped = function(planes.reshape(len(planes), -1, *planes.shape[-2:]))
    mapped = mapped.reshape(*planes.shape[:-2], *mapped.shape[-2:])
    return mapped.movedim(-3, -1) if is_last else mapped


def map_large_images(function: Callable[[Tensor], Tensor], rows: Observation) -> Observation:
    """As :func:`map_images`, on each entry of ``[N]`` observations that is 36 pixels a side."""
    return map_entries(lambda x: map_images(function, x) if is_image(x.shape[1:]) else x, rows)


def random_shift(images: Tensor, max_shift: int) -> Tensor:
    """Move each ``[N, C, H, W]`` image by its own offset of up to ``max_shift`` pixels each way.

    Edge pixels fill the gap, and the dtype is kept.

    Example:
        >>> random_shift(torch.zeros(8, 1, 84, 84, dtype=torch.uint8), 4).shape
        torch.Size([8, 1, 84, 84])
    """
    count, _, height, width = _checked_shape(images)
    if max_shift < 0:
        raise ValueError(f"max_shift must not be negative, got {max_shift}.")
    top, left = torch.randint(-max_shift, max_shift + 1, (2, count), device=images.device)
    return _windows(images, top, left, height, width, max_shift)


def random_crop(images: Tensor, size: int | tuple[int, int]) -> Tensor:
    """Cut a window of ``size`` from each ``[N, C, H, W]`` image, each at a place of its own.

    Example:
        >>> random_crop(torch.zeros(8, 4, 100, 100), 84).shape
        torch.Size([8, 4, 84, 84])
    """
    height, width = _crop_size(images, size)
    top, left = (
        torch.randint(spare + 1, (len(images),), device=images.device)
        for spare in (images.shape[2] - height, images.shape[3] - width)
    )
    return _windows(images, top, left, height, width, 0)


def center_crop(images: Tensor, size: int | tuple[int, int]) -> Tensor:
    """Cut the middle from ``[N, C, H, W]`` images: what an agent trained on crops acts on."""
    height, width = _crop_size(images, size)
    top, left = (images.shape[2] - height) // 2, (images.shape[3] - width) // 2
    return images[:, :, top : top + height, left : left + width]


def random_intensity(images: Tensor, scale: float = 0.05) -> Tensor:
    """Multiply each ``[N, C, H, W]`` image by ``1 + scale * clip(normal, -2, 2)``.

    The dtype is kept, so bytes are rounded and stop at 255 (Kostrikov et al. 2021,
    arXiv:2004.13649, who return floats).

    Example:
        >>> random_intensity(torch.full((8, 1, 2, 2), 100, dtype=torch.uint8)).dtype
        torch.uint8
    """
    count = _checked_pixels(images)[0]
    if not 0 <= scale <= 0.5:
        raise ValueError(f"scale must be between 0 and 0.5, got {scale}.")
    gain = 1 + scale * torch.randn(count, 1, 1, 1, device=images.device).clamp(-2, 2)
    if images.dtype == torch.uint8:
        return _scale_within_bytes(images, gain)
    return images * gain.to(images.dtype)


def random_colours(images: Tensor, amount: float) -> Tensor:
    """Change the contrast and brightness of each channel of each ``[N, C, H, W]`` image.

    A channel's contrast is multiplied by up to ``1 +- amount``, and its mean moves by up to
    ``amount`` times half the range. That range is 255 for bytes, which stay bytes, and else 1.

    Example:
        >>> random_colours(torch.full((8, 3, 2, 2), 100, dtype=torch.uint8), 0.0).unique()
        tensor([100], dtype=torch.uint8)
    """
    if not 0 <= amount < 1:
        raise ValueError(f"amount must be at least 0 and below 1, got {amount}.")
    noise = torch.rand(2, *_checked_pixels(images)[:2], 1, 1, device=images.device)
    gain, shift = amount * (2 * noise - 1)
    values, top = images.float(), 255 if images.dtype == torch.uint8 else 1
    values = values + gain * (values - values.mean((2, 3), keepdim=True)) + shift * top / 2
    return (values.round().clamp(0, 255) if top == 255 else values).to(images.dtype)


def random_overlay(images: Tensor, amount: float) -> Tensor:
    """Blend each ``[N, C, H, W]`` image with its own random texture, by up to ``amount``.

    The texture is uniform noise at a quarter of the resolution, smoothly enlarged, and stands in
    for the photographs of Hansen and Wang 2021, arXiv:2011.13389. Its range is 255 for bytes,
    which stay bytes, and else 1.

    Example:
        >>> random_overlay(torch.zeros(8, 1, 48, 48, dtype=torch.uint8), 0.5).max() <= 128
        tensor(True)
    """
    count, _, height, width = _checked_pixels(images)
    if not 0 <= amount < 1:
        raise ValueError(f"amount must be at least 0 and below 1, got {amount}.")
    coarse = torch.rand(count, 1, -(-height // 4), -(-width // 4), device=images.device)
    texture = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")
    share = amount * torch.rand(count, 1, 1, 1, device=images.device)
    if images.dtype == torch.uint8:
        return images.float().lerp(255 * texture, share).round().byte()
    return images.float().lerp(texture, share).to(images.dtype)


def augmented(
    rows: Observation,
    max_shift: int = 0,
    intensity: float = 0.0,
    colour_jitter: float = 0.0,
    boards: Collection[torch.Size] = (),
) -> Observation:
    """Shift, brighten and recolour each image of ``[N]`` observations, in any layout.

    An image under 36 pixels a side is only recoloured. A vector is left as it is, and so is an
    entry whose shape is among ``boards``, such as a grid of ids.

    Example:
        >>> augmented(torch.zeros(8, 84, 84, 3, dtype=torch.uint8), max_shift=4).shape
        torch.Size([8, 84, 84, 3])
    """

    def change(images: Tensor) -> Tensor:
        if is_image(images.shape[1:]):
            images = random_shift(images, max_shift) if max_shift else images
            images = random_intensity(images, intensity) if intensity else images
        return random_colours(images, colour_jitter) if colour_jitter else images

    if not (max_shift or intensity or colour_jitter):
        return rows
    return map_entries(
        lambda x: x if x.ndim < 3 or x.shape[1:] in boards else map_images(change, x), rows
    )


def local_contrast(images: Tensor) -> Tensor:
    """Divide each pixel of ``[N, C, H, W]`` images by the mean magnitude of its surroundings.

    The images are standardised, with the background at zero. A lone, faint dot then outweighs a
    large, bright sprite, and a scene that differs everywhere has values near 1. The surroundings
    are the 3x3 blocks of 2x2 pixels around a pixel's own block, which is cheaper than a window for
    each pixel.

    Example:
        >>> images = torch.zeros(1, 1, 8, 16)
        >>> images[..., 4, 2], images[..., 8:] = 0.72, 5.0
        >>> local_contrast(images)[0, 0, 4, [2, 12]].round()
        tensor([18.,  1.])
    """
    height, width = _checked_shape(images)[2:]
    # On a CPU, these sums of slices are three times as fast as `avg_pool2d`.
    sums = torch.nn.functional.pad(images.abs(), (2, 2 + width % 2, 2, 2 + height % 2))
    sums = sums[:, :, ::2] + sums[:, :, 1::2]
    sums = sums[:, :, :-2] + sums[:, :, 1:-1] + sums[:, :, 2:]
    sums = sums[..., ::2] + sums[..., 1::2]
    around = (sums[..., :-2] + sums[..., 1:-1] + sums[..., 2:]) / 36 + _LEAST_CONTRAST
    return images / torch.nn.functional.interpolate(around, scale_factor=2)[..., :height, :width]


def _checked_shape(images: Tensor) -> torch.Size:
    if images.ndim != 4:
        raise ValueError(f"Expected [N, C, H, W] images, got {list(images.shape)}.")
    return images.shape


def _checked_pixels(images: Tensor) -> torch.Size:
    """As :func:`_checked_shape`, for changes of brightness, which need to know the range."""
    if images.dtype != torch.uint8 and not images.dtype.is_floating_point:
        raise ValueError(f"Expected uint8 or float images, got {images.dtype}.")
    return _checked_shape(images)


def _crop_size(images: Tensor, size: int | tuple[int, int]) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    if not (0 < height <= _checked_shape(images)[2] and 0 < width <= images.shape[3]):
        raise ValueError(f"Cannot crop {height}x{width} from images of {list(images.shape[2:])}.")
    return height, width


def _windows(
    images: Tensor, top: Tensor, left: Tensor, height: int, width: int, margin: int
) -> Tensor:
    """Return each image's window, which may reach up to ``margin`` past the edge."""
    if images.is_cpu and not images.requires_grad:
        return _copy_windows(images, top, left, height, width, margin)
    for dim, first, size in ((2, top, height), (3, left, width)):
        places = first.unsqueeze(1) + torch.arange(size, device=first.device)
        places = places.clamp(0, images.shape[dim] - 1)
        places = places[:, None, :, None] if dim == 2 else places[:, None, None, :]
        images = images.take_along_dim(places, dim)
    return images


# These are operators to keep them from Inductor, whose CPU code for bytes is slow.


@torch.library.custom_op("trl_explore::copy_windows", mutates_args=())
def _copy_windows(
    images: Tensor, top: Tensor, left: Tensor, height: int, width: int, margin: int
) -> Tensor:
    """Copy the run of memory that holds each window. A CPU gathers pixels far more slowly."""
    if margin:
        images = torch.nn.functional.pad(images, (margin,) * 4, mode="replicate")
    count, channels, rows, columns = images.shape
    planes = torch.arange(count * channels).view(count, channels) * (rows * columns)
    starts = planes + ((top + margin) * columns + left + margin).unsqueeze(1)
    every_run = images.reshape(-1).unfold(0, (height - 1) * columns + width, 1)
    runs = every_run.index_select(0, starts.flatten())
    return runs.unfold(1, width, columns).contiguous().view(count, channels, height, width)


@_copy_windows.register_fake
def _(images: Tensor, top: Tensor, left: Tensor, height: int, width: int, margin: int) -> Tensor:
    return images.new_empty(*images.shape[:2], height, width)


@torch.library.custom_op("trl_explore::scale_within_bytes", mutates_args=())
def _scale_within_bytes(images: Tensor, gain: Tensor) -> Tensor:
    scaled = images.new_empty(images.shape)
    size = max(1, _PIXELS_IN_CACHE // images[0].numel()) if images.is_cpu else len(images)
    for some, gains, out in zip(*(x.split(size) for x in (images, gain, scaled)), strict=True):
        # Floats become bytes faster by way of shorts.
        out.copy_(some.float().mul_(gains).round_().short().clamp_(max=255))
    return scaled


@_scale_within_bytes.register_fake
def _(images: Tensor, gain: Tensor) -> Tensor:
    return images.new_empty(images.shape)


@torch.library.custom_op("trl_explore::scale_bytes", mutates_args=())
def scale_bytes(images: Tensor, image_dims: int, gain: Tensor, offset: Tensor) -> Tensor:
    """Return ``gain * images + offset`` as ``[N, C, H, W]``, laid out with channels last."""
    pixels = _empty_pixels(images, image_dims, gain, offset)
    images = images.reshape(-1, *images.shape[-image_dims:])
    pixels.copy_(images if images.shape == pixels.shape else channels_first(images))
    offset = torch.empty_like(pixels[:1]).copy_(offset)  # In one layout, the sum is vectorised.
    return torch.addcmul(offset, pixels, gain, out=pixels)


def scaled_bytes(images: Tensor, image_dims: int, gain: Tensor, offset: Tensor) -> Tensor:
    """The same in torch's own operators, for an exported agent."""
    images = images.reshape(-1, *images.shape[-image_dims:])
    planes = images if images.shape[1:] == offset.shape else channels_first(images)
    return (planes.to(offset.dtype) * gain + offset).contiguous(memory_format=torch.channels_last)


@scale_bytes.register_fake
def _empty_pixels(images: Tensor, image_dims: int, gain: Tensor, offset: Tensor) -> Tensor:
    channels, height, width = offset.shape
    count = math.prod(images.shape[:-image_dims])
    return offset.new_empty(count, height, width, channels).permute(0, 3, 1, 2)
