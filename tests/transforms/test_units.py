import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded

from trl_explore.modules.encoders import DiscreteEncoder
from trl_explore.modules.specs import ImageSpec
from trl_explore.transforms import MixRewards, ObservationView, RewardScale


@pytest.mark.parametrize(("unit", "offset"), [(1000, 500), (1e-6, 0), (1, 1e3)])
def test_any_units_give_what_unit_sized_ones_do(unit, offset):
    values, view = torch.randn(5, 40, 3), ObservationView(Unbounded(3))
    for batch in values:
        view.update(unit * batch + offset)
    expected = (values - values.mean((0, 1))) / values.std((0, 1), correction=0)
    torch.testing.assert_close(view(unit * values + offset), expected, atol=1e-3, rtol=0)


def test_far_values_stay_in_order_and_constant_ones_are_scaled_by_their_range():
    view = ObservationView(Bounded(0, 1000, (2,)))
    view.update(torch.tensor([[0.0, 0.0], [2.0, 0.0]]))
    seen = view(torch.tensor([[11.0, 500.0], [1011.0, 0.0]]))
    torch.testing.assert_close(seen, torch.tensor([[10, 0.5], [17.6009, 0]]))


def test_only_measurements_are_standardised_and_only_update_moves_them():
    spec = Composite(
        arm=Unbounded(1),
        room=Categorical(9),
        camera=ImageSpec(0, 255, (1, 3, 3), dtype=torch.uint8),
        heat=ImageSpec(-torch.inf, torch.inf, (2, 3, 3)),
    )
    seen, view = spec.zero((50,)), ObservationView(spec)
    seen.update({"arm": 9 * torch.rand(50, 1), "room": torch.arange(50) % 9})
    seen["heat"] = torch.randn(50, 2, 3, 3) * torch.tensor([1e3, 1e-3]).view(2, 1, 1)
    assert view(seen)["arm"].equal(seen["arm"])
    view.update(seen)
    after = view(seen)
    assert after["room"].equal(seen["room"]) and after["camera"].equal(seen["camera"])
    torch.testing.assert_close(after["heat"].std((0, 2, 3), correction=0), torch.ones(2))
    assert ObservationView(spec, [("room",)])(seen).equal(seen["room"])


def test_a_rare_reward_is_not_blown_up_and_each_task_has_its_own_scale():
    scale, rewards = RewardScale(tasks=3), torch.zeros(3, 10_000)
    rewards[0, 0], rewards[1, ::2] = -5e3, 2e-3
    scale.update(rewards, rewards)
    torch.testing.assert_close(
        scale(rewards[:, :1].repeat(2, 1))[:, 0], torch.tensor([-10.0, 2, 0] * 2)
    )
    assert scale.factor[2] == 1


def test_a_stream_is_clipped_in_its_own_units_and_then_scaled():
    scale = RewardScale()
    scale.factor.fill_(0.1)
    mix = MixRewards(clip_streams={"reward": 20}, scales={"reward": scale})
    step = mix(TensorDict(next={"reward": [50.0], "intrinsic_reward": [3.0]}))
    assert (step["next", "total_reward"], step["next", "reward"]) == (5, 50)


def test_each_discrete_entry_has_a_table_of_its_own():
    encoder = DiscreteEncoder((2,), [2, 3], 4)
    assert encoder(torch.tensor([[1, 1]]))[0].equal(encoder.table[1] + encoder.table[3])
