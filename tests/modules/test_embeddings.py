import pytest
import torch
from torchrl.data import Bounded

from trl_explore.modules.encoders import GridEncoder, learned_encoder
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
