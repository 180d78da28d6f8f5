import pytest
import torch
from torch.testing import assert_close

from trl_explore.functional.images import (
    center_crop,
    random_crop,
    random_intensity,
    random_overlay,
    random_shift,
)


def windows_of(image, height, width):
    return image.unfold(1, height, 1).unfold(2, width, 1).permute(1, 2, 0, 3, 4).flatten(0, 1)


@pytest.mark.parametrize("kind", ["bytes", "floats", "with gradients", "strided"])
def test_a_shift_is_a_window_of_the_padded_image_and_a_crop_one_of_the_image(kind):
    images = torch.randint(256, (300, 2, 6, 7), dtype=torch.uint8)
    images = images if kind == "bytes" else images.float().requires_grad_(kind == "with gradients")
    if kind == "strided":
        images = images.contiguous(memory_format=torch.channels_last)
    padded = torch.nn.functional.pad(images.float(), (1, 1, 1, 1), mode="replicate")
    for results, sources, choices in (
        (random_shift(images, 1), padded, 9),
        (random_crop(images, (5, 4)), images, 8),
    ):
        assert (results.dtype, results.requires_grad) == (images.dtype, images.requires_grad)
        found = [
            (windows_of(source, *result.shape[1:]) == result).flatten(1).all(1).nonzero().item()
            for result, source in zip(results, sources, strict=True)
        ]
        assert set(found) == set(range(choices))


def test_the_centre_crop():
    assert center_crop(torch.arange(16).view(1, 1, 4, 4), 2).flatten().tolist() == [5, 6, 9, 10]


def test_intensity_is_one_bounded_gain_an_image_and_bytes_do_not_wrap():
    gains = random_intensity(torch.ones(2000, 2, 3, 3), 0.1).flatten(1)
    assert gains.eq(gains[:, :1]).all()
    assert_close((gains.min().item(), gains.max().item()), (0.8, 1.2))
    assert gains.std().item() == pytest.approx(0.096, abs=0.005)
    bright = random_intensity(torch.full((2000, 1, 1, 1), 250, dtype=torch.uint8), 0.1)
    assert (bright.min(), bright.max()) == (200, 255)


@pytest.mark.parametrize(("top", "dtype"), [(1, torch.float32), (255, torch.uint8)])
def test_an_overlay_takes_at_most_its_share_and_half_of_it_on_average(top, dtype):
    dark = random_overlay(torch.zeros(2000, 2, 10, 13, dtype=dtype), 0.4)
    bright = random_overlay(torch.full((2000, 2, 10, 13), top, dtype=dtype), 0.4)
    assert dark.dtype == dtype and dark[:, 0].equal(dark[:, 1])
    assert dark.max() <= 0.4 * top and bright.min() >= 0.6 * top
    assert dark.float().mean() / top == pytest.approx(0.1, abs=0.005)
    assert bright.float().mean() / top == pytest.approx(0.9, abs=0.005)
    assert random_overlay(dark, 0.0).equal(dark)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda images: random_crop(images, 9), "Cannot crop 9x9"),
        (lambda images: random_shift(images[0], 1), r"\[N, C, H, W\]"),
        (lambda images: random_shift(images, -1), "negative"),
        (lambda images: random_intensity(images.long()), "uint8 or float"),
        (lambda images: random_overlay(images.long(), 0.5), "uint8 or float"),
        (lambda images: random_overlay(images, 1.0), "below 1"),
    ],
)
def test_a_mistake_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(2, 1, 8, 8))
