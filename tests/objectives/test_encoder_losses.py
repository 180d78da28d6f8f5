"""What every self-supervised loss promises, and then what is special to each."""

import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from tests.toy_envs import Noise
from trl_explore import objectives as O
from trl_explore.envs import GymVectorEnv, Labyrinth
from trl_explore.modules import ConvEncoder

LOSSES = {
    O.CPCLoss: {"hidden_size": 32},
    O.CURLLoss: {},
    O.IICLoss: {"clusters": 4, "heads": 2, "overclustering": 2, "select_after": 100},
    O.InverseDynamicsLoss: {},
    O.STDIMLoss: {},
    O.WMSELoss: {"max_shift": 0},
}
every_loss = pytest.mark.parametrize("kind", LOSSES)
SHAPE, LAYERS, MOVES = (1, 36, 36), [(8, 6, 6), (16, 3, 3), (16, 1, 1)], torch.tensor([-1, 0, 1])


def env_of(shape=SHAPE, actions=None):
    make = [lambda: Noise(spaces.Box(0, 255, shape, np.uint8), actions or spaces.Discrete(3))] * 4
    return GymVectorEnv(SyncVectorEnv(make))


def make(kind, encoder=None, **options):
    encoder = encoder or ConvEncoder(SHAPE, 8, LAYERS)
    return kind.from_env(env_of(), encoder, **LOSSES[kind] | options)


def dimmers(rows, steps):
    """Each row has a backdrop of its own, and a lamp that the actions turn up and down."""
    action = torch.randint(3, (rows, steps))
    level = torch.cat([torch.randint(-2, 3, (rows, 1)), MOVES[action]], 1).cumsum(1)
    frames = torch.zeros(rows, steps + 1, *SHAPE)
    frames[..., :18, :] = torch.rand(rows, 1, 1, 1, 6).repeat_interleave(6, -1)
    frames[..., 18:, :] = 0.5 + 0.08 * level[..., None, None, None]
    frames = (255 * frames.clamp(0, 1)).byte()
    after = {"observation": frames[:, 1:], "done": torch.zeros(rows, steps, 1, dtype=torch.bool)}
    values = {"observation": frames[:, :-1], "action": action, "next": after}
    return TensorDict(values, [rows, steps]).clone()


def total(results):
    return sum(value for name, value in results.items() if name.startswith("loss_"))


# The figure, its value at chance on 256 pairs, what counts as chance, and what counts as learned.
SCORES = {
    O.CPCLoss: ("cpc_accuracy", 1 / 256, 0.02, 0.05),
    O.CURLLoss: ("curl_accuracy", 1 / 256, 0.02, 0.05),
    O.IICLoss: ("iic_information", 0, 0.04, 0.6),
    O.InverseDynamicsLoss: ("inverse_dynamics_accuracy", 1 / 3, 0.1, 0.7),
    O.STDIMLoss: ("stdim_global_accuracy", 1 / 256, 0.005, 0.015),
    O.WMSELoss: ("loss_wmse", 2, 0.4, 1),
}


@every_loss
@pytest.mark.slow_except(kind="CPCLoss")
def test_it_beats_chance_on_structure_and_stays_at_chance_on_shuffled_held_out_pairs(kind):
    loss, (figure, chance, near, learned) = make(kind), SCORES[kind]
    getattr(loss.encoder, "trunk", loss.encoder).standardize_on(dimmers(64, 1)["observation"])
    loss.restart()
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-3)
    for _ in range(300):
        optimizer.zero_grad()
        total(loss(dimmers(64, 1))).backward()
        optimizer.step()
        loss.after_update()
    held_out = dimmers(256, 1)
    with torch.no_grad():
        assert abs(loss(held_out)[figure] - chance) > abs(learned - chance)
        if kind is O.CURLLoss:  # Its pairs are two views, so each view gets its own order.
            loss.augment = lambda images: images[torch.randperm(len(images))]
        held_out["next"] = held_out["next"][torch.randperm(256)]
        assert abs(loss(held_out)[figure] - chance) < near


@every_loss
@pytest.mark.parametrize("rows", [2, 16])
def test_identical_frames_and_a_batch_smaller_than_the_embedding_stay_finite(kind, rows):
    for batch in (dimmers(rows, 1), dimmers(rows, 1).fill_("observation", 7)):
        batch["next", "observation"] = batch["observation"]
        loss = make(kind, ConvEncoder(SHAPE, 32, LAYERS))
        total(results := loss(batch)).backward()
        assert all(value.isfinite() for value in results.values())
        assert all(x.grad is None or x.grad.isfinite().all() for x in loss.parameters())
    with pytest.raises(ValueError, match="a batch of 2 or more"):
        loss(dimmers(1, 1))


@every_loss
@pytest.mark.slow_except(kind=["CPCLoss", "CURLLoss"])
def test_it_compiles_whole_and_agrees_with_eager(kind):
    eager = make(kind)
    twin = copy.deepcopy(eager)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for seed in range(3):
            batch, results = dimmers(4, 3), []
            for function, loss in ((eager, eager), (compiled, twin)):
                torch.manual_seed(seed)
                total(figures := function(batch)).backward()
                loss.after_update()
                results.append((figures.to_dict(), [x.grad for x in loss.parameters()]))
            assert_close(*results)
    assert_close(eager.state_dict(), twin.state_dict())


@every_loss
def test_padding_counts_for_nothing(kind):
    options = {"augment": lambda images: images} if kind is O.CURLLoss else {}
    loss, batch = make(kind, **options), dimmers(6, 3)
    expected = loss(batch[:4])
    batch["collector", "mask"] = (torch.arange(6) < 4)[:, None].expand(6, 3)
    batch["action"][4:] = 99
    assert_close(loss(batch).to_dict(), expected.to_dict(), atol=1e-4, rtol=1e-3)
    assert total(loss(batch.fill_(("collector", "mask"), False))) == 0


@every_loss
def test_it_takes_any_encoder_nested_keys_and_vectors(kind):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(1, 4, 9, 9), nn.ReLU(inplace=True))
            self.out = nn.Linear(64, 5)

        def forward(self, images):
            return self.out(self.body(images / 255).flatten(1))

    loss, batch = make(kind, encoder := Own()), dimmers(4, 3)
    for prefix in ((), ("next",)):
        batch.rename_key_((*prefix, "observation"), (*prefix, "agent", "view"))
    with pytest.raises(KeyError, match="reads 'observation', but the keys are"):
        loss(batch)
    loss.set_keys(observation=("agent", "view"))
    total(loss(batch)).backward()
    assert encoder.body[0].weight.grad.any()
    maze = Labyrinth(num_envs=4)
    assert total(kind.from_env(maze, **LOSSES[kind])(maze.rollout(5))).isfinite()


@pytest.mark.parametrize("kind", [kind for kind in LOSSES if kind is not O.IICLoss])
def test_reduction_none_gives_one_loss_a_step(kind):
    assert total(make(kind, reduction="none")(dimmers(4, 3))).shape == (4, 3)


def test_stdim_equals_a_loop_over_positions():
    loss, batch = make(O.STDIMLoss), dimmers(5, 1)[:, 0]
    first, later = (batch[key] / 255 for key in ("observation", ("next", "observation")))
    local, ahead = (loss.encoder.convolutions[:3](frames) for frames in (first, later))
    whole, expected = loss.heads.from_global(loss.encoder(first)), torch.zeros(2)
    for y, x in np.ndindex(2, 2):
        for place, query in enumerate([whole, loss.heads.from_local(local[:, :, y, x])]):
            scores = query @ ahead[:, :, y, x].T
            expected[place] += nn.functional.cross_entropy(scores, torch.arange(5)) / 4
    results = loss(batch)
    assert_close(torch.stack([results["loss_stdim_global"], results["loss_stdim_local"]]), expected)
    with pytest.raises(ValueError, match=r"local_layer is 'oops'.*convolutions\.0"):
        make(O.STDIMLoss, local_layer="oops")


def test_cpc_equals_a_loop_that_restarts_with_each_episode_and_never_predicts_a_reset():
    loss, batch = make(O.CPCLoss), env_of().rollout(12, break_when_any_done=False)
    assert batch["next", "done"][:, :-1].any()
    predictor, predictions, targets = loss.predictor, [], []
    for row in batch:
        context = torch.zeros(32)
        for t, step in enumerate(row):
            inputs = [loss.encoder(step["observation"]).relu(), torch.eye(3)[step["action"]]]
            context = predictor.gru(torch.cat(inputs), context)
            if t == 11 or not step["next", "done"]:
                predictions.append(predictor.head(context))
                targets.append(loss.encoder(step["next", "observation"]))
            context = context * ~step["next", "done"]
    scores = torch.stack(predictions) @ torch.stack(targets).T
    expected = nn.functional.cross_entropy(scores, torch.arange(len(scores)))
    assert_close(loss(batch)["loss_cpc"], expected)


def test_inverse_dynamics_skips_pairs_with_a_gap_and_takes_continuous_actions():
    loss, batch = make(O.InverseDynamicsLoss), dimmers(6, 1)[:, 0]
    expected = loss(batch[:3]).to_dict()
    assert_close(loss(batch.set("gap", torch.tensor([1, 1, 1, 2, 3, 2]))).to_dict(), expected)
    env = env_of(actions=spaces.Box(-1, 1, (2,)))
    results = O.InverseDynamicsLoss.from_env(env)(env.rollout(3, break_when_any_done=False))
    assert list(results.keys()) == ["loss_inverse_dynamics"]


def test_iic_averages_all_heads_and_keeps_the_one_that_was_best_of_late():
    loss = make(O.IICLoss, heads=3, select_after=4, window=2)
    results = loss(batch := dimmers(8, 1))
    main, many = loss.encoder.all_heads(loss._pairs(batch))
    assert (main.shape, many.shape) == ((3, 16, 4), (16, 8))
    assert -math.log(8) <= results["loss_iic"] <= 1e-6
    chosen = []
    for information in ([0, 9, 0], [0, 9, 0], [0, 0, 1], [0, 0, 1], [9, 0, 0], [9, 0, 0]):
        loss.heads.latest.copy_(torch.tensor(information))
        loss.after_update()
        chosen.append(loss.encoder.selected.item())
    assert chosen == [0, 0, 0, 2, 2, 2]
    assert_close(loss.encoder(batch["observation"][:, 0]), main[2, :8])


def test_the_key_encoder_moves_by_its_rate_and_gets_no_gradient():
    loss = make(O.CURLLoss, key_update_rate=0.25)
    key, before = loss.heads.key_encoder.linear.bias, loss.encoder.linear.bias.clone()
    total(loss(dimmers(4, 1))).backward()
    loss.encoder.linear.bias.data += 1
    loss.after_update()
    assert key.grad is None and loss.heads.bilinear.weight.grad.any()
    assert_close(key, before + 0.25)


def test_curls_cosine_score_against_literal_numbers():
    encoder = nn.Linear(2, 2, bias=False)
    nn.init.eye_(encoder.weight)
    batch = TensorDict(observation=torch.tensor([[3.0, 0.0], [0.0, 5.0]]), batch_size=[2])
    loss = O.CURLLoss(encoder, 2, temperature=0.5)(batch)["loss_curl"]
    assert loss.item() == pytest.approx(math.log(1 + math.e**-2))
    blind = O.CURLLoss(encoder, 2, augment=torch.ones_like)(batch)["loss_curl"]
    assert blind.item() == pytest.approx(math.log(2))


@every_loss
@pytest.mark.cuda
def test_it_trains_through_a_cuda_graph(kind):
    from trl_explore.runs import Accelerator, Optimizer

    loss, fast = make(kind).cuda(), Accelerator(torch.device("cuda", 0))
    update = fast.update(loss, Optimizer({loss: 1e-3}, eps=1e-8), after=loss.after_update)
    losses = [total(update(dimmers(32, 2))).item() for _ in range(100)]
    assert sum(losses[-10:]) < sum(losses[:10])
