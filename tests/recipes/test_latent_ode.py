import functools
import os
import signal

import pytest

from tests.recipes import driving
from tests.recipes.driving import rows, same_weights, weights
from trl_explore.data import Trajectories
from trl_explore.recipes import load_agent
from trl_explore.recipes.common.timed_config import MODELS
from trl_explore.runs import Interrupted, Run, RunError, SettingError

ode, mpc = (functools.partial(driving.run, recipe=x) for x in ("latent_ode", "latent_ode_mpc"))
DRIFT = ("env=gym", "env.id=tests.toy_envs:Drift-v0")


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow_except(model="latent_ode")
def test_each_model_is_fitted_and_learned_in_as_one_graph_each(tmp_path, model):
    options = ["env=windy", f"model={model}", f"policy.use_latent={model != 'none'}"]
    summary, graphs = driving.compiled_run(tmp_path, *options, recipe="latent_ode")
    has_model = model != "none"
    assert graphs == 2 and rows(tmp_path)[-1]["loss_q"]
    assert ("model_test_mse" in summary) == (tmp_path / "predictions.png").exists() == has_model
    assert ("solver_difference" in summary) == (model in ("latent_ode", "ode_rnn"))


@pytest.mark.slow
def test_a_run_stopped_at_any_step_of_a_stage_ends_bit_identical(tmp_path, monkeypatch):
    options = ["env=windy", "fit.patience=2", "model.solver=adaptive", "replay.alpha=0.6"]
    ode(tmp_path / "whole", *options)
    stage, stops = Run.stage, 0

    def stopping(*arguments, **options):
        for step in stage(*arguments, **options):
            os.kill(os.getpid(), signal.SIGTERM)
            yield step

    monkeypatch.setattr(Run, "stage", stopping)
    with pytest.raises(Interrupted):
        ode(tmp_path / "broken", *options)
    while not (tmp_path / "broken" / "summary.json").exists():
        assert not (tmp_path / "broken" / "weights.pt").exists()
        try:
            driving.resume(tmp_path / "broken", recipe="latent_ode")
        except Interrupted:
            stops += 1
    assert stops > 5 and same_weights(tmp_path / "whole", tmp_path / "broken")
    assert rows(tmp_path / "whole") == rows(tmp_path / "broken")


@pytest.mark.slow
def test_more_frames_mean_another_fit_and_saved_episodes_feed_another_run(tmp_path):
    first = ode(tmp_path / "a", "env=windy")
    longer = driving.resume(tmp_path / "a", "total_frames=288", recipe="latent_ode")
    assert longer["updates"] > first["updates"] + 6
    ode(tmp_path / "b", "env=windy", f"data.load={tmp_path / 'a'}")
    both = Trajectories.load(tmp_path / "b" / "trajectories.pt")
    assert both.lengths.sum() == 288 + 192 and len(both.first_observations().unique(dim=0)) == len(
        both
    )
    with pytest.raises(SettingError, match=r"observations have shape \[2\], and the env's \[4\]"):
        ode(tmp_path / "c", "env=acrobot", f"data.load={tmp_path / 'a'}")


def test_a_resumed_run_remembers_which_networks_it_began_with(tmp_path):
    ode(tmp_path / "source", "env=windy")
    with driving.killed_at(100):
        ode(tmp_path / "new", "env=windy", "seed=1", f"init_from={tmp_path / 'source'}")
    driving.resume(tmp_path / "new", recipe="latent_ode")
    means = [weights(tmp_path / name)["model.seen.mean"] for name in ("source", "new")]
    assert means[0].equal(means[1]) and means[0].any()


@pytest.mark.parametrize(
    "overrides",
    ["env=gym env.id=CartPole-v1 replay.alpha=0.5", "env=windy policy.use_latent=true", "env=gym"],
)
@pytest.mark.slow_except(overrides="replay.alpha=0.5")
def test_imagining_during_training_mixes_in_real_steps_and_resumes_exactly(tmp_path, overrides):
    options = [*overrides.split(), "imagine.schedule=during", "imagine.refit_every=64"]
    options += ["imagine.real_share=0.5", "imagine.frames=192"]
    summary = ode(tmp_path / "whole", *options)
    assert summary["updates"] == 4 * 6 + (192 - 48) // 16 + 1  # Four fits, and the policy's.
    with driving.killed_at(130):
        ode(tmp_path / "broken", *options)
    driving.resume(tmp_path / "broken", recipe="latent_ode")
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


def test_the_bonus_reads_the_gaps_of_a_users_own_env(tmp_path):
    driving.run(tmp_path, *DRIFT, "bonus=ode", recipe="ppo_bonus")
    assert (
        load_agent(tmp_path).networks["bonus"].elapsed_key == "elapsed"
        and rows(tmp_path)[-1]["loss_ode"]
    )


def test_coarse_steps_are_reported_and_a_solver_failure_stops_the_run(tmp_path, capsys):
    ode(tmp_path / "coarse", "env=windy", "model.steps=1", "fit.lr=0.3")
    assert "raise model.steps" in capsys.readouterr().err
    options = ["model.solver=adaptive", "model.max_steps=1", "model.tolerance=1e-9"]
    with pytest.raises(RunError, match=r"solver failed on row .* continue with resume="):
        ode(tmp_path / "stiff", "env=windy", *options)


@pytest.mark.parametrize("chooser", ["model", "oracle"])
def test_a_saved_agent_can_choose_its_own_gaps(tmp_path, chooser):
    ode(tmp_path, "env=acrobot")
    agent = load_agent(tmp_path, f"eval.gaps={chooser}")
    steps = agent.env.rollout(3, agent.policy)
    assert steps["gap"].equal(steps["next", "elapsed"])


@pytest.mark.parametrize(
    ("mode", "networks"),
    [
        ("random", {"model"}),
        ("model_based", {"model"}),
        ("model_free", {"actor", "critic"}),
        ("hybrid", {"model", "actor", "critic"}),
    ],
)
@pytest.mark.slow_except(mode="random")
def test_each_mode_trains_its_own_networks(tmp_path, mode, networks):
    _, graphs = driving.compiled_run(tmp_path, *DRIFT, f"mode={mode}", recipe="latent_ode_mpc")
    assert {name.split(".")[0] for name in weights(tmp_path)} == networks
    assert graphs == ("model" in networks) + ("actor" in networks) + (mode == "model_free")


def test_dm_controls_steps_take_one_unit_of_time_and_its_rewards_are_learned(tmp_path):
    mpc(tmp_path, "env=dmc", "env.max_steps=20")
    gaps = Trajectories.load(tmp_path / "trajectories.pt").steps["next", "elapsed"]
    assert gaps.unique().tolist() == [1]
    assert any(name.startswith("model.outcomes.") for name in weights(tmp_path))


def test_patience_falls_with_each_refit_even_within_one_long_episode(tmp_path):
    fit = ["fit.lr=0", "fit.validate_every=1", "fit.first_patience=3", "fit.patience=2"]
    env = ["env=gym", "env.num_envs=1", "env.max_steps=200"]
    summary = mpc(tmp_path, *env, "mode=random", "model=rnn", *fit)
    assert summary["updates"] == (1 + 3) + (1 + 2) + (1 + 2)


def test_the_penalty_brings_a_saturated_actor_back(tmp_path):
    def largest_action(weight):
        options = ["mode=model_free", "policy.actor_lr=0.3", "policy.frames_per_update=1"]
        options += ["policy.n_step=3", "policy.layer_norm=true"]
        mpc(tmp_path / weight, *DRIFT, *options, f"policy.saturation_weight={weight}")
        agent = load_agent(tmp_path / weight)
        return agent.env.rollout(4, agent.policy)["action"].abs().max()

    assert largest_action("100") < 0.9 < 0.99 < largest_action("0")


def test_planning_solves_a_users_own_env(tmp_path):
    fit = ["fit.updates=150", "fit.lr=0.02", "fit.patience=null", "fit.validate_every=50"]
    plan = ["planner.candidates=64", "planner.refit_every=1000", "replay.warmup_frames=192"]
    more = ["fit.batch_size=16", "fit.length=2", "eval.episodes=32", "eval.max_steps=10"]
    planned, aimless = (
        mpc(tmp_path / mode, *DRIFT, *fit, *plan, *more, f"mode={mode}", *own)["eval_return_mean"]
        for mode, own in (("model_based", []), ("random", ["model=none"]))
    )
    assert planned > aimless / 3  # Both are costs.


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        (
            "latent_ode",
            "env=gym env.id=CartPole-v1 model.learn_rules=false",
            "has no `rules` attribute",
        ),
        ("latent_ode", "env=windy model=rnn eval.gaps=model", "Only a LatentODE or an oracle"),
        ("latent_ode", "model=none policy.use_latent=true", "need a model"),
        ("latent_ode", "env=gym env.id=tests.toy_envs:Pixels-v0", "this recipe takes vectors"),
        ("latent_ode", "data.load=nowhere.pt", "There is no file nowhere.pt"),
        ("latent_ode_mpc", "env=gym env.id=CartPole-v1", "bounded real numbers"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tmp_path, recipe, overrides, message):
    with pytest.raises(SettingError, match=message):
        driving.run(tmp_path / "run", *overrides.split(), recipe=recipe)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_default_run_meets_its_targets(tmp_path):
    summary = ode(tmp_path, preset="default")
    assert summary["eval_discounted_return_mean"] > 2.5e7 and summary["solver_difference"] < 0.01


@pytest.mark.slow
def test_one_fit_to_random_play_meets_its_targets(tmp_path):
    summary = ode(tmp_path, "imagine.schedule=after", preset="default")
    assert summary["model_test_mse"] <= 0.025 and summary["eval_discounted_return_mean"] > 2e6
