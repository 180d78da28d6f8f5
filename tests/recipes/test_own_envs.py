"""A user's env in every recipe: its structure, its units, its masks, and how it is made."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

from tests.recipes.driving import (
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
from trl_explore.recipes.cli.catalog import RECIPES
from trl_explore.recipes.cli.launch import load_config
from trl_explore.runs import SettingError, evaluate
from trl_explore.transforms.bonuses import BONUSES

R2D2, PPO, DQN = AGENTS = ("r2d2_curiosity", "ppo_bonus", "dqn")
ROOM = ("env=gym", "env.id=tests.own_envs:Room-v0")
EVERYTHING = ("env=gym", "env.id=tests.own_envs:Everything-v0")
FORMS = {
    "large units": "{unit:1000}",
    "masked": "{mask:info}",
    "unit-sized": "{}",
    "large rewards": "{prize:1e4}",
    "camera": "{camera:true}",
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("recipe", [PPO, DQN])
@pytest.mark.slow_except(recipe="ppo_bonus", form="large units")
def test_the_defaults_solve_a_room_in_each_form(tmp_path, recipe, form):
    settings = (
        *ROOM,
        f"env.kwargs={FORMS[form]}",
        "bonus=none",
        f"total_frames={5e4 if form == 'camera' else 3e4:.0f}",  # Images are slower to learn.
        "compile=false",
    )
    summary = run(tmp_path, *settings, "eval.episodes=128", recipe=recipe, preset="default")
    assert summary["eval_return_mean"] >= 0.95 * (1e4 if form == "large rewards" else 1)


@pytest.mark.parametrize("recipe", [*AGENTS, "multitask_dqn", "curious_dreamer"])
@pytest.mark.slow_except(recipe=["r2d2_curiosity", "ppo_bonus", "dqn"])
def test_other_units_train_the_same_network_and_are_logged_raw(tmp_path, recipe):
    # Powers of two, so that only the exponents differ.
    more = ["model.standardize=true"] if recipe == "curious_dreamer" else []
    more += ["bonus=icm"] if recipe in AGENTS else []
    # It takes its statistics from training alone, so its first steps depend on the units.
    sees_raw_at_first = recipe == "multitask_dqn"
    for unit in (2, 2048):
        run(
            tmp_path / str(unit),
            *ROOM,
            f"env.kwargs={{unit:{2 if sees_raw_at_first else unit},prize:{unit}}}",
            *more,
            recipe=recipe,
        )
    small, large = (load_agent(tmp_path / x).networks for x in ("2", "2048"))
    torch.testing.assert_close(dict(small.named_parameters()), dict(large.named_parameters()))
    returns = [[float(x["episode_return"] or 0) for x in rows(tmp_path / y)] for y in ("2", "2048")]
    assert returns[1] == pytest.approx([1024 * x for x in returns[0]], rel=1e-4) and any(returns[0])


def test_statistics_follow_training_are_saved_and_stay_put_in_evaluation(tmp_path):
    run(tmp_path, *ROOM, "env.kwargs={unit:1000}", "bonus=icm", recipe=PPO)
    saved, agent = weights(tmp_path), load_agent(tmp_path)
    assert saved["actor_critic.encoder.view.entries.0.moments.count"] == 1024 + 384
    assert saved["bonus.view.entries.0.moments.count"] == 1024
    assert (saved["actor_critic.encoder.view.entries.0.shift"] - 500).abs().max() < 200
    evaluate(agent.env, agent.policy, 4)
    assert all(x.equal(saved[name]) for name, x in agent.networks.state_dict().items())


def test_ppos_first_ratios_are_one_while_the_statistics_move(tmp_path):
    once = ("learner.epochs=1", "learner.minibatches=1", "bonus=none")
    run(tmp_path, *ROOM, "env.kwargs={unit:1000,mask:info}", *once, recipe=PPO)
    assert max(abs(float(row["kl_approx"])) for row in rows(tmp_path)) < 1e-7


def _for(recipe, env):
    if recipe == "multitask_dqn":
        twin = "AllThings" if "Everything" in env[1] else "OtherRoom"
        return (env[0], f"env.id=[{env[1].partition('=')[2]},tests.own_envs:{twin}-v0]")
    more = {"representations": ["encoder=wmse"], "sac_bonus": ["env.kwargs={continuous:true}"]}
    return (*env, *more.get(recipe, []))


@pytest.mark.parametrize("recipe", [x for x in RECIPES if not x.startswith("latent_ode")])
@pytest.mark.slow_except(recipe="r2d2_curiosity")
def test_each_kind_of_entry_trains_and_resumes_exactly(tmp_path, recipe, capsys):
    settings = (*_for(recipe, EVERYTHING), "checkpoint_every=48")
    run(tmp_path / "whole", *settings, recipe=recipe)
    said = capsys.readouterr().err
    assert "sensors.depth: image [2, 6, 6]" in said and "mission: left out" in said
    with killed_at(170):
        run(tmp_path / "broken", *settings, recipe=recipe)
    resume(tmp_path / "broken", recipe=recipe)
    assert same_weights(tmp_path / "whole", tmp_path / "broken")
    agent = load_agent(tmp_path / "whole")
    assert agent.env.rollout(2, agent.policy)["observation", "sensors", "camera"].shape[2] == 3
    layers = [x for x in agent.networks.modules() if isinstance(x, torch.nn.Conv2d)]
    assert {1, 2, 3} <= {layer.in_channels for layer in layers}


@pytest.mark.parametrize("recipe", ["latent_ode", "latent_ode_mpc"])
def test_the_ode_recipes_join_vectors_and_refuse_images_by_name(tmp_path, recipe):
    settings = (*EVERYTHING, "env.kwargs={continuous:true}", "model=none")
    with pytest.raises(
        SettingError, match=r"Leave 'sensors\.camera' out with env\.observation_keys"
    ):
        run(tmp_path, *settings, recipe=recipe)
    run(tmp_path, *settings, "env.observation_keys=[shape,done]", recipe=recipe)
    actions = torch.load(tmp_path / "trajectories.pt")["steps"]["action"]
    assert weights(tmp_path)["actor.encoder.mean"].shape == (13,) and actions.min() >= 30


@pytest.mark.parametrize("recipe", AGENTS)
@pytest.mark.parametrize("bonus", [x for x in BONUSES if x != "influence"])
@pytest.mark.slow_except(bonus="lwm", recipe=["r2d2_curiosity", "ppo_bonus"])
def test_each_bonus_takes_a_composite_observation(tmp_path, recipe, bonus):
    run(tmp_path, *EVERYTHING, f"bonus={bonus}", recipe=recipe)
    assert float(rows(tmp_path)[-1]["bonus_raw"]) != 0


@pytest.mark.parametrize("encoder", ["cpc", "idf", "stdim", "iic", "curl"])
@pytest.mark.parametrize("recipe", ["representations", R2D2])
@pytest.mark.slow
def test_each_encoder_loss_takes_a_composite_observation(tmp_path, recipe, encoder):
    run(tmp_path, *EVERYTHING, f"encoder={encoder}", recipe=recipe)
    assert any(
        name.startswith(f"loss_{encoder[:2]}") or "inverse" in name for name in rows(tmp_path)[-1]
    )


@pytest.mark.parametrize("compiler", ["torch", "auto"])
@pytest.mark.parametrize("recipe", [*AGENTS, "curl_dqn"])
@pytest.mark.slow
def test_composite_observations_and_masks_compile(tmp_path, recipe, compiler):
    env = (
        EVERYTHING
        if recipe == "curl_dqn"
        else (*ROOM, "env.kwargs={camera:true,mask:entry}", "bonus=noveld")
    )
    summary, _ = compiled_run(tmp_path, *env, f"compiler={compiler}", recipe=recipe)
    assert summary["compiled"] and not summary["eager_parts"]


def test_a_bonus_sees_only_the_entries_that_it_is_given(tmp_path):
    # The goal stays put in an episode, so only its first step is new.
    camera = (*ROOM, "env.kwargs={camera:true}", "bonus=count", "bonus.exponent=50")
    for name, keys in (("goal", "goal"), ("camera", "[sensors.camera]")):
        run(tmp_path / name, *camera, f"bonus.observation_keys={keys}", recipe=PPO)
    goal, seen = (float(rows(tmp_path / x)[0]["bonus_raw"]) for x in ("goal", "camera"))
    assert goal < 0.15 and seen > 0.4
    with pytest.raises(SettingError, match=r"no entry 'note': it has goal\.0, goal\.1, sensors"):
        run(tmp_path / "no", *camera, "bonus.observation_keys=note", recipe=PPO)


@pytest.mark.parametrize("source", ["info", "method", "entry"])
@pytest.mark.parametrize("recipe", [*AGENTS, "multitask_dqn", "representations"])
@pytest.mark.slow_except(recipe="r2d2_curiosity", source=["info", "method"])
def test_no_illegal_action_is_ever_taken(tmp_path, recipe, source, capsys):
    run(tmp_path, *_for(recipe, ROOM), f"env.kwargs={{mask:{source}}}", recipe=recipe)
    assert "action: 4 choices, masked by" in capsys.readouterr().err  # The env raises otherwise.


@pytest.mark.parametrize("recipe", ["curious_dreamer", "latent_ode"])
def test_a_recipe_that_imagines_refuses_a_mask(tmp_path, recipe):
    with pytest.raises(SettingError, match=r"info\['action_mask'\].*env\.action_mask=null"):
        run(tmp_path / "run", "env=gym", "env.id=Taxi-v4", recipe=recipe)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [R2D2, PPO])
def test_actors_get_the_structure_the_masks_and_the_statistics(tmp_path, recipe):
    settings = (
        *ROOM,
        "env.kwargs={camera:true,mask:info}",
        "collector=process",
        "env.asynchronous=true",
    )
    once = ["learner.epochs=1", "learner.minibatches=1"] if recipe == PPO else []
    run(tmp_path, *settings, *once, recipe=recipe)
    assert all(abs(float(row.get("kl_approx", 0))) < 1e-7 for row in rows(tmp_path))
    assert float(rows(tmp_path)[-1]["bonus_raw"]) > 0


def test_arguments_and_wrappers_reach_the_env_in_training_and_afterwards(tmp_path):
    stack = "{gymnasium.wrappers:FrameStackObservation:{stack_size:3}}"
    wrappers = f"[gymnasium.wrappers:FlattenObservation,{stack}]"
    lake = ("env.id=FrozenLake-v1", "env.kwargs={is_slippery:false}", "env.kwargs.map_name=8x8")
    run(tmp_path, *lake, f"env.wrappers={wrappers}", recipe=DQN)
    env = load_agent(tmp_path).env
    assert env.reset()["observation"].shape[1:] == (3, 64)
    assert len(env.simulators.copies[0].unwrapped.P[0][0]) == 1


def test_arguments_can_be_swept(cli, tmp_path):
    words = (DQN, "-m", "preset=smoke", "hydra/launcher=basic", "env.id=FrozenLake-v1")
    assert cli(*words, "env.kwargs={is_slippery:false},{is_slippery:true}", "out=s")[0] == 0
    configs = [yaml.safe_load(x.read_text()) for x in sorted(tmp_path.glob("s/*/config.yaml"))]
    assert [x["env"]["kwargs"] for x in configs] == [{"is_slippery": x} for x in (False, True)]


@pytest.mark.parametrize(
    ("recipe", "env"),
    [(DQN, "env.id=tests.own_envs:Line"), (PPO, "env.id=torchrl.envs:PendulumEnv")]
    + [(x, "seed=0") for x in RECIPES],
)
@pytest.mark.slow_except(env=["env.id=tests.own_envs:Line", "env.id=torchrl.envs:PendulumEnv"])
def test_a_torchrl_env_trains_and_loads(tmp_path, recipe, env):
    run(
        tmp_path,
        "env=torchrl",
        env,
        *["encoder=idf"] * (recipe == "representations"),
        recipe=recipe,
    )
    agent = load_agent(tmp_path)
    assert "action" in agent.env.rollout(2, agent.policy)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{PPO} env.id=CartPole-v1", "add env=gym"),
        (f"{R2D2} env.id=CartPole-v1", "add env=gym"),
        ("latent_ode_mpc env.id=Pendulum-v1", "add env=gym"),
        (f"{DQN} env.kwargs={{slippery:true}}", "unexpected keyword argument 'slippery'"),
        (f"{DQN} env.kwargs=3", "give names and values"),
        (f"{DQN} env.wrappers=[pathlib:Path]", "it must subclass Wrapper"),
        (f"{DQN} env.wrappers=gymnasium.wrappers:FrameStackObservation", "'stack_size'"),
        (f"{DQN} env.action_mask=legal", "'legal' is neither in the observation nor in info"),
        (f"{DQN} env=torchrl env.id=pathlib:Path", "it must subclass EnvBase"),
        (f"{DQN} env=atari env.id=Pendulum-v1", "add env=gym"),
        ("multitask_dqn env=atari env.id=[Pong,ALE/Boxing-v5]", "mixes protocols"),
    ],
)
def test_a_mistake_in_naming_an_env_gets_one_line(cli, tmp_path, words, message):
    status, said = cli(*words.split(), "preset=smoke")
    assert (
        status == 1 and message in said and said.count("\n") == 1 and not list(tmp_path.iterdir())
    )


def test_a_v5_name_gets_v5s_protocol_unless_a_key_says_otherwise():
    def protocol(*words):
        env = load_config(R2D2, ["env=atari", *words]).env
        return env.sticky_actions, env.episodic_life, env.noops, env.max_steps

    assert protocol("env.id=ALE/Pong-v5") == (0.25, False, 0, None)
    assert protocol("env.id=ALE/Pong-v5", "env.sticky_actions=0") == (0, False, 0, None)
    assert protocol("env.id=Pong") == (0, True, 30, 10_000)


def test_a_run_of_the_first_release_keeps_its_reading_and_passes_it_on(tmp_path):
    old = shutil.copytree(Path(__file__).parent / "saved_runs/dqn_format_1", tmp_path / "old")
    for config in (load_config(DQN, [f"resume={old}"]), load_config(DQN, [f"init_from={old}"])):
        env = config.env
        assert env.flatten and env.action_mask is None
        assert not (env.normalize_observations or env.normalize_rewards or env.rescale_actions)


@pytest.mark.slow
def test_an_envs_module_here_wins_over_an_installed_namesake(tmp_path):
    registration = "gymnasium.register('Mine-v0', 'gymnasium.envs.toy_text:BlackjackEnv')"
    (tmp_path / "this.py").write_text(f"import gymnasium\n{registration}\n")
    words = (DQN, "preset=smoke", "env.id=this:Mine-v0", "out=run")
    assert (result := command(*words, cwd=tmp_path)).returncode == 0, result.stderr
