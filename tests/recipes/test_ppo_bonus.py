import functools

import pytest
import torch

from tests.recipes import driving
from tests.recipes.driving import (
    after_each_turn,
    compiled_run,
    killed_at,
    resume,
    rows,
    same_weights,
    weights,
)
from trl_explore.recipes import load_agent, ppo_bonus
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.common.settings import groups_of
from trl_explore.runs import Optimizer, SettingError
from trl_explore.transforms.bonuses import BONUSES

run = functools.partial(driving.run, recipe="ppo_bonus")
QUIETLY = ("report_every=1e6", "checkpoint_every=1e6")


@pytest.mark.parametrize("recipe", ["ppo_bonus", "r2d2_curiosity"])
@pytest.mark.parametrize("env", ["gym", "minigrid", pytest.param("atari", marks=pytest.mark.slow)])
@pytest.mark.slow_except(env="gym", recipe="ppo_bonus")
def test_every_bonus_runs_and_trains_with_every_agent_on_vectors_grids_and_pixels(
    tmp_path, recipe, env
):
    others = [name for name in BONUSES if name not in ("lwm", "influence")]
    plus, start = ",".join(f"{name}:0.1" for name in others), {}

    def note_start(run):
        start.update(start or {name: x.clone() for name, x in run.networks.named_parameters()})

    with after_each_turn(note_start):
        driving.run(tmp_path, f"env={env}", "bonus=lwm", f"bonus.plus={{{plus}}}", recipe=recipe)
    moved = {
        name.split(".")[0] for name, x in start.items() if not x.equal(weights(tmp_path)[name])
    }
    assert moved >= {
        "bonus",
        *(f"bonus_{name}" for name in others if name not in ("count", "features", "re3")),
    }
    assert all(float(rows(tmp_path)[0][f"{name}_bonus_raw"]) != 0 for name in others)
    lifelong = {"distances", "episodes", "episodes_with"}  # No env's episode is among the weights.
    assert {x.rpartition(".")[2] for x in weights(tmp_path) if "carried" in x} == lifelong


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        (
            "ppo_bonus",
            "env=social bonus=influence bonus.plus={count:1,e3b:1,ride:1} bonus.reinit_at=250",
        ),
        (
            "r2d2_curiosity",
            "bonus=noveld bonus.plus={count:0.1,e3b:0.1} bonus.lifelong=true bonus.reinit_at=250",
        ),
    ],
)
@pytest.mark.slow_except(recipe="ppo_bonus")
def test_episodic_memory_survives_a_resume(tmp_path, recipe, overrides, capsys):
    driving.run(tmp_path / "whole", *overrides.split(), recipe=recipe)
    assert capsys.readouterr().err.count("Re-initialising") == 1
    with killed_at(300):
        driving.run(tmp_path / "broken", *overrides.split(), recipe=recipe)
    resume(tmp_path / "broken", recipe=recipe)
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize(
    "overrides",
    [
        "bonus=noveld bonus.plus={ride:1,e3b:1,count:1}",
        "bonus=none network.recurrent=false learner.clip_total=1",
        "env=social bonus=influence bonus.balance_classes=true",
        "env=gym env.id=Pendulum-v1 bonus=icm bonus.plus={disagreement:1}",
        "env=gym bonus=rnd learner.extrinsic_weight=0",
        "env=atari env.id=Pong bonus=rnd bonus.normalizer=return bonus.plus={lwm:1} bf16=true",
    ],
)
@pytest.mark.slow_except(overrides="bonus=noveld")
def test_the_update_is_one_graph_that_never_recompiles(tmp_path, overrides):
    summary, graphs = compiled_run(tmp_path, *overrides.split(), recipe="ppo_bonus")
    assert (summary["updates"], graphs) == (48, 2)


@pytest.mark.parametrize("heads", [1, 2])
def test_a_scale_of_zero_gives_the_extrinsic_advantages_and_a_positive_one_does_not(
    tmp_path, monkeypatch, heads
):
    seen, dealt = [], ppo_bonus.dealt
    monkeypatch.setattr(
        ppo_bonus,
        "dealt",
        lambda cfg, steps: (seen.append(steps), dealt(cfg, steps))[1],
    )
    for scale in (0, 1):
        with killed_at(1):
            run(
                tmp_path / str(scale),
                "env=gym",
                "bonus=count",
                f"bonus.scale={scale}",
                f"learner.value_heads={heads}",
            )
    with killed_at(1):
        run(tmp_path / "none", "env=gym", "bonus=none")
    zero, positive, control = seen
    assert not zero["advantage"].allclose(positive["advantage"])
    if heads == 1:
        assert zero["advantage"].equal(control["advantage"])
    else:  # The task's own stream is untouched.
        assert zero["value_target"][..., 0].equal(positive["value_target"][..., 0])
        extrinsic = (zero["value_target"] - zero["state_value"])[..., :1]
        torch.testing.assert_close(zero["advantage"], extrinsic)


@pytest.mark.parametrize("batching", ["learner.epochs=1", "learner.epochs=4 learner.minibatches=4"])
def test_the_learning_rate_falls_with_frames_and_not_with_updates(tmp_path, monkeypatch, batching):
    factors = []
    monkeypatch.setattr(Optimizer, "decay", lambda _, factor: factors.append(factor))
    run(tmp_path, "env=gym", "learner.lr_decay_frames=128", "total_frames=192", *batching.split())
    assert factors == [1, 0.875, 0.75, 0.625, 0.5, 0.5]


@pytest.mark.slow
def test_a_time_limit_is_not_an_end_for_the_value(tmp_path):
    task = (
        "env=gym env.id=tests.toy_envs:Steady-v0 env.max_steps=5 bonus=none network.recurrent=false"
    )
    run(
        tmp_path,
        *task.split(),
        "env.normalize_rewards=false",
        "learner.gamma=0.9",
        "learner.lr=3e-2",
        "learner.final_lr_factor=0",
        "total_frames=14400",
        *QUIETLY,
    )
    agent = load_agent(tmp_path)
    assert agent.env.rollout(3, agent.policy)["state_value"].mean() == pytest.approx(10, abs=0.2)


@pytest.mark.parametrize("recurrent", [True, False])
def test_only_an_agent_with_memory_recalls_a_cue(tmp_path, recurrent):
    task = "env=gym env.id=tests.toy_envs:Recall-v0 env.num_envs=32 bonus=none eval.episodes=200"
    budget = f"total_frames=12000 learner.lr=1e-2 network.recurrent={recurrent}"
    summary = run(tmp_path, *task.split(), *budget.split(), *QUIETLY)
    assert summary["eval_return_mean"] == pytest.approx(1.0 if recurrent else 0.5, abs=0.12)


def test_it_learns_continuous_actions(tmp_path):
    task = "env=gym env.id=tests.toy_envs:Aim-v0 env.num_envs=32 bonus=none eval.episodes=100"
    summary = run(
        tmp_path,
        *task.split(),
        "total_frames=10000",
        "learner.lr=1e-2",
        "eval.greedy=true",
        *QUIETLY,
    )
    assert summary["eval_return_mean"] > -0.15  # Never moving scores -0.5.


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("learner.chunk_steps=3", "learner.chunk_steps=3 must divide"),
        ("learner.minibatches=3", "learner.minibatches=3 must divide a rollout's 8 chunks"),
        ("bonus=none learner.extrinsic_weight=0", "leaves no reward"),
        ("bonus=influence", "bonus=influence: .* reads 'peer_action', but the keys are"),
        ("bonus=count bonus.counted=utterance", "bonus=count: The env has no 'utterance'"),
        ("bonus=rnd bonus.plus={rnd:1}", r"bonus\.plus=.* is not allowed"),
        ("bonus.plus={rnd:nan}", r"bonus\.plus=.* is not allowed"),
        ("env.id=MiniGrid-DoorKey-9x9-v0", "MiniGrid has no task .* Try MiniGrid-DoorKey"),
    ],
)
def test_a_mistake_is_refused_by_name_before_anything_is_written(tmp_path, overrides, message):
    with pytest.raises(SettingError, match=message):
        run(tmp_path / "run", *overrides.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("env", groups_of(ppo_bonus.Config)["env"])
@pytest.mark.parametrize("preset", ["default", "paper", "smoke"])
def test_every_preset_composes(env, preset):
    cfg = load_config("ppo_bonus", [f"env={env}", f"preset={preset}", "bonus=rnd"])
    assert (cfg.env.name, cfg.compile) == (env, preset != "smoke")


@pytest.mark.parametrize(("weight", "expected"), [(4, (16, 3_000_000)), (0, (0, 0))])
def test_on_atari_a_bonus_that_is_the_only_reward_lasts_and_reads_no_other(weight, expected):
    keys = ["env=atari", "total_frames=3e6", f"learner.extrinsic_weight={weight}"]
    bonus = load_config("ppo_bonus", keys).bonus
    assert (bonus.most_gains, bonus.decay_frames) == expected
