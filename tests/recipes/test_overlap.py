"""`actor.overlap`: updates on a second thread, while the simulator steps."""

import threading
import time

import gymnasium
import pytest
import torch

from tests.recipes.driving import killed_at, resume, rows, run, same_weights
from trl_explore.envs import GymVectorEnv
from trl_explore.runs import Accelerator, RunError, SettingError
from trl_explore.runs.overlap import Overlap
from trl_explore.transforms import EpisodeStarts

EAGER = Accelerator(torch.device("cpu"), compile=False)


def cartpoles(during_a_step):
    def make():
        return gymnasium.wrappers.TransformReward(
            gymnasium.make("CartPole-v1"), lambda reward: (during_a_step(), reward)[1]
        )

    return GymVectorEnv(gymnasium.vector.SyncVectorEnv([make])).append_transform(EpisodeStarts())


def test_each_step_runs_beside_its_share_of_the_updates():
    both, shares = threading.Barrier(2, timeout=30), []
    env = cartpoles(both.wait)
    Overlap(env, 3, lambda count: (both.wait(), shares.append(count)), EAGER)(7)
    env.rollout(3)
    assert shares == [3, 2, 2]


def test_an_updates_error_reaches_the_loop():
    Overlap(env := cartpoles(int), 1, lambda count: 1 / 0, EAGER)(1)
    with pytest.raises(ZeroDivisionError):
        env.rollout(1)


def test_an_env_that_would_race_for_torchs_generator_is_refused():
    Overlap(env := cartpoles(lambda: torch.rand(1)), 1, print, EAGER)
    with pytest.raises(SettingError, match="global generator"):
        env.rollout(1)


def test_an_env_inside_the_graph_is_refused(tmp_path):
    with pytest.raises(RunError, match=r"actor\.overlap=false"):
        run(tmp_path, "env=labyrinth", "actor.overlap=true", recipe="dqn")


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [("dqn", "compile=true"), ("dqn", "bonus=rnd"), ("sac_bonus", ""), ("multitask_dqn", "")],
)
@pytest.mark.slow_except(overrides="compile=true")
@pytest.mark.slow_except(recipe="sac_bonus")
def test_a_resumed_run_with_a_slower_learner_ends_as_an_unbroken_one(
    tmp_path, monkeypatch, recipe, overrides
):
    keys = ["actor.overlap=true", *overrides.split()]
    whole = run(tmp_path / "whole", *keys, recipe=recipe)
    with killed_at(0.8 * whole["frames"]):
        run(tmp_path / "broken", *keys, recipe=recipe)
    stock = Overlap.__init__

    def with_a_delay(self, env, steps, take, accelerator):
        stock(self, env, steps, lambda count: (time.sleep(0.002), take(count)), accelerator)

    monkeypatch.setattr(Overlap, "__init__", with_a_delay)
    assert resume(tmp_path / "broken", recipe=recipe)["updates"] == whole["updates"] > 0
    assert same_weights(tmp_path / "whole", tmp_path / "broken")
    assert rows(tmp_path / "whole") == rows(tmp_path / "broken")


@pytest.mark.parametrize("recipe", ["dqn", "sac_bonus"])
@pytest.mark.slow_except(recipe="dqn")
def test_updates_that_were_owed_are_dropped_with_the_replay(tmp_path, recipe):
    first = run(tmp_path, "actor.overlap=true", "checkpoint_replay=false", recipe=recipe)
    later = resume(tmp_path, f"total_frames={2 * first['frames']}", recipe=recipe)
    assert first["updates"] < later["updates"]


def test_the_policy_leaves_the_other_threads_to_the_learner(tmp_path, monkeypatch):
    seen, stock, before = set(), Overlap._step, torch.get_num_threads()

    def step(*arguments):
        seen.add(torch.get_num_threads())
        return stock(*arguments)

    monkeypatch.setattr(Overlap, "_step", step)
    try:
        run(tmp_path, "actor.overlap=true", "threads=2", recipe="dqn")
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(before)
