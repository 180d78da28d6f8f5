import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.data import Bounded, Categorical, OneHot, Unbounded

from trl_explore.envs import Labyrinth
from trl_explore.modules import (
    ActionEncoder,
    ConvEncoder,
    FlatEncoder,
    RecurrentQActor,
    RecurrentQNetwork,
    default_encoder,
    epsilon_ladder,
)
from trl_explore.transforms import AgentMemory


def small_network():
    return RecurrentQNetwork(FlatEncoder((4,)), 4, hidden_size=8, head_size=8)


def test_dueling_heads_put_the_mean_q_value_in_the_value_head():
    network, state = small_network(), torch.randn(5, 8)
    assert_close(network.q_values(state).mean(-1, keepdim=True), network.value(state))


def test_the_ladder_runs_from_the_base_to_its_eighth_power():
    assert_close(epsilon_ladder(8), 0.4 ** torch.arange(1.0, 9.0))
    assert_close(epsilon_ladder(1), torch.tensor([0.4]))


@pytest.mark.parametrize("compiled", [False, True])
def test_each_env_explores_at_its_own_rate_with_fresh_noise_and_follows_changes(compiled):
    actor = RecurrentQActor(small_network(), torch.tensor([0.0, 0.4, 1.0]))
    act = torch.compile(actor, fullgraph=True, backend="aot_eager") if compiled else actor
    state = Labyrinth(num_envs=3).append_transform(AgentMemory(8)).reset().expand(4000, 3)
    state["observation"] = torch.ones(4000, 3, 4)
    first, second = act(state.clone())["action"], act(state.clone())["action"]
    greedy = first[0, 0]
    assert_close((first != greedy).float().mean(0), torch.tensor([0, 0.3, 0.75]), atol=0.03, rtol=0)
    assert not torch.equal(first, second)
    actor.epsilon.zero_()
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        actor.network.advantage[-1].bias[(greedy + 1) % 4] += 100
        with torch.enable_grad():
            assert (act(state.clone())["action"] == (greedy + 1) % 4).all()


def test_acting_without_a_recurrent_state_is_an_error():
    with pytest.raises(KeyError, match="Append AgentMemory"):
        RecurrentQActor(small_network(), 0.1)(TensorDict(observation=torch.zeros(4)))


def test_stepwise_acting_agrees_with_a_scan_over_the_rollout():
    network = small_network()
    env = Labyrinth(2, num_envs=5, max_steps=9).append_transform(AgentMemory(8))
    steps = env.rollout(30, RecurrentQActor(network, 1.0), break_when_any_done=False)
    starts = steps["is_init"].squeeze(-1)
    assert len({tuple(row) for row in starts.tolist()}) > 1
    inputs = network.embed(steps["observation"], steps["prev_action"], steps["prev_reward"])
    assert_close(
        network.gru.scan(inputs, torch.ones(5, 8), starts), steps["next", "recurrent_state"]
    )
    assert steps["prev_action"][starts].eq(0).all() and steps["prev_reward"][starts].eq(0).all()
    goes_on = ~starts[:, 1:]
    assert torch.equal(
        steps["prev_action"][:, 1:].argmax(-1)[goes_on], steps["action"][:, :-1][goes_on]
    )


def test_actions_of_every_kind_become_float_vectors():
    assert ActionEncoder(Categorical(3))(torch.tensor([2])).tolist() == [[0, 0, 1]]
    assert ActionEncoder(OneHot(2))(torch.tensor([[True, False]])).tolist() == [[1, 0]]
    assert ActionEncoder(Unbounded(1))(torch.tensor([[0.5]]).double()).tolist() == [[0.5]]


def test_bytes_are_scaled_and_small_codes_are_not():
    for high, expected in ((255, 5 / 255), (10, 5.0)):
        encoder = default_encoder(Bounded(0, high, (1,), dtype=torch.uint8), 8)
        assert encoder(torch.tensor([5], dtype=torch.uint8)).item() == pytest.approx(expected)


def test_images_give_the_same_embedding_in_either_layout_and_dtype():
    first, last = ConvEncoder((3, 40, 44), 6), ConvEncoder((40, 44, 3), 6)
    last.load_state_dict(first.state_dict())
    images = torch.randint(256, (2, 3, 40, 44), dtype=torch.uint8)
    assert_close(first(images), last(images.permute(0, 2, 3, 1) / 255))


def test_standardizing_removes_a_still_background():
    sprites = torch.randint(50, (16, 1, 40, 40), dtype=torch.uint8)
    encoder, embeddings = ConvEncoder((1, 40, 40), 6), []
    for background in (0, torch.randint(200, (40, 40), dtype=torch.uint8)):
        encoder.standardize_on(sprites + background)
        embeddings.append(encoder(sprites + background))
    assert_close(*embeddings)
