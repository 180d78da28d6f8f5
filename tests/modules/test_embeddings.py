import pytest
import torch

from trl_explore.modules import GridEncoder
from trl_explore.modules.encoders import one_hot_columns


@pytest.mark.parametrize("classes", [[5], [11, 6, 3], [40, 40, 3, 60]])
def test_a_grids_lookup_equals_a_linear_layer_on_one_hot_codes(classes):
    encoder = GridEncoder((3, 4, len(classes)), classes, 6)
    grids = torch.stack([torch.randint(count, (2, 5, 3, 4)) for count in classes], -1).byte()
    plain = encoder.mlp((one_hot_columns(grids, classes) @ encoder.codes).flatten(2))
    results = [encoder(grids), plain]
    torch.testing.assert_close(*results)
    grads = [torch.autograd.grad(x.square().sum(), encoder.codes)[0] for x in results]
    torch.testing.assert_close(*grads)
