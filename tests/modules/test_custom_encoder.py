import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.data import Bounded, Categorical, Unbounded

from tests.own_parts import Small
from trl_explore.modules import CustomEncoder
from trl_explore.modules.custom_encoder import update_batch_norm
from trl_explore.runs import Accelerator, Optimizer
from trl_explore.transforms.networks import embed


class Recorder(nn.Flatten):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape


def full(shape, value, dtype=torch.uint8):
    return torch.full(shape, value, dtype=dtype)


@pytest.mark.parametrize(
    ("spec", "observation", "shape", "first"),
    [
        (Bounded(0, 255, (40, 50, 3), dtype=torch.uint8), full((40, 50, 3), 51), (3, 40, 50), 0.2),
        (Bounded(0, 255, (84, 84), dtype=torch.uint8), full((84, 84), 255), (1, 84, 84), 1),
        (Bounded(0, 255, (24, 24, 3), dtype=torch.uint8), full((24, 24, 3), 51), (3, 24, 24), 0.2),
        (Bounded(0, 255, (1, 40, 40)), full((1, 40, 40), 51, torch.float32), (1, 40, 40), 0.2),
        (Bounded(0, 10, (7, 7, 3), dtype=torch.uint8), full((7, 7, 3), 9), (7, 7, 3), 9),
        (Unbounded(3, dtype=torch.float64), full((3,), 7, torch.float64), (3,), 7),
        (Categorical(5), torch.tensor(0), (5,), 1),
    ],
)
def test_the_network_gets_floats_of_the_shape_that_it_was_built_for(
    spec, observation, shape, first
):
    encoder = CustomEncoder(Recorder, spec)
    features = encoder(observation.expand(2, 3, *spec.shape))
    assert encoder.network.shape == shape and features.shape == (2, 3, encoder.out_features)
    assert_close(features[..., 0], torch.full((2, 3), float(first)))


def test_channels_come_first():
    image = torch.tensor([0, 51, 255], dtype=torch.uint8).expand(1, 40, 40, 3)
    encoder = CustomEncoder(Recorder, Bounded(0, 255, (40, 40, 3), dtype=torch.uint8))
    assert_close(encoder(image).view(3, -1).mean(1), torch.tensor([0, 0.2, 1]))


def test_batch_norm_and_dropout_act_only_in_a_pass_with_gradients():
    encoder, batch = CustomEncoder(Small, Unbounded(3)), torch.randn(16, 3)
    with torch.no_grad():
        assert encoder(batch[:1]).allclose(encoder(batch)[:1], atol=1e-6)
    assert encoder.network.norm.num_batches_tracked == 0 and encoder.network.training
    assert (encoder(batch) == 0).any() and encoder.network.norm.num_batches_tracked == 1


def test_updating_the_statistics_leaves_out_padding_and_dropout():
    encoder, batch = CustomEncoder(Small, Unbounded(3)).eval(), torch.ones(2, 2, 3)
    batch[0, 0], random_state = torch.nan, torch.get_rng_state()
    update_batch_norm(encoder, batch, batch[..., 0].isfinite(), 1)
    expected = 0.1 * 3 * encoder.network.linear(torch.ones(3))
    assert_close(encoder.network.norm.running_mean, expected)
    assert torch.get_rng_state().equal(random_state) and not encoder.network.norm.training


def test_a_layer_that_was_built_in_eval_mode_stays_in_it():
    def frozen(shape):
        return nn.Sequential(nn.BatchNorm1d(3).eval(), nn.Dropout())

    encoder = CustomEncoder(frozen, Unbounded(3)).eval().train()
    assert [layer.training for layer in encoder.network] == [False, True]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("compiler", ["traced", "torch"])
def test_a_compiled_update_moves_the_statistics_as_an_eager_one_does(compiler, backend):
    def normed(shape):
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))

    def train(**options):
        torch.manual_seed(0)
        agents, bonuss = encoders = nn.ModuleList(CustomEncoder(normed, Unbounded(3)) for _ in "ab")

        def objective(batch):
            update_batch_norm(bonuss, batch["x"], None, 1)  # Nothing reads this pass's output.
            features = agents(batch["x"]) + embed(bonuss, batch["x"])
            return TensorDict(loss_all=(features - batch["x"][:, :1]).square().mean())

        optimizer = Optimizer({encoders: 0.1}, eps=1e-8, kind="sgd")
        update = Accelerator(torch.device("cpu"), **options).update(objective, optimizer)
        for batch in torch.randn(3, 8, 3):
            update(TensorDict(x=batch, batch_size=[8]))
        return encoders.state_dict()

    assert_close(train(compiler=compiler, backend=backend), train(compile=False))
