"""A user's own bonus and encoder, named as `module:Class`."""

import json
import shutil
import sys
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from tests import own_parts
from tests.recipes.driving import (
    R2D2,
    command,
    compiled_run,
    killed_at,
    resume,
    rows,
    run,
    same_weights,
    weights,
)
from trl_explore.recipes import load_agent
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.common.classes import find_class
from trl_explore.runs import SettingError

OWN = "tests.own_parts"
SMALL = f"{OWN}:Small"
WITH_BONUSES = [R2D2, "ppo_bonus", "dqn"]


@pytest.mark.parametrize("recipe", WITH_BONUSES)
@pytest.mark.slow_except(recipe="r2d2_curiosity")
def test_own_bonuses_train_resume_and_load(recipe, tmp_path):
    keys = ["env=labyrinth", f"bonus={OWN}:Rebuild", "bonus.kwargs={width:3,power:2}"]
    keys += [f"bonus.plus={{{OWN}:Change:0.5,{OWN}:FirstVisit:1,rnd:1}}"]
    run(tmp_path / "whole", *keys, recipe=recipe)
    with killed_at(300):
        run(tmp_path / "cut", *keys, recipe=recipe)
    resume(tmp_path / "cut", recipe=recipe)
    assert same_weights(tmp_path / "whole", tmp_path / "cut")
    assert float(rows(tmp_path / "whole")[-1]["loss_rebuild"]) > 0
    networks = load_agent(tmp_path / "cut").networks
    change = networks["bonus_tests_own_parts_Change"]
    assert (networks["bonus"].net[0].out_features, change.power, change.scale) == (3, 2, 0.5)


@pytest.mark.parametrize("recipe", WITH_BONUSES)
@pytest.mark.slow_except(recipe="r2d2_curiosity")
def test_a_users_subclass_is_built_and_trained_as_ours_is(recipe, tmp_path):
    for folder, name in (("ours", "ride"), ("theirs", f"{OWN}:RIDE")):
        run(tmp_path / folder, "env=labyrinth", f"bonus={name}", recipe=recipe)
    assert same_weights(tmp_path / "ours", tmp_path / "theirs")


def test_our_classes_get_their_tuned_values_by_either_name():
    long = load_config("ppo_bonus", ["bonus=trl_explore.transforms:EpisodicCountReward"])
    assert long == load_config("ppo_bonus", ["bonus=count"])


@pytest.mark.parametrize("recipe", WITH_BONUSES)
@pytest.mark.slow_except(recipe="r2d2_curiosity")
def test_bonuses_whose_terms_share_a_name_all_learn(recipe, tmp_path):
    keys = ["env=labyrinth", f"bonus={OWN}:Rebuild", f"bonus.plus={{{OWN}:Twin:1}}"]
    keys += ["bonus.pretrain_updates=0"] * (recipe == R2D2)
    for folder, rate in (("still", 0), ("trained", 0.01)):
        summary = run(tmp_path / folder, *keys, f"bonus.lr={rate}", recipe=recipe)
    still, trained = weights(tmp_path / "still"), weights(tmp_path / "trained")
    assert not any(x.equal(trained[name]) for name, x in still.items() if ".net." in name)
    row = rows(tmp_path / "trained")[-1]
    assert row["loss_rebuild_tests_own_parts_Twin"] and int(row["frames"]) == summary["frames"]


@pytest.mark.parametrize("recipe", WITH_BONUSES)
def test_a_bonus_may_have_lazy_weights_that_no_loss_trains(recipe, tmp_path):
    run(tmp_path, "env=labyrinth", f"bonus={OWN}:Projection", recipe=recipe)
    assert load_agent(tmp_path).networks["bonus"].net[0].weight.shape == (3, 4)


def test_frozen_layers_outlast_a_reinitialisation_and_cannot_be_all_that_curl_trains(tmp_path):
    keys = ["bonus=rnd", f"bonus.encoder={OWN}:Pretrained", "bonus.reinit_at=200"]
    run(tmp_path / "rnd", *keys, recipe="dqn")
    biases = [x for name, x in weights(tmp_path / "rnd").items() if "network.1.bias" in name]
    assert torch.stack(biases).equal(torch.full((2, 4), 0.125))
    keys = [f"network.encoder={OWN}:Pretrained", "network.encoder_kwargs.head=false"]
    with pytest.raises(SettingError, match="CURLLoss has nothing to train"):
        run(tmp_path / "curl", *keys, recipe="curl_dqn")


@pytest.mark.parametrize(
    ("recipe", "keys", "network", "passes"),
    [
        (R2D2, "env=labyrinth", "q_network.encoder", 1),
        (R2D2, "env=atari bonus=none", "q_network.encoder", 1),
        ("ppo_bonus", "env=minigrid", "actor_critic.encoder", 1),
        ("dqn", "env.id=FrozenLake-v1", "q_network.encoder", 1),
        ("curl_dqn", "", "q_network.encoder", 2),
        ("multitask_dqn", "", "q_network.inputs.1.1", 1),
        ("representations", "", "encoder", 2),
        ("representations", "env=labyrinth encoder=iic", "encoder.trunk", 1),
    ],
)
@pytest.mark.slow_except(recipe=["r2d2_curiosity", "ppo_bonus"])
def test_an_own_encoder_is_in_train_mode_for_its_updates_alone(
    recipe, keys, network, passes, tmp_path
):
    own = [f"network.encoder={SMALL}", "network.encoder_kwargs={width:5}"]
    summary = run(tmp_path, *keys.split(), *own, recipe=recipe)
    saved = weights(tmp_path)
    assert saved[f"{network}.network.norm.num_batches_tracked"] == passes * summary["updates"]
    assert len(saved[f"{network}.network.linear.bias"]) == 5
    assert 0 < abs(saved[f"{network}.network.gain"] - 3) < 0.1
    assert not load_agent(tmp_path).networks.get_submodule(network).network.dropout.training


@pytest.mark.parametrize(
    ("recipe", "keys", "network"),
    [
        (R2D2, "bonus=lwm env=atari", "encoder"),
        (R2D2, "bonus=lwm encoder=cpc", "encoder"),
        (R2D2, "bonus=ride", "encoder"),
        ("ppo_bonus", "bonus=rnd env=atari", "distillation.predictor"),
        ("ppo_bonus", "bonus=lwm", "encoder"),
        ("dqn", "bonus=e3b", "encoder"),
    ],
)
@pytest.mark.slow_except(keys=["bonus=lwm env=atari", "bonus=lwm encoder=cpc"])
def test_a_bonus_trains_an_own_encoder_and_its_batch_norm(recipe, keys, network, tmp_path):
    run(tmp_path, *keys.split(), f"bonus.encoder={SMALL}", recipe=recipe)
    saved = weights(tmp_path)
    assert saved[f"bonus.{network}.network.norm.running_mean"].any()
    assert saved[f"bonus.{network}.network.gain"] != 3


def test_an_own_encoder_comes_with_a_pretrained_run(tmp_path):
    own = [f"network.encoder={SMALL}", "network.encoder_kwargs.width=5"]
    run(tmp_path / "first", "env=labyrinth", "encoder=wmse", *own, recipe="representations")
    run(tmp_path / "second", f"encoder.load={tmp_path / 'first'}", "encoder.frozen=true")
    first, second = weights(tmp_path / "first"), weights(tmp_path / "second")
    assert all(x.equal(second[f"bonus.{name}"]) for name, x in first.items())


@pytest.mark.parametrize("compiler", ["traced", "torch"])
@pytest.mark.parametrize("recipe", ["dqn", R2D2, "ppo_bonus"])
@pytest.mark.slow_except(recipe="dqn", compiler="traced")
def test_own_parts_compile(recipe, compiler, tmp_path):
    keys = ["env=labyrinth", f"bonus={OWN}:Rebuild", f"network.encoder={SMALL}"]
    summary, graphs = compiled_run(
        tmp_path, *keys, f"compiler={compiler}", recipe=recipe, backend="aot_eager"
    )
    assert graphs and (summary["compiler"], summary["eager_parts"]) == (compiler, [])
    counts = [x for name, x in weights(tmp_path).items() if name.endswith("num_batches_tracked")]
    assert counts == [summary["updates"]]


@pytest.mark.parametrize(
    ("key", "part", "compiler", "reason"),
    [
        ("bonus", "Branching", "auto", "reads a tensor's value, at"),
        ("bonus", "Counting", "auto", "self.calls changes during the run"),
        ("bonus", "Sampling", "auto", "it samples outside of torch"),
        ("bonus", "Rebinding", "auto", "a weight's .data changes during the run"),
        ("network.encoder", "ThroughLists", "auto", "own_parts.py, line"),
        ("bonus", "Branching", "torch", "own_parts.py, line"),
        ("bonus", "Counting", "torch", "self.calls changes during the run"),
    ],
)
@pytest.mark.slow_except(part=["Branching", "Counting"], compiler="auto")
def test_a_part_that_cannot_compile_runs_eagerly_and_is_named_once(
    key, part, compiler, reason, tmp_path, capsys
):
    keys = ["env=labyrinth", f"{key}={OWN}:{part}"]
    run(tmp_path / "eager", *keys, recipe="ppo_bonus")
    capsys.readouterr()
    options = {"recipe": "ppo_bonus", "may_fail": True}
    summary, _ = compiled_run(tmp_path / "other", *keys, f"compiler={compiler}", **options)
    said = [line for line in capsys.readouterr().err.splitlines() if "compile" in line]
    assert len(said) == 1 and said[0].startswith(f"{OWN}:{part} cannot be compiled (")
    assert reason in said[0] and summary["eager_parts"] == [f"{OWN}:{part}"]
    if part != "Sampling":  # The trace took some of its random numbers.
        assert_close(weights(tmp_path / "other"), weights(tmp_path / "eager"), atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("bonus=nowhere:Bonus", "there is no module nowhere in"),
        ("bonus=mine.py:Bonus", "without .py"),
        ("bonus=MyBonus", "not known: choose from lwm, .* or your own module:Class"),
        (f"bonus={OWN}:Nothing", "own_parts.py has no Nothing"),
        (f"bonus={OWN}:MeanLoss", r"must return a loss_mean of shape \[B\]"),
        (f"bonus={OWN}:Rebuild env=minigrid", r"size of tensor .*own_parts.py, line \d+"),
        (f"bonus={OWN}:IntrinsicReward", "must define encode"),
        ("bonus.width=3", "goes in bonus.kwargs.width"),
        ("bonus.kwargs={width=3}", r"^bonus.kwargs.* as in \{width:3\}"),
        (f"bonus={OWN}:not_a_class", "must subclass IntrinsicReward"),
        (f"bonus={SMALL}", "must subclass IntrinsicReward"),
        ("bonus.plus={os:system:1}", "bonus.plus=os:system: it must subclass"),
        (f"bonus={OWN}:Rebuild bonus.kwargs={{wdth:3}}", "no argument 'wdth': it takes width"),
        (f"bonus={OWN}:Rebuild bonus.width=x", r"TypeError: .*own_parts.py, line \d+"),
        (f"bonus={OWN}:Change bonus.power=0", "bonus.kwargs.power=0 .* must be above 0"),
        (f"bonus={OWN}:DropsOptions bonus.scale=2", r"pass its \*\*options on"),
        (f"bonus={OWN}:TakesNoOptions", r"must take \*\*options"),
        ("bonus.kwargs=3", "give names and values"),
        ("bonus.kwargs={scale:2}", "set bonus.scale"),
        ("bonus=trl_explore.transforms:SocialInfluenceReward", "use ppo_bonus"),
        (f"network.encoder={OWN}:not_a_class", "must subclass Module"),
        ("network.encoder=resnet", "write module:Class"),
        (f"network.encoder={SMALL} network.encoder_kwargs={{w:1}}", "'w': it takes width"),
        (f"bonus.encoder={OWN}:Unflattened", r"must map \[2, 4\] observations to \[2, D\]"),
        (f"encoder={SMALL}", "goes in network.encoder or bonus.encoder"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_is_written(keys, message, tmp_path):
    with pytest.raises(SettingError, match=message) as refusal:
        run(tmp_path / "run", *keys.split())
    assert "\n" not in str(refusal.value) and not (tmp_path / "run").exists()


def test_a_file_here_wins_over_an_installed_module_of_its_name(tmp_path, monkeypatch):
    shutil.copy(own_parts.__file__, tmp_path / "sched.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with mock.patch.dict(sys.modules):
        sys.modules.pop("sched", None)
        assert find_class("bonus", "sched:Change", torch.nn.Module).__name__ == "Change"
    assert sys.path[0] != str(tmp_path)


def test_a_saved_config_cannot_call_a_function(finished):
    config = finished / "config.yaml"
    config.write_text(config.read_text().replace("name: lwm", f"name: {OWN}:not_a_class"))
    with pytest.raises(SettingError, match="must subclass IntrinsicReward"):
        load_agent(finished)


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ("bonus=rnd bonus.ridge=1", "bonus.ridge has no effect, since bonus=rnd does not use it."),
        ("bonus=icm bonus.forward_weight=1", "takes it as bonus.kwargs.forward_weight."),
        ("bonus=count bonus.lr=1", "bonus.lr has no effect"),
        ("bonus=rnd encoder.size=2", "encoder.size has no effect"),
        ("bonus=none bonus.scale=2", "bonus.scale has no effect"),
        ("bonus=count bonus.encoder=torch.nn:Identity", "bonus.encoder has no effect"),
        ("network.encoder_kwargs={width:1}", "it is for network.encoder=module:Class."),
        (f"network.encoder={SMALL} network.standardize=true", "network.standardize has no effect"),
        ("learner.bonus_gamma=0.5", "since it is for learner.value_heads=2."),
        ("bonus=rnd bonus.plus={e3b:1} bonus.ridge=1 bonus.error=norm bonus.lr=1", None),
        ("learner.advantage_floor=0.3", None),
        ("learner.advantage_floor=0.3 learner.normalize_advantage=false", "advantage=true."),
        ("bonus=lwm bonus.embedding_size=8", None),
        ("bonus=icm preset=paper", None),
    ],
)
def test_a_key_without_effect_gets_a_warning(keys, warning, capsys):
    load_config("ppo_bonus", keys.split())
    said = capsys.readouterr().err.splitlines()
    assert [warning in line for line in said] == ([True] if warning else [])


def test_help_shows_the_chosen_bonuss_keys(cli):
    shown = {x: cli("ppo_bonus", f"bonus={x}", "--help")[1] for x in ("e3b", f"{OWN}:Change")}
    assert "bonus.ridge=0.1" in shown["e3b"] and "bonus.members" not in shown["e3b"]
    own = shown[f"{OWN}:Change"]
    assert "bonus.kwargs.power=1.0" in own and "the exponent of the change" in own
    assert "bonus.scale=" in own and "bonus.ridge" not in own


def test_a_file_can_name_own_parts(cli, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        f"bonus:\n  name: {OWN}:Rebuild\n  kwargs: {{width: 3}}\n  ridge: 1\n"
        f"  plus:\n    {OWN}:Change: 0.5\npreset: smoke\n"
    )
    status, said = cli("dqn", "--config-dir", ".", "--config-name", "mine", "out=run")
    assert status == 0 and said.count("Warning") == 1 and "bonus.ridge has no effect" in said
    assert len(weights(tmp_path / "run")["bonus.net.0.bias"]) == 3
    status, said = cli("dqn", "--config-dir", "run", "--config-name", "config", "out=again")
    assert (
        status == 0 and "Warning" not in said and same_weights(tmp_path / "run", tmp_path / "again")
    )


@pytest.mark.slow
def test_a_module_in_the_working_directory_is_swept_evaluated_and_reported(tmp_path):
    shutil.copy(own_parts.__file__, tmp_path / "mine.py")
    keys = ["preset=smoke", "bonus=rnd,mine:Rebuild", "bonus.kwargs={width:3}", "out=study"]
    swept = command("dqn", "-m", *keys, "network.encoder=mine:Small", cwd=tmp_path)
    assert swept.returncode == 0, swept.stderr
    assert "bonus.kwargs.width has no effect, since it is for bonus=mine:Rebuild" in swept.stderr
    scored = command("evaluate", "study/1", "--json", cwd=tmp_path)
    assert json.loads(scored.stdout)["eval_episodes"] == 4
    assert command("report", "study", cwd=tmp_path).returncode == 0
    assert "bonus=mine:Rebuild" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("collector", ["process", "ray"])
@pytest.mark.slow
def test_remote_actors_build_own_parts_from_the_working_directory(collector, tmp_path):
    shutil.copy(own_parts.__file__, tmp_path / "mine.py")
    keys = ["bonus=mine:Rebuild", "network.encoder=mine:Small", f"collector={collector}"]
    done = command(R2D2, "preset=smoke", "collector.actors=1", *keys, "out=run", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert torch.isfinite(weights(tmp_path / "run")["bonus.net.0.weight"]).all()
    assert float(rows(tmp_path / "run")[-1]["bonus_raw"]) > 0
