import pytest
import torch
from torch.testing import assert_close

from trl_explore.transforms import MeanStdNormalizer, ReturnNormalizer, RunningMoments


def normalize(normalizer, reward, *, update=True):
    state = {
        name: value.expand(len(reward), 1) for name, value in normalizer.initial_state().items()
    }
    return normalizer(reward, state, torch.zeros_like(reward).bool(), None, update=update)[0]


def test_moments_equal_those_of_all_the_data_however_it_is_cut():
    values, moments = 1e3 + torch.randn(100, dtype=torch.float64), RunningMoments()
    for part in values.split([1, 1, 60, 38]):
        moments.update(part)
    assert_close((moments.mean[0], moments.std[0]), (values.mean(), values.std(correction=0)))


def test_momentum_discounts_earlier_batches_without_a_bias_towards_the_start():
    moments = RunningMoments(momentum=0.5)
    moments.update(torch.tensor([3.0]))
    assert moments.mean == 3
    moments.update(torch.tensor([6.0]))
    assert (moments.mean.item(), moments.variance.item()) == pytest.approx((5.0, 2.0))


def test_the_count_goes_on_past_float32s_last_integer():
    moments = RunningMoments()
    moments.count.fill_(2**24)
    moments.update(torch.ones(1))
    assert moments.count == 2**24 + 1


@pytest.mark.parametrize("pieces", [1, 3])
@pytest.mark.parametrize("reverse", [False, True])
def test_the_return_normalizer_runs_along_time(pieces, reverse):
    normalizer, sums = ReturnNormalizer(gamma=0.9), []
    for envs, steps in ((3, 7), (5, 5)):
        reward, starts = torch.rand(envs, steps), torch.rand(envs, steps) < 0.2
        for rewards, restarts in zip(reward.tolist(), starts.tolist(), strict=True):
            total = 0.0
            for value, restart in zip(rewards, restarts, strict=True):
                total = value + (0.0 if restart else 0.9 * total)
                sums.append(total)
        if reverse:
            reward, starts = reward.flip(0), starts.flip(0)
        state = {"return": torch.zeros(envs, 1)}
        for part, restarts in zip(reward.chunk(pieces, 1), starts.chunk(pieces, 1), strict=True):
            scaled, carried = normalizer(part, state, restarts, None, update=True)
            state = {"return": carried["return"][:, -1]}
    assert_close(scaled, part / torch.tensor(sums).std(correction=0))


@pytest.mark.parametrize("shape", [(1, 1), (4, 1)])
def test_one_sample_or_a_constant_batch_is_not_blown_up(shape):
    reward = torch.full(shape, 0.3)
    assert_close(normalize(MeanStdNormalizer(), reward), torch.zeros(shape))
    assert_close(normalize(MeanStdNormalizer(center=False), reward), reward)
    assert_close(normalize(ReturnNormalizer(), reward), reward)


@pytest.mark.parametrize("kind", [MeanStdNormalizer, ReturnNormalizer])
def test_rewards_pass_unchanged_before_the_first_update(kind):
    reward = torch.randn(2, 3)
    assert torch.equal(normalize(kind(), reward, update=False), reward)


def test_first_rewards_that_agree_by_chance_are_not_blown_up():
    scaled = normalize(MeanStdNormalizer(center=False), torch.tensor([[0.999, 1.001]]))
    assert_close(scaled, 2**0.5 * torch.tensor([[0.999, 1.001]]))
