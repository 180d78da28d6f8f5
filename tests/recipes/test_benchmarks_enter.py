"""Outside benchmarks, and envs like them, start from one command in each recipe that suits them."""

import ctypes.util

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from tests.recipes.driving import R2D2, compiled_run, killed_at, resume, run, same_weights, weights
from trl_explore.recipes import load_agent
from trl_explore.runs import SettingError, export_agent
from trl_explore.transforms.bonuses import BONUSES

PPO = "ppo_bonus"
DUNGEON = ("env=gym", "env.id=tests.own_envs:Dungeon-v0")
PARTS = (*DUNGEON, "env.kwargs.parts=true")
DISCRETE = [PPO, R2D2, "dqn", "curious_dreamer", "representations"]


@pytest.mark.parametrize("recipe", [*DISCRETE, "curl_dqn", "multitask_dqn"])
@pytest.mark.slow_except(recipe="dqn")
def test_ids_text_and_small_stacked_frames_train_and_resume_exactly(tmp_path, recipe):
    keys = [*DUNGEON, "env.resize=36", "env.grey=true", "env.frame_stack=2"]
    whole = run(tmp_path / "whole", *keys, recipe=recipe)
    with killed_at(0.7 * whole["frames"]):
        run(tmp_path / "cut", *keys, recipe=recipe)
    resume(tmp_path / "cut", recipe=recipe)
    assert same_weights(tmp_path / "whole", tmp_path / "cut")
    assert load_agent(tmp_path / "cut").env.reset()["observation", "camera"].shape[1:] == (
        2,
        36,
        36,
    )


@pytest.mark.slow
@pytest.mark.parametrize("env", [PARTS, ("env=gym", "env.id=tests.batched_envs:LikeIsaacLab")])
@pytest.mark.parametrize("recipe", [PPO, R2D2])
def test_every_bonus_compiles_on_ids_mixed_actions_and_lost_steps(tmp_path, recipe, env):
    env = DUNGEON if (recipe, env) == (R2D2, PARTS) else env
    plus = ",".join(f"{name}:0.1" for name in BONUSES if name not in ("count", "influence"))
    compiled_run(tmp_path, *env, "bonus=count", f"bonus.plus={{{plus}}}", recipe=recipe)
    assert all(x.isfinite().all() for x in weights(tmp_path).values())


@pytest.mark.parametrize("recipe", [PPO, R2D2, "dqn", "sac_bonus"])
@pytest.mark.slow_except(recipe=PPO)
def test_the_bonus_sees_what_the_policy_does_not(tmp_path, recipe, capsys):
    keys = ["network.observation_keys=[glyphs,stats[2:]]", "bonus.observation_keys=[stats[0:2]]"]
    keys += ["bonus=rnd", "bonus.plus={icm:0.5}"]
    run(tmp_path, *(PARTS if recipe == "sac_bonus" else DUNGEON), *keys, recipe=recipe)
    said, agent = capsys.readouterr().err, load_agent(tmp_path)
    assert "plus icm at 0.5. It sees stats[0:2]." in said
    assert f"has {sum(x.numel() for x in agent.networks.parameters()):,} parameters" in said
    assert agent.networks.bonus.view.spec.shape == (2,)
    inputs = export_agent(agent, tmp_path / "agent.pt2")
    assert "observation.glyphs" in inputs and "observation.camera" not in inputs


def test_act_and_an_export_resize_stack_and_give_each_part_of_the_action(tmp_path):
    run(tmp_path, *PARTS, "env.resize=12x16", "env.frame_stack=2", "bonus=none", recipe=PPO)
    agent, env = load_agent(tmp_path, "eval.greedy=true"), gymnasium.make("Dungeon-v0", parts=True)
    with torch.no_grad():
        agent.networks.actor_critic.policy[-1].weight.mul_(30)
    export_agent(agent, tmp_path / "agent.pt2")
    program = torch.export.load(tmp_path / "agent.pt2")
    inputs, seen = program.example_inputs[0][0], env.reset(seed=0)[0]
    agent.reset()
    for _ in range(5):
        inputs |= {f"observation.{name}": torch.tensor(x) for name, x in seen.items()}
        outputs, action = program.module()(inputs), agent.act(seen)
        assert outputs.pop("action.gear") == action["gear"]
        assert outputs.pop("action.turn").item() == pytest.approx(action["turn"][0], abs=1e-5)
        inputs |= {name.removeprefix("next_"): x for name, x in outputs.items()}
        seen = env.step(action)[0]


@pytest.mark.slow
def test_ids_text_and_resizing_export_to_onnx(tmp_path):
    run(tmp_path, *PARTS, "env.resize=12x16", "network.recurrent=false", recipe=PPO)
    agent = load_agent(tmp_path, "eval.greedy=true")
    export_agent(agent, tmp_path / "agent.onnx")
    seen = gymnasium.make("Dungeon-v0").reset(seed=0)[0]
    inputs = {f"observation.{name}": x for name, x in seen.items()}
    inputs["state.started"] = np.array(False)
    gear, turn, _ = onnxruntime.InferenceSession(tmp_path / "agent.onnx").run(None, inputs)
    agent.reset()
    assert gear == (action := agent.act(seen))["gear"] and np.allclose(
        turn, action["turn"], atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "frames"), [(PPO, 40_000), ("sac_bonus", 8000)])
def test_a_choice_and_a_float_are_learned_together(tmp_path, recipe, frames):
    keys = ["env=gym", "env.id=tests.own_envs:Archer-v0", "bonus=none", "compile=false"]
    keys += [f"total_frames={frames}", "eval.greedy=true", "eval.episodes=200"]
    assert run(tmp_path, *keys, recipe=recipe, preset="default")["eval_return_mean"] > 0.9


@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        *((x, "env=gym env.id=tests.batched_envs:LikeIsaacLab") for x in DISCRETE),
        *((x, "env=minihack") for x in DISCRETE),
        *((x, "env=envpool") for x in ("dqn", "sac_bonus", "latent_ode", "latent_ode_mpc")),
        *((x, "env=gymnax") for x in (R2D2, "sac_bonus", "latent_ode")),
        *(
            (x, "env=gym env.id=tests.own_envs:Archer-v0")
            for x in ("curious_dreamer", "latent_ode")
        ),
        (PPO, "env=gym env.id=tests.batched_envs:Counts-v0 collector=process"),
        ("sac_bonus", "env=gym env.id=FetchReach-v4"),
        ("dqn", "env=gym env.vectorized=true bonus=ngu"),
        ("curious_dreamer", "env=craftax"),
        (R2D2, "env=gym env.id=MinAtar/Breakout-v1 network.layers=null encoder.layers=null"),
        ("dqn", "env=gym env.id=popgym-RepeatPreviousEasy-v0 env.frame_stack=5"),
        (PPO, "env=gym env.id=VizdoomMyWayHome-v1 env.resize=[60,80]"),
        (PPO, "env=minihack env.observation_keys=[glyphs] eval.env_kwargs.id=Room-5x5"),
        (PPO, "env=minihack env.id=LavaCrossingS19N13"),
        (PPO, "env=minihack env.frame_stack=2"),
        ("dqn", "env=atari env.resize=42"),
        (R2D2, "env=labyrinth env.frame_stack=3"),
    ],
)
@pytest.mark.slow_except(recipe=PPO, keys="env.id=tests.batched_envs:LikeIsaacLab")
@pytest.mark.slow_except(recipe="dqn", keys="env.vectorized=true")
def test_it_starts_from_one_command_and_loads_again(tmp_path, monkeypatch, recipe, keys):
    monkeypatch.chdir(tmp_path)  # ViZDoom leaves files where it runs.
    assert run(tmp_path / "run", *keys.split(), recipe=recipe)["updates"] > 0
    agent = load_agent(tmp_path / "run")
    assert agent.env.rollout(3, agent.policy, break_when_any_done=False).shape[1] == 3
    agent.env.close()


@pytest.mark.slow
def test_a_jax_env_resumes_exactly(tmp_path):
    run(tmp_path / "whole", "env=gymnax", recipe=PPO)
    with killed_at(300):
        run(tmp_path / "cut", "env=gymnax", recipe=PPO)
    resume(tmp_path / "cut", recipe=PPO)
    assert same_weights(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.slow
@pytest.mark.skipif(not ctypes.util.find_library("Qt5Gui"), reason="Procgen needs Qt 5")
def test_procgen_is_scored_on_other_levels_and_has_a_video(tmp_path):
    keys = ["env=envpool", "env.id=MazeEasy-v0", "env.kwargs={num_levels:1,start_level:5}"]
    run(tmp_path, *keys, "eval.env_kwargs.start_level=7", recipe=PPO, draws=True)
    env = load_agent(tmp_path).env
    env.rand_step(env.reset())
    assert env.said(["level_seed"])["level_seed"].unique().tolist() == [7]
    assert Image.open(tmp_path / "episode.gif").size == (256, 256)


def test_evaluation_takes_other_arguments_and_a_misfit_is_refused_at_once(tmp_path, capsys):
    keys = [*DUNGEON, "env.kwargs.side=400", "bonus=none", "total_frames=96", "env.resize=8"]
    summary = run(
        tmp_path / "run", *keys, "eval.env_kwargs={prize:5,side:9}", recipe=PPO, draws=True
    )
    assert summary["eval_return_mean"] == 20
    assert Image.open(tmp_path / "run/episode.gif").size == (256, 256)
    with pytest.raises(SettingError, match="other observations or actions than in training"):
        run(
            tmp_path / "other",
            *DUNGEON,
            "env.kwargs.side=500",
            "eval.env_kwargs.side=9",
            recipe=PPO,
        )
    assert "go to the 72,000 values of 'camera'. Set env.resize" in capsys.readouterr().err
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("env=gym env.resize=32", "env.resize: The observation has no image"),
        ("env=gym env.resize=[0,3]", "give a side, or a height and a width"),
        ("env=gym network.observation_keys=[observation[0:9]]", "no part of that entry"),
        (
            "env=labyrinth eval.env_kwargs.walls=3",
            "has walls, but env=labyrinth takes distractor, pixels, size",
        ),
        ("env=gym env.id=Pendulum-v1 env.vectorized=true", "has no batched version"),
        (
            "env=gym env.vectorized=true env.wrappers=[gymnasium.wrappers.vector:NormalizeReward]",
            "Take the vector wrapper NormalizeReward out",
        ),
        ("env=envpool env.wrappers=[a:B]", "takes no env.wrappers"),
    ],
)
def test_a_mistake_is_refused_by_its_key(tmp_path, keys, message):
    with pytest.raises(SettingError, match=message):
        run(tmp_path, *keys.split(), recipe=PPO)
