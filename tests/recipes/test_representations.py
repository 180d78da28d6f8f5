import functools
import json
import shutil

import pytest
import torch

from tests.recipes import driving
from tests.recipes.driving import compiled_run, killed_at, resume, rows, same_weights, weights
from trl_explore.envs import RAM_LABELS, Catch, Labyrinth, MiniGrid
from trl_explore.modules import ConvEncoder
from trl_explore.recipes import load_agent
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.common.encoders import ENCODERS
from trl_explore.runs import SettingError

run = functools.partial(driving.run, recipe="representations")
PIXELS = ("env=gym", "env.id=tests.toy_envs:Pixels-v0")
DIAL = ("env=gym", "env.id=tests.toy_envs:Dial-v0", "probe.labels={dial:{at:at}}")


def under(prefix, folder):
    return {k.removeprefix(prefix): x for k, x in weights(folder).items() if k.startswith(prefix)}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    run(folder, *PIXELS, "encoder.size=6")
    return folder


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.slow_except(encoder="wmse")
def test_each_encoder_is_one_graph_resumes_exactly_and_loads(tmp_path, monkeypatch, encoder):
    options = (*PIXELS, f"encoder={encoder}")
    run(tmp_path / "whole", *options)
    with killed_at(300):
        run(tmp_path / "broken", *options)
    resume(tmp_path / "broken", recipe="representations")
    assert same_weights(tmp_path / "whole", tmp_path / "broken")
    agent = load_agent(tmp_path / "whole")
    steps = agent.env.rollout(2, agent.policy)
    assert steps["embedding"].shape[-1] == (4 if encoder == "iic" else 8)
    assert ("context" in steps) == (encoder == "cpc")

    summary, graphs = compiled_run(tmp_path / "compiled", *options, recipe="representations")
    assert graphs == (encoder != "random")
    assert summary["updates"] == (0 if encoder == "random" else 9) and "probe_f1" not in summary
    assert (tmp_path / "compiled" / "embedding.png").exists()


@pytest.mark.parametrize("encoder", [x for x in ENCODERS if x != "random"])
@pytest.mark.parametrize("change", ["", "colour_jitter=0.5", "max_shift=4", "intensity=0.2"])
def test_each_augmentation_reaches_every_encoder_and_defaults_to_its_papers(encoder, change):
    keys = [f"encoder.{x}" for x in ("max_shift=0", "intensity=0", change) if change]
    keys = [*{x.partition("=")[0]: x for x in keys}.values(), f"encoder={encoder}"]
    settings, env = load_config("representations", keys).encoder, Catch(2)
    network, seen = settings.build(env), []
    loss, steps = settings.build_loss(env, network), env.rollout(4)
    next(x for x in network.modules() if isinstance(x, ConvEncoder)).register_forward_pre_hook(
        lambda _, inputs: seen.extend(inputs[0])
    )
    loss(steps)
    frames = torch.cat([steps["observation"], steps["next", "observation"]]).flatten(0, 1)
    are_real = all(any(x.equal(frame) for frame in frames) for x in seen)
    assert seen and are_real == (not change and encoder not in ("wmse", "curl"))


@pytest.mark.parametrize("is_maze", [True, False])
def test_a_small_image_is_recoloured_and_a_grid_of_ids_is_not(is_maze):
    env = Labyrinth(pixels=True) if is_maze else MiniGrid("MiniGrid-DoorKey-5x5-v0")
    settings = load_config("representations", ["encoder=idf", "encoder.colour_jitter=0.5"]).encoder
    seen = env.reset()["observation"]
    assert settings.build_loss(env, settings.build(env)).augment(seen).equal(seen) != is_maze


@pytest.mark.parametrize(
    "game", ["Pong env.full_size=true", "Boxing env.frame_stack=2", *list(RAM_LABELS)[2:]]
)
@pytest.mark.slow_except(game="Pong")
def test_the_five_games_are_probed(tmp_path, game):
    briefly = ("env.num_envs=1", "eval.episodes=1", "total_frames=128", "probe.drop_repeats=false")
    run(tmp_path, *f"env.id={game}".split(), "encoder=random", *briefly)
    summary = json.loads((tmp_path / "summary.json").read_text())
    scores = [summary[f"probe_f1_{category}"] for category in summary["probe_variables"]]
    assert "agent" in summary["probe_variables"] and "agent" in summary["probe_r2"]
    assert summary["probe_f1"] == pytest.approx(sum(scores) / len(scores))


@pytest.mark.slow
def test_another_game_has_no_probe_until_it_is_given_labels(tmp_path):
    assert "probe_f1" not in run(tmp_path, "env.id=Seaquest", "env.num_envs=2")
    labels = ("probe.labels={sub:{at:[70,97]}}", "probe.min_entropy=0", "probe.drop_repeats=false")
    summary = resume(tmp_path, *labels, recipe="representations")
    assert list(summary["probe_variables"]["sub"]) == ["at_0", "at_1"]


@pytest.mark.slow
def test_a_users_labels_line_up_with_their_frames_and_lead_the_report(tmp_path, cli):
    budget = ("probe.frames=4000", "probe.max_epochs=20")
    assert run(tmp_path / "run", *DIAL, *budget)["standardized_probe_f1_dial"] > 0.95
    again = resume(tmp_path / "run", "probe.labels={other:{b:at}}", recipe="representations")
    assert list(again["probe_variables"]) == ["other"]
    assert "by probe F1" in cli("report", tmp_path / "run")[1]


def test_a_probe_that_cannot_work_keeps_the_encoder_and_says_what_to_do(tmp_path):
    with pytest.raises(SettingError, match=r"encoder is saved.*No variable has"):
        run(tmp_path, *DIAL, "probe.min_entropy=9")
    # Every frame of the dial recurs, and the probe still has frames to test on.
    assert resume(tmp_path, "probe.min_entropy=0", recipe="representations")["probe_test_frames"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("probe.labels={x:3}", "give variables by category"),
        ("probe.labels={a:{x:128}}", r"probe\.labels\.a\.x=128 is not allowed"),
        ("env=gym probe.labels={a:{x:speed}}", "one integer 'speed'"),
        ("encoder=cpc encoder.length=5", "encoder.length=5 must divide"),
        ("encoder.batch_size=1", "at least 2"),
        ("replay.warmup_frames=1e4", "inside the warm-up"),
    ],
)
def test_a_mistake_is_refused_by_name_before_anything_is_written(tmp_path, overrides, message):
    with pytest.raises(SettingError, match=message):
        run(tmp_path / "run", *overrides.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("env", [PIXELS, ("env=labyrinth",)], ids=["pixels", "vectors"])
@pytest.mark.slow_except(env=PIXELS, encoder="wmse")
def test_the_world_model_runs_on_each_encoder(tmp_path, encoder, env):
    anew = ["bonus.reinit_at=300"] if encoder == "curl" else []
    with killed_at(1):
        driving.run(tmp_path, *env, f"encoder={encoder}", "checkpoint_every=1", *anew)
    before = load_agent(tmp_path).networks["bonus"].encoder.state_dict()
    resume(tmp_path, "checkpoint_every=1000")
    moved = any(not x.equal(before[k]) for k, x in under("bonus.encoder.", tmp_path).items())
    assert moved == (encoder != "random") and float(rows(tmp_path)[-1]["bonus_raw"]) > 0


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.slow_except(frozen=True)
def test_r2d2_begins_from_a_pretrained_encoder_and_then_needs_it_no_more(
    tmp_path, pretrained, frozen
):
    source, folder = shutil.copytree(pretrained, tmp_path / "source"), tmp_path / "run"
    with killed_at(300):
        driving.run(folder, *PIXELS, f"encoder.load={source}", f"encoder.frozen={frozen}")
    shutil.rmtree(source)
    resume(folder)
    theirs, ours = under("encoder.", pretrained), under("bonus.encoder.", folder)
    assert all(ours[name].allclose(x, atol=0.01) for name, x in theirs.items())
    assert all(ours[name].equal(x) for name, x in theirs.items()) == frozen
    assert ("loss_stdim_global" in rows(folder)[-1]) != frozen
    assert load_agent(folder).networks["bonus"].encoder.out_features == 6


@pytest.mark.slow
def test_a_loaded_encoder_wins_over_init_from_and_is_never_passed_over(tmp_path, pretrained):
    other, folder = tmp_path / "other", tmp_path / "run"
    driving.run(other, *PIXELS, "encoder.size=6")
    driving.run(
        folder, *PIXELS, f"encoder.load={pretrained}", "encoder.frozen=true", f"init_from={other}"
    )
    ours = under("bonus.encoder.", folder)
    assert all(ours[name].equal(x) for name, x in under("encoder.", pretrained).items())
    with pytest.raises(SettingError, match="only images get an encoder"):
        driving.run(tmp_path / "maze", f"encoder.load={other}")
    assert load_config("r2d2_curiosity", []).bonus.prediction == "binary"
    assert load_config("r2d2_curiosity", [f"encoder.load={other}"]).bonus.prediction == "real"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("encoder=stdim init_from={}", "The saved run has no network"),
        ("env=atari encoder.load={}", r"encoder\.load=.* in the saved run, but"),
        ("encoder=iic encoder.load={}", "only iic has clusters"),
        ("encoder.load=nowhere", "encoder.load: nowhere is not a run folder"),
        ("encoder=cpc bonus=rnd", "are for bonus=lwm"),
    ],
)
def test_an_encoder_that_cannot_apply_is_refused(tmp_path, pretrained, overrides, message):
    with pytest.raises(SettingError, match=message):
        driving.run(tmp_path / "run", *overrides.format(pretrained).split())
