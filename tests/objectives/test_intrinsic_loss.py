import pytest
import torch
from torch.testing import assert_close

from trl_explore.envs import Labyrinth
from trl_explore.objectives import IntrinsicLoss
from trl_explore.transforms import LatentWorldModelReward

LOSS = "loss_world_model"


@pytest.fixture
def scored():
    env = Labyrinth(num_envs=3)
    bonus = LatentWorldModelReward.from_env(env, hidden_size=8)
    return bonus, env.append_transform(bonus).rollout(8)


def test_each_sequence_takes_its_own_importance_weight(scored):
    bonus, batch = scored
    errors = batch["next", "intrinsic_reward_raw"].squeeze(-1)
    batch["priority_weight"] = torch.tensor([[1.0], [0.0], [0.5]]).expand(3, 8)
    assert_close(IntrinsicLoss(bonus)(batch)[LOSS], (errors[0] + 0.5 * errors[2]).sum() / 24)


def test_the_burn_in_warms_the_state_and_gets_no_gradient(scored):
    bonus, batch = scored
    inputs = []
    bonus.predictor.input.register_forward_hook(lambda _, __, output: inputs.append(output))
    losses = IntrinsicLoss(bonus, burn_in=3, reduction="none")(batch)[LOSS]
    assert_close(losses, batch["next", "intrinsic_reward_raw"][:, 3:, 0])
    assert [(part.shape[1], part.requires_grad) for part in inputs] == [(3, False), (5, True)]


def test_only_rescoring_touches_the_batch_and_the_statistics(scored):
    bonus, batch = scored
    batch = batch.exclude(("next", "intrinsic_reward"))
    count = bonus.normalizer.moments.count.clone()
    IntrinsicLoss(bonus)(batch)
    assert "intrinsic_reward" not in batch["next"] and bonus.normalizer.moments.count == count
    IntrinsicLoss(bonus, rescore=True)(batch)
    assert "intrinsic_reward" in batch["next"] and bonus.normalizer.moments.count > count


def test_summing_over_time_gives_the_mean_of_each_sequences_sum(scored):
    bonus, batch = scored
    sums = batch["next", "intrinsic_reward_raw"][:, 3:, 0].sum(1)
    assert_close(IntrinsicLoss(bonus, burn_in=3, sum_over_time=True)(batch)[LOSS], sums.mean())
