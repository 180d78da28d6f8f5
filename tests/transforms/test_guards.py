"""Uses of a bonus that would otherwise go wrong in silence."""

import pytest
import torch
from torch import nn
from torchrl.envs import GymEnv, InitTracker, ParallelEnv

from trl_explore import transforms as T

BONUS, RAW = ("next", "intrinsic_reward"), ("next", "intrinsic_reward_raw")


class Refusal(T.RNDReward):
    """Hands its own refusal to the parent process, as a reward of -1."""

    def _reset(self, asked, first):
        try:
            return super()._reset(asked, first)
        except RuntimeError as error:
            self.scale.fill_(-1.0 if "worker process" in str(error) else 1.0)
            self.allow_in_workers = True
            return super()._reset(asked, first)


@pytest.mark.parametrize("allowed", [False, True])
def test_a_learned_bonus_refuses_a_worker_process(allowed):
    def make():
        env = GymEnv("CartPole-v1")
        bonus = Refusal.from_env(env)
        bonus.allow_in_workers = allowed
        return env.append_transform(bonus)

    assert make().rollout(2)[BONUS].gt(0).all()
    workers = ParallelEnv(1, make, mp_start_method="fork")
    try:
        assert workers.rollout(2)[BONUS].gt(0).all() == allowed
    finally:
        workers.close()


@pytest.mark.parametrize("kind", [T.ICMReward, T.DisagreementReward, T.LatentWorldModelReward])
def test_an_action_past_its_bound_pays_what_the_bound_does(kind):
    env = GymEnv("MountainCarContinuous-v0").append_transform(InitTracker())
    bonus, steps = kind.from_env(env), env.rollout(4)
    paid = [bonus(steps.clone().fill_("action", size))[RAW] for size in (0.5, 1.0, 10.0)]
    assert paid[1].equal(paid[2]) and not paid[0].equal(paid[1])


def test_one_episodic_bonus_does_not_take_anothers_factor():
    env = GymEnv("CartPole-v1").append_transform(InitTracker())
    e3b, steps = T.E3BReward.from_env(env), env.rollout(5)
    counted = T.EpisodicCountReward()(steps.clone())
    assert e3b(counted)[RAW].equal(e3b(steps)[RAW])


def test_rnd_refuses_an_encoder_that_cannot_be_drawn_anew():
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, 2))

        def forward(self, observation):
            return observation @ self.weight

    with pytest.raises(ValueError, match="reset_parameters"):
        T.RNDReward.from_env(GymEnv("CartPole-v1"), encoder=Bare())


def test_counting_cells_is_refused_as_it_is_attached_to_vectors():
    with pytest.raises(ValueError, match="needs a grid"):
        GymEnv("CartPole-v1").append_transform(T.EpisodicCountReward("cells"))
