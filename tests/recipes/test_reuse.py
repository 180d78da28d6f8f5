"""Using a run again: behind wrappers that learn, with other bonuses, and from a stranger."""

import pickle
import shutil
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers

from tests.envs.test_snapshots import Call
from tests.recipes.driving import resume, run, weights
from tests.recipes.saved import SAVED
from trl_explore.recipes import load_agent
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.cli.sweep_folder import check_recorded_command
from trl_explore.runs import Run, SettingError

NORMALIZE = "gymnasium.wrappers:NormalizeObservation"
EXPLORE = "behaviour=plan2explore"


class Centred(gymnasium.ObservationWrapper):
    mean = 0.0

    def observation(self, observation):
        self.mean += 0.1 * (observation - self.mean)
        return observation - self.mean


class Noisy(gymnasium.ObservationWrapper):
    def __init__(self, env, seed=None):
        super().__init__(env)
        self.generator = np.random.default_rng(seed)

    def observation(self, observation):
        return observation + self.generator.random()


def normalized_cartpole():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(gymnasium.make("CartPole-v1")))


if "NormalizedCartPole-v0" not in gymnasium.registry:
    gymnasium.register("NormalizedCartPole-v0", normalized_cartpole)


def env_of(*overrides):
    torch.manual_seed(0)
    config = load_config("dqn", ["preset=smoke", "env.num_envs=2", *overrides])
    return config.env.build(config, torch.device("cpu"), "learner")


def test_an_agent_behind_normalize_observation_keeps_the_statistics_in_its_weights(tmp_path):
    run(tmp_path, f"env.wrappers=[{NORMALIZE}]", "env.normalize_observations=false", recipe="dqn")
    assert any(".view." in name for name in weights(tmp_path))
    agent = load_agent(tmp_path, "eval.epsilon=0", "eval.episodes=1")
    steps = agent.env.rollout(1, agent.policy)[0]
    state = agent.env.simulators.copies[0].unwrapped.state
    assert np.allclose(steps["next", "observation"][0], state)
    agent.reset()
    assert agent.act(steps["observation"][0].numpy()) == steps["action"][0]


def test_normalizers_inside_an_envs_entry_point_pass_on_its_own_values():
    own, plain = (
        env_of(f"env.id={x}").rollout(4) for x in ("NormalizedCartPole-v0", "CartPole-v1")
    )
    assert (own == plain).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"env.wrappers=[{__name__}:Centred]", "Centred learns from earlier episodes"),
        (f"env.wrappers=[{NORMALIZE},{__name__}:Noisy]", "Noisy may rely on the observations"),
        ("env.id=NormalizedCartPole-v0 env.normalize_rewards=false", "normalize_rewards=true"),
        (
            "env=torchrl env.wrappers=[{torchrl.envs:VecNormV2:{in_keys:[observation]}}]",
            "VecNormV2 learns from earlier episodes",
        ),
    ],
)
def test_statistics_that_cannot_follow_the_agent_are_refused(overrides, message):
    with pytest.raises(SettingError, match=message):
        env_of(*overrides.split())


@pytest.mark.parametrize("seed", ["null", "3"])
def test_noise_is_not_taken_for_learning(seed):
    env = env_of(f"env.wrappers=[{{{__name__}:Noisy:{{seed:{seed}}}}},{NORMALIZE}]")
    assert env.simulators.normalizers == ["observations"]


class Started(Exception):
    pass


def first_weights(source, recipe, overrides):
    def stop(run):
        raise Started(run.networks.state_dict())

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Started) as started:
        patch.setattr(Run, "__enter__", stop)
        run(source / "unused", f"init_from={source}", "seed=1", *overrides.split(), recipe=recipe)
    return started.value.args[0]


@pytest.mark.parametrize(
    ("recipe", "before", "after", "policy"),
    [
        ("ppo_bonus", "bonus=rnd learner.value_heads=2", "bonus=none", "actor_critic."),
        ("ppo_bonus", "bonus=rnd learner.value_heads=2", "bonus=noveld", "actor_critic."),
        ("ppo_bonus", "bonus=none", "bonus=icm learner.value_heads=2", "actor_critic."),
        ("sac_bonus", "bonus=maxinfo", "bonus=none", "policy."),
        ("curious_dreamer", f"{EXPLORE} explore.reward_weight=0", EXPLORE, "explorer.actor."),
    ],
)
def test_a_policy_is_fine_tuned_with_other_rewards(trained, recipe, before, after, policy):
    saved = weights(source := trained(recipe, *before.split()))
    first = first_weights(source, recipe, after)
    kept = [name for name in saved if name.startswith(policy)]
    assert kept
    for name in kept:
        rows = 0 if ".value.2." in name else ...  # The task's head.
        assert first[name][rows].equal(saved[name][rows]), name
    both = [name for name in saved.keys() & first.keys() if name.startswith("bonus.")]
    assert not any(first[name].equal(saved[name]) for name in both if name.endswith("weight"))


@pytest.fixture
def downloaded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(SAVED / "dqn_format_2", tmp_path / "downloaded")


def test_resuming_runs_nothing_in_a_checkpoint(downloaded, tmp_path, capsys):
    (file,) = downloaded.glob("checkpoints/*/components/*-collector/state.pt")
    state = torch.load(file, weights_only=True)
    payload = pickle.dumps(Call(open, str(tmp_path / "mark"), "w"))
    state["simulators"]["pickle"] = torch.tensor(list(payload), dtype=torch.uint8)
    torch.save(state, file)
    assert resume(downloaded, recipe="dqn")["frames"] == 384
    assert "episodes restart" in capsys.readouterr().err and not (tmp_path / "mark").exists()


@pytest.mark.parametrize(("module", "start"), [("downloaded.cargo", "."), ("cargo", "downloaded")])
@pytest.mark.parametrize("use", [load_agent, lambda folder: resume(folder, recipe="dqn")])
def test_a_config_cannot_import_a_file_of_its_folder(downloaded, monkeypatch, module, start, use):
    (downloaded / "cargo.py").write_text(f"open({str(downloaded / 'mark')!r}, 'w')")
    config = downloaded / "config.yaml"
    config.write_text(config.read_text().replace("CartPole-v1", f"{module}:CartPole-v1"))
    monkeypatch.chdir(start)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.delitem(sys.modules, "downloaded", raising=False)
    with pytest.raises(SettingError, match="no code in a run's folder is run"):
        use(downloaded)
    assert not (downloaded / "mark").exists()


@pytest.mark.parametrize(
    "words",
    [
        "+hydra.callbacks.mark._target_=builtins.open",
        "hydra.launcher._target_=builtins.open",
        "hydra.launcher.setup=[date]",
        "--config-dir=sweep --config-name=cargo",
        "--config-dir=. +sweep=cargo",
        "preset=../../sweep/cargo",
    ],
)
def test_a_sweeps_record_cannot_name_code_to_run(tmp_path, words):
    own = [
        "-m",
        "seed=0,1",
        "out=/runs/../sweep",
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=2",
    ]
    check_recorded_command("dqn", tmp_path / "sweep", own, str(tmp_path), ())
    with pytest.raises(SettingError, match="could run code"):
        check_recorded_command("dqn", tmp_path / "sweep", own + words.split(), str(tmp_path), ())
