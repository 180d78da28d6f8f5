import json
import os
import pickle
import shutil

import pytest
import torch
from PIL import Image
from torchrl.envs import GymWrapper

from tests.recipes.driving import killed_at, resume, run, weights
from tests.toy_envs import Recall
from trl_explore.recipes import load_agent
from trl_explore.runs import RunError
from trl_explore.runs.checkpoints import Checkpoints


def test_an_agent_needs_only_its_config_and_weights_and_no_gpu(finished, monkeypatch):
    shutil.rmtree(finished / "checkpoints")
    (finished / "summary.json").write_text("")
    config = finished / "config.yaml"
    config.write_text(config.read_text().replace("device: cpu", "device: cuda"))
    for name in ("load", "loads"):
        monkeypatch.delattr(pickle, name)
    agent = load_agent(finished, "eval.episodes=2", "env.size=3")
    rollout = agent.env.rollout(4, agent.policy)
    assert rollout["action"].shape == (2, 4) and agent.env.size == 3


def test_weights_that_hold_code_are_refused_and_not_run(finished):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(finished / "sprung"),)

    torch.save({"q_network.weight": Trap()}, finished / "weights.pt")
    with pytest.raises(RunError, match=r"weights\.pt cannot be read"):
        load_agent(finished)
    assert not (finished / "sprung").exists()


def test_an_unfinished_run_gives_its_newest_networks_without_the_replay_files(finished):
    with killed_at(608):
        resume(finished, "total_frames=800")
    newest = Checkpoints(finished).newest_intact().states["networks"]
    for folder in finished.glob("checkpoints/*/components/*replay"):
        shutil.rmtree(folder)
    loaded, name = load_agent(finished).networks.state_dict(), "q_network.gru.weight_hh"
    earlier = torch.load(finished / "weights_400.pt", weights_only=True)
    assert loaded[name].equal(newest[name]) and not loaded[name].equal(earlier[name])


@pytest.mark.slow
def test_a_loaded_agent_has_its_skill_in_a_stock_torchrl_env(tmp_path, cli):
    task = "env=gym env.id=tests.toy_envs:Recall-v0 env.num_envs=16 eval.epsilon=0"
    budget = "total_frames=6000 replay.capacity=3000 replay.warmup_frames=500 learner.lr=1e-2"
    rest = "replay.batch_size=16 bonus.scale=0.01 report_every=1e4 checkpoint_every=1e4"
    run(tmp_path / "run", *f"{task} {budget} {rest}".split())
    agent = load_agent(tmp_path / "run")
    env = agent.attach(GymWrapper(Recall(), categorical_action_encoding=True))
    assert env.rollout(80, agent.policy, break_when_any_done=False)["next", "reward"].sum() == 20
    assert cli("evaluate", "run")[1].startswith("Return 1.00 (95% interval: 1.00 to 1.00) and 4.0")
    at_random = json.loads(cli("evaluate", "run", "--json", "eval.epsilon=1", "--episodes=200")[1])
    assert at_random["eval_return_mean"] == pytest.approx(0.5, abs=0.12)


def test_evaluate_draws_episodes_and_follows_its_seed(finished, cli):
    def score(seed):
        return cli("evaluate", finished, "--json", "--seed", seed, "env.size=2", "eval.epsilon=1")

    assert score(1) == score(1) != score(2)
    assert cli("evaluate", finished, "--draw", 2)[0] == 0
    drawn = sorted((finished / "episodes").iterdir())
    assert [path.name[-5:] for path in drawn] == ["0.gif", "0.png", "1.gif", "1.png"]
    assert Image.open(drawn[1]).width > 900 and drawn[1].read_bytes() != drawn[3].read_bytes()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.max_steps=3", "use eval.max_steps"),
        ("seed=1", "cannot apply"),
        ("eval.epsilon=[0", "cannot be read"),
    ],
)
def test_evaluate_refuses_what_it_would_not_use(reference, cli, override, message):
    status, said = cli("evaluate", reference, override)
    assert status == 1 and message in said


def started_from(source, folder, *overrides):
    with killed_at(1):
        run(folder, f"init_from={source}", "seed=1", "checkpoint_every=1", *overrides)
    return Checkpoints(folder).newest_intact().states


@pytest.mark.parametrize(
    ("names", "loaded"),
    [
        ("null", ("q_network", "bonus")),
        ("q_network", ("q_network",)),
        ("[bonus.predictor]", ("bonus.predictor",)),
    ],
)
def test_a_warm_start_takes_just_the_named_networks(reference, tmp_path, names, loaded):
    states, source = started_from(reference, tmp_path, f"init_networks={names}"), weights(reference)
    for name, value in states["networks"].items():
        assert value.equal(source[name]) == name.startswith(loaded), name
    for name, value in states["target_network"].items():
        assert value.equal(states["networks"][f"q_network.{name}"])
    assert (states["epsilon"]["value"].min() < 1) == ("q_network" in loaded)


def test_a_warm_start_keeps_its_own_settings_and_outlives_its_source(finished, tmp_path):
    started_from(finished, tmp_path / "new", "bonus.scale=0.25")
    shutil.rmtree(finished)
    assert resume(tmp_path / "new")["frames"] == 400
    assert load_agent(tmp_path / "new").networks["bonus"].scale == 0.25


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("network.hidden_size=8", r"q_network\..* is \[16, 16\] in the saved run, but \[16, 8\]"),
        ("init_networks=critic", "The saved run has no network 'critic': it has bonus, "),
        ("init_networks=bonus bonus=none", "This run has no network 'bonus'"),
    ],
)
def test_a_warm_start_that_does_not_fit_is_refused(reference, tmp_path, overrides, message):
    with pytest.raises(RunError, match=f"init_from=.*: {message}"):
        run(tmp_path / "new", f"init_from={reference}", *overrides.split())
    assert not list(tmp_path.iterdir())
