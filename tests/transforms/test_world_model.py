import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchrl.envs import GymEnv

from trl_explore.envs import Labyrinth
from trl_explore.objectives import IntrinsicLoss
from trl_explore.transforms import LatentWorldModelReward


def test_the_bonus_is_the_mean_squared_error_of_a_plain_recurrent_model_on_any_encoder():
    env, encoder = Labyrinth(2, max_steps=5), nn.Sequential(nn.Linear(4, 6), nn.Tanh())
    bonus = LatentWorldModelReward.from_env(env, encoder=encoder, hidden_size=8)
    rollout = env.append_transform(bonus).rollout(12, break_when_any_done=False)
    model, state = bonus.predictor, torch.zeros(8)
    for step in bonus(rollout)[0]:
        inputs = torch.cat([encoder(step["observation"]), torch.eye(4)[step["action"]]])
        state = nn.GRUCell.forward(model.gru, model.input(inputs).relu(), state)
        error = (model.head(state) - encoder(step["next", "observation"])).square().mean()
        assert_close(step["next", "intrinsic_reward_raw"][0], error)
        state = state * ~step["next", "done"]
    IntrinsicLoss(bonus)(rollout)["loss_world_model"].backward()
    assert all(weight.grad is None for weight in encoder.parameters())
    assert all(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize(("prediction", "loss"), [("sigmoid", 0.25), ("binary", math.log(2))])
def test_an_undecided_prediction_of_bits(prediction, loss):
    env = Labyrinth()
    bonus = LatentWorldModelReward.from_env(env, prediction=prediction)
    for weight in bonus.predictor.head[-1].parameters():
        nn.init.zeros_(weight)
    rollout = env.append_transform(bonus).rollout(5)
    assert rollout["next", "intrinsic_reward_raw"].eq(0.25).all()
    assert IntrinsicLoss(bonus)(rollout)["loss_world_model"].item() == pytest.approx(loss)


def test_an_observation_that_is_one_integer_is_read_as_a_category():
    env = GymEnv("FrozenLake-v1", categorical_action_encoding=True)
    bonus = LatentWorldModelReward.from_env(env, update_stats=False)
    assert bonus.encoder.out_features == 16
    rollout = env.append_transform(bonus).rollout(20, break_when_any_done=False)
    expected = rollout["next", "intrinsic_reward"]
    assert_close(bonus(rollout)["next", "intrinsic_reward"], expected)


def test_scoring_leaves_an_encoders_batch_statistics_and_mode_alone():
    env, encoder = Labyrinth(num_envs=2), nn.BatchNorm1d(4)
    bonus = LatentWorldModelReward.from_env(env, encoder=encoder, start_state="initial")
    bonus(env.rollout(5))
    assert encoder.training and encoder.num_batches_tracked == 0
