import runpy
from pathlib import Path

import gymnasium
import torch

from trl_explore.envs import GraphSimulators, UserEnv

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_stock_ppo_learns_with_a_bonus():
    script = runpy.run_path(EXAMPLES / "bonus_in_stock_ppo.py")
    after = script["rollout"]["next"]
    assert script["returns"][-1] > 2 * script["returns"][0]
    assert (after["total_reward"] > after["reward"]).all()


def test_a_new_bonus_trains():
    errors = runpy.run_path(EXAMPLES / "new_bonus.py", run_name="__main__")["errors"]
    assert errors[-1] < errors[0] / 2


def test_a_cleanrl_style_loop_learns_and_trains_its_bonus():
    script = runpy.run_path(EXAMPLES / "cleanrl_loop.py")
    assert sum(script["returns"][-20:]) > 2 * sum(script["returns"][:20])
    assert script["envs"].online.losses["loss_rnd"] > 0


def test_a_trainer_trains_its_bonus():
    script = runpy.run_path(EXAMPLES / "torchrl_trainer.py")
    assert script["now"] < script["then"] / 2


def test_stable_baselines3_trains_with_a_bonus_and_is_scored_without_it():
    assert -100 < runpy.run_path(EXAMPLES / "sb3_ppo.py")["main"](frames=2048) <= 0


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
