import functools

import gymnasium
import pytest
from PIL import Image

from tests.recipes import driving
from tests.recipes.driving import after_each_turn, killed_at, rows, weights
from trl_explore.data.curious_sampler import MODES
from trl_explore.envs import EnvError, craftax_tiles
from trl_explore.modules import DreamerActor
from trl_explore.recipes import load_agent
from trl_explore.recipes.cli.launch import load_config
from trl_explore.runs import Pace, SettingError

dream = functools.partial(driving.run, recipe="curious_dreamer")


@pytest.mark.slow
def test_plan2explore_runs_in_every_replay_mode_and_each_draws_its_own_batches(tmp_path):
    for mode in MODES:
        with killed_at(192):
            dream(
                tmp_path / mode,
                f"replay={mode}",
                "behaviour=plan2explore",
                "replay.count_weight=10",
                "replay.unseen=20",
            )
    assert len({(tmp_path / mode / "weights.pt").read_bytes() for mode in MODES}) == len(MODES)
    logged = {name for name, value in rows(tmp_path / "td")[-1].items() if value}
    assert logged >= {
        "loss_critic_reward_explorer",
        "loss_critic_disagreement_explorer",
        "prior_entropy",
    }


@pytest.mark.parametrize("envs", [1, 4])
def test_a_train_ratio_of_512_is_an_update_for_every_two_steps(envs):
    cfg = load_config("curious_dreamer", ["preset=paper", f"env.num_envs={envs}"])
    pace, start = Pace(cfg.replay.warmup_frames, cfg.frames_per_update), cfg.replay.warmup_frames
    assert sum(pace.updates_due(start + x, envs) for x in range(envs, 1001, envs)) == 500
    assert (cfg.env.name, cfg.model.belief, cfg.total_frames) == ("crafter", 4096, 10**6)


def test_the_explorer_acts_until_its_frame_and_a_stream_without_weight_has_no_critic(
    tmp_path, monkeypatch
):
    forward, acting, turns = DreamerActor.forward, [], {}
    spy = lambda self, step: (acting.append(list(self.behaviour.critics)), forward(self, step))[1]  # noqa: E731
    monkeypatch.setattr(DreamerActor, "forward", spy)
    with after_each_turn(lambda run: turns.update({run.frames: acting[-1]})):
        dream(tmp_path, "behaviour=plan2explore", "explore.until=128", "explore.reward_weight=0")
    assert (turns[128], turns[136]) == (["disagreement"], ["reward"])


@pytest.mark.parametrize(
    ("overrides", "pictures"),
    [
        (
            "env.id=tests.toy_envs:Both-v0",
            {f"predictions_{x}.gif" for x in ("arm", "camera", "leg")},
        ),
        pytest.param(
            "env=dmc behaviour=plan2explore explore.until=128 replay=td",
            {"predictions.gif"},
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.slow
def test_the_updates_and_each_actor_are_one_graph_and_the_predictions_are_drawn(
    tmp_path, overrides, pictures
):
    summary, graphs = driving.compiled_run(tmp_path, *overrides.split(), recipe="curious_dreamer")
    assert (summary["updates"], graphs) == (9, 3 + ("plan2explore" in overrides)) and all(
        x.isfinite().all() for x in weights(tmp_path).values()
    )
    assert {path.name for path in tmp_path.glob("predictions*")} == pictures
    assert all(Image.open(tmp_path / name).n_frames == 6 for name in pictures)


def test_measuring_the_new_objects_error_leaves_training_alone(tmp_path):
    for name, every in (("often", 8), ("seldom", 192)):
        dream(tmp_path / name, "env=changing", "env.change_at=96", f"report_every={every}")
    assert driving.same_weights(tmp_path / "often", tmp_path / "seldom")
    assert all(row["new_object_error"] for row in rows(tmp_path / "often"))


def test_r2d2_takes_curious_replay_and_resumes_its_counts(tmp_path):
    seen = []
    with after_each_turn(lambda run: seen.append(run._parts["replay"].sampler.slots)):
        driving.run(tmp_path / "whole", "replay=curious")
    visited = seen[-1].visits > 0
    assert (
        seen[-1].visits.sum() > 10
        and 0 < seen[-1].losses[visited].min() <= seen[-1].losses.max() < 1
    )
    with killed_at(300):
        driving.run(tmp_path / "broken", "replay=curious")
    driving.resume(tmp_path / "broken")
    assert driving.same_weights(tmp_path / "whole", tmp_path / "broken")
    with pytest.raises(SettingError, match="follows the error of bonus=lwm"):
        driving.run(tmp_path / "no", "replay=curious", "bonus=none")


@pytest.mark.slow
@pytest.mark.parametrize("env", ["crafter", "atari", "minigrid", "catch"])
def test_the_other_envs_run(tmp_path, env):
    summary = dream(tmp_path, f"env={env}")
    assert summary["updates"] == 9 and ("crafter_score" in summary) == (env == "crafter")


ORCHARD = "tests.objectives.test_tile_model:Orchard-v0"
TILES = ("model=tiles", f"env.id={ORCHARD}")


def test_the_model_of_tiles_resumes_exactly_with_its_memory(tmp_path):
    assert dream(tmp_path / "whole", *TILES)["updates"] == 9
    with killed_at(144):
        dream(tmp_path / "broken", *TILES)
    driving.resume(tmp_path / "broken", recipe="curious_dreamer")
    assert driving.same_weights(tmp_path / "whole", tmp_path / "broken")


def test_only_the_model_of_tiles_needs_the_reward_to_act(tmp_path):
    seen, _ = (env := gymnasium.make(ORCHARD)).reset(seed=0)
    agents = {}
    for model in ("cpu", "tiles"):
        dream(tmp_path / model, f"model={model}", f"env.id={ORCHARD}")
        agents[model] = load_agent(tmp_path / model)
        agents[model].reset()
        agents[model].act(seen)
    assert agents["cpu"].act(seen) in env.action_space
    with pytest.raises(EnvError, match="reads the last reward"):
        agents["tiles"].act(seen)


@pytest.mark.parametrize("env", ["env=craftax", "env=gym model=tiles"])
def test_the_model_of_tiles_has_its_own_setting_on_any_env(env):
    cfg = load_config("curious_dreamer", env.split())
    assert (cfg.replay.length, cfg.learner.observation_weight) == (2, 0.2)


@pytest.mark.slow
def test_an_agent_of_tiles_plays_the_craftax_packages_own_env(tmp_path):
    jax = pytest.importorskip("jax")
    make = pytest.importorskip("craftax.craftax_env").make_craftax_env_from_name
    dream(tmp_path, "env=craftax", "model=tiles")
    seen, _ = make("Craftax-Classic-Symbolic-v1", auto_reset=False).reset(jax.random.key(0))
    (agent := load_agent(tmp_path)).reset()
    assert agent.act(craftax_tiles(seen)) in range(17)
    assert load_config("ppo_bonus", ["env=craftax", f"init_from={tmp_path}"]).env.tiles


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("behaviour=plan2explore", "needs a latent model"),
        ("replay=td", "needs a latent model"),
        ("learner.gradient=dynamics", "needs a latent model"),
        ("env.id=CartPole-v1", r"needs two entries.*observation \[4\]"),
    ],
)
def test_what_the_model_of_tiles_cannot_serve_is_refused(tmp_path, key, message):
    with pytest.raises(SettingError, match=message):
        dream(tmp_path, *TILES, key)
