import itertools

import pytest
import torch
from torchrl.data import Bounded

from trl_explore.functional.images import local_contrast
from trl_explore.modules.encoders import ConvEncoder, GridEncoder, learned_encoder
from trl_explore.modules.flat import one_hot_columns


@pytest.mark.parametrize("classes", [[5], [11, 6, 3], [40, 40, 3, 60]])
def test_a_grids_lookup_equals_a_linear_layer_on_one_hot_codes(classes):
    encoder = GridEncoder((3, 4, len(classes)), classes, 6)
    grids = torch.stack([torch.randint(count, (2, 5, 3, 4)) for count in classes], -1).byte()
    plain = encoder.mlp((one_hot_columns(grids, classes) @ encoder.codes).flatten(2))
    results = [encoder(grids), plain]
    torch.testing.assert_close(*results)
    grads = [torch.autograd.grad(x.square().sum(), encoder.codes)[0] for x in results]
    torch.testing.assert_close(*grads)


def test_presence_adds_each_kind_in_view_once_and_layer_norm_standardises_both_layers():
    encoder = GridEncoder((1, 3, 2), [3, 2], 6, hidden_size=5, presence=True, layer_norm=True)
    grid = torch.tensor([[[2, 1], [0, 1], [2, 1]]]).byte()  # The kinds 5, 1 and 5.

    def standardised(x):
        return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt()

    first, _, last = encoder.mlp
    hidden = first((one_hot_columns(grid, [3, 2]) @ encoder.codes).flatten())
    hidden = standardised(hidden + encoder.present[1] + encoder.present[5])
    torch.testing.assert_close(encoder(grid[None])[0], standardised(last(hidden.relu())))


def test_with_layer_norm_an_unfamiliar_image_has_an_embedding_of_the_usual_size():
    encoder = learned_encoder(Bounded(0, 255, (1, 40, 40), dtype=torch.uint8), 16, layer_norm=True)
    encoder.standardize_on(torch.zeros(4, 1, 40, 40, dtype=torch.uint8))
    embeddings = encoder(torch.randint(256, (2, 3, 1, 40, 40), dtype=torch.uint8))
    torch.testing.assert_close(embeddings.var(2, correction=0), torch.ones(2, 3), atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [(2, 1, 8, 12), (1, 3, 7, 9)])
def test_local_contrast_divides_by_the_mean_of_the_nine_blocks_around(shape):
    images, expected = torch.randn(shape), torch.empty(shape)
    for y, x in itertools.product(*map(range, shape[2:])):
        rows, columns = (slice(max(0, at // 2 * 2 - 2), at // 2 * 2 + 4) for at in (y, x))
        around = images[..., rows, columns].abs().sum((2, 3)) / 36
        expected[..., y, x] = images[..., y, x] / (around + 0.02)
    torch.testing.assert_close(local_contrast(images), expected)


def test_with_local_contrast_a_faint_dot_outweighs_a_bright_sprite_where_a_rare_scene_has_a_wall():
    encoder = ConvEncoder((1, 40, 40), None, layers=[])
    encoder.local_contrast, frames = True, torch.zeros(10, 1, 40, 40, dtype=torch.uint8)
    frames[0, :, :, :10] = 120
    encoder.standardize_on(frames)
    frames[1, 0, 20, 5], frames[1, 0, 20:26, 30:36] = 30, 200
    seen = encoder(frames[1]).view(40, 40)
    assert seen[20, 5] > 4 * seen[:, 20:].max() > 0
