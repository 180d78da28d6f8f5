import runpy
from pathlib import Path
from statistics import fmean
from unittest import mock

import gymnasium
import pytest
import torch

from trl_explore.envs import GraphSimulators, UserEnv

EXAMPLES = Path(__file__).parents[1] / "examples"
RANDOM_CARTPOLE = 22


def test_stock_ppo_learns_with_a_bonus():
    script = runpy.run_path(EXAMPLES / "bonus_in_stock_ppo.py")
    after = script["rollout"]["next"]
    assert script["returns"][-1] > 2 * RANDOM_CARTPOLE
    assert (after["total_reward"] > after["reward"]).all()


def test_a_new_bonus_trains():
    errors = runpy.run_path(EXAMPLES / "new_bonus.py", run_name="__main__")["errors"]
    assert sum(errors[-5:]) < sum(errors[:5]) / 2


def test_a_cleanrl_style_loop_learns_and_trains_its_bonus():
    script = runpy.run_path(EXAMPLES / "cleanrl_loop.py")
    assert fmean(script["returns"][-20:]) > 2 * RANDOM_CARTPOLE
    assert script["envs"].online.losses["loss_rnd"] > 0


def test_a_trainer_trains_its_agent_and_its_bonus():
    script = runpy.run_path(EXAMPLES / "torchrl_trainer.py")
    assert script["score"] > 2 * RANDOM_CARTPOLE
    assert script["now"] < script["then"] / 2


def test_stable_baselines3_learns_with_a_bonus_and_is_scored_without_it():
    from stable_baselines3 import PPO

    models, learn = [], PPO.learn
    with mock.patch.object(PPO, "learn", lambda *given: models.append(learn(*given))):
        score = runpy.run_path(EXAMPLES / "sb3_ppo.py")["main"](frames=48_000)
    # An untrained agent spends about 52 on fuel. Its mean action, which is scored, spends nothing.
    assert fmean(episode["r"] for episode in list(models[0].ep_info_buffer)[-16:]) > -42
    assert -100 < score <= 100


@pytest.mark.slow
@pytest.mark.parametrize(
    "test",
    [
        test_stock_ppo_learns_with_a_bonus,
        test_a_new_bonus_trains,
        test_a_cleanrl_style_loop_learns_and_trains_its_bonus,
        test_a_trainer_trains_its_agent_and_its_bonus,
        test_stable_baselines3_learns_with_a_bonus_and_is_scored_without_it,
    ],
)
def test_each_of_those_fails_if_no_weight_moves(test, monkeypatch):
    monkeypatch.setattr(torch.optim.Adam, "step", lambda *_: None)
    with pytest.raises(AssertionError):
        test()


def test_the_batched_cartpole_moves_as_gymnasiums_does():
    kind = runpy.run_path(EXAMPLES / "batched_cartpole.py")["CartPole"]
    steps = UserEnv(GraphSimulators(kind, 3)).rollout(60, break_when_any_done=False).reshape(-1)
    assert steps["next", "terminated"].any()
    reference = gymnasium.make("CartPole-v1").unwrapped
    for step in steps:
        reference.reset()
        reference.state = step["observation"].double().numpy()
        state, reward, terminated, *_ = reference.step(int(step["action"]))
        torch.testing.assert_close(step["next", "observation"], torch.from_numpy(state))
        assert (step["next", "reward"], step["next", "terminated"]) == (reward, terminated)
