import json
import shutil

import pytest
import torch
import yaml

from tests.recipes.driving import (
    ROOT,
    after_each_turn,
    contents,
    killed_at,
    resume,
    rows,
    run,
    same_weights,
    weights,
)
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.common.settings import value_at
from trl_explore.runs import Run, RunError
from trl_explore.runs.checkpoints import Checkpoints
from trl_explore.runs.folder import read_config


def test_a_raised_total_gives_what_a_longer_run_would(tmp_path):
    steady = "learner.final_lr_factor=1"
    run(tmp_path / "long", steady, "total_frames=608")
    first = run(tmp_path / "short", steady)
    summary = resume(tmp_path / "short", "total_frames=608")
    assert same_weights(tmp_path / "long", tmp_path / "short")
    assert rows(tmp_path / "long") == rows(tmp_path / "short")
    assert summary["wall_seconds"] > first["wall_seconds"]
    assert yaml.safe_load((tmp_path / "short" / "config.yaml").read_text())["total_frames"] == 608


def test_resuming_a_finished_run_trains_no_more(finished, reference, capsys):
    resume(finished, "preset=smoke", "seed=0", f"out={finished}")
    assert "None are left" in capsys.readouterr().err
    assert same_weights(finished, reference) and rows(finished) == rows(reference)


@pytest.mark.parametrize(("frame", "waits"), [(100, True), (300, False)])
def test_a_resumed_policy_waits_to_be_compiled_only_if_it_did_before(
    tmp_path, monkeypatch, frame, waits
):
    with killed_at(frame):
        run(tmp_path, "checkpoint_every=48")
    collected, waited = Run.collected, []

    def note(self, rollout):
        waited.append(self.accelerator.is_warming_up)
        collected(self, rollout)

    monkeypatch.setattr(Run, "collected", note)
    resume(tmp_path)
    assert waited[0] == waits and not waited[-1]


@pytest.mark.slow
def test_a_compiled_run_resumes_exactly_and_into_other_storage(tmp_path):
    run(tmp_path / "whole", "compile=true")
    torch.compiler.reset()
    with killed_at(300):
        run(tmp_path / "broken", "compile=true")
    torch.compiler.reset()
    resume(tmp_path / "broken", f"replay.memmap_dir={tmp_path}")
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


def test_without_replay_it_refills_and_makes_no_catch_up_updates(tmp_path, capsys):
    run(tmp_path, "checkpoint_replay=false", "report_every=16", "learner.frames_per_update=16")
    assert not list(tmp_path.rglob("*replay*"))
    capsys.readouterr()
    resume(tmp_path, "total_frames=640")
    said = capsys.readouterr().err
    assert "has no replay" in said and "Pretraining" not in said
    updates = torch.tensor([int(row["updates"]) for row in rows(tmp_path)])
    assert updates.diff()[24:].tolist() == [0] * 7 + [1] * 8
    assert Checkpoints(tmp_path).newest_intact().states["epsilon"]["value"].max() < 0.5


@pytest.mark.parametrize(
    "env", ["env=atari env.frame_stack=2", "env=gym env.id=tests.toy_envs:Forgetful-v0"]
)
@pytest.mark.slow
def test_a_simulator_that_cannot_be_saved_restarts_its_episodes_and_says_so(tmp_path, env, capsys):
    with killed_at(208):
        run(tmp_path, *env.split(), "report_every=16")
    summary = resume(tmp_path)
    assert "their episodes restart" in capsys.readouterr().err
    assert (summary["frames"], summary["updates"]) == (400, 9)
    assert [int(row["frames"]) for row in rows(tmp_path)] == list(range(16, 401, 16))
    # No episode is glued to the half that came before it.
    assert {row["episode_length"] for row in rows(tmp_path)} == {"", "30"}


def test_a_resumed_run_plays_as_well_as_before_even_without_replay(tmp_path):
    task = "env=gym env.id=tests.toy_envs:Recall-v0 env.num_envs=16 bonus=none report_every=512"
    budget = "total_frames=6144 replay.capacity=3000 replay.warmup_frames=500 learner.lr=1e-2"
    saving = "checkpoint_every=1e4 checkpoint_replay=false replay.batch_size=16"
    run(tmp_path, *f"{task} {budget} {saving}".split())
    resume(tmp_path, "total_frames=8192")
    returns = [float(row["episode_return"]) for row in rows(tmp_path)]
    assert returns[0] < 0.65 and min(returns[11:]) > 0.85


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "learner.lr=0.5",
            "learner.lr=0.5 cannot apply to a resumed run, which has learner.lr=0.001",
        ),
        ("seed=1", "seed=1 cannot apply"),
        ("env.size=5", "env.size=5 cannot apply"),
        ("env=atari", "env=atari cannot apply to a resumed run, which has env=labyrinth"),
        ("bonus=none", "bonus=none cannot apply"),
        ("preset=paper", "preset=paper cannot apply"),
        ("init_from=elsewhere", "init_from=elsewhere cannot apply"),
        ("out=elsewhere", "out=elsewhere cannot apply"),
        ("total_frames=300", "total_frames=300 cannot apply: the run is at frame 400"),
    ],
)
def test_an_override_that_cannot_apply_is_refused_by_name(finished, override, message):
    before = contents(finished)
    with pytest.raises(RunError, match=message):
        resume(finished, override)
    assert contents(finished) == before


def test_a_finished_run_without_checkpoints_is_not_begun_again(finished):
    shutil.rmtree(finished / "checkpoints")
    for _ in ("with its summary", "without"):
        with pytest.raises(RunError, match=r"checkpoints are gone.*init_from"):
            resume(finished, "total_frames=800")
        (finished / "summary.json").unlink(missing_ok=True)


def test_a_config_that_lacks_a_later_key_still_resumes(finished):
    config = yaml.safe_load((finished / "config.yaml").read_text())
    del config["checkpoint_keep"], config["learner"]["rescale"]
    (finished / "config.yaml").write_text(yaml.safe_dump(config))
    assert resume(finished, "total_frames=480")["frames"] == 480


@pytest.mark.parametrize("name", ["config.yaml", "checkpoints/*400/manifest.json"])
def test_a_newer_format_is_refused_by_name(finished, name):
    (file,) = finished.glob(name)
    content = yaml.safe_load(file.read_text())
    content.get("metadata", content)["format_version"] = 99
    file.write_text(json.dumps(content))
    with pytest.raises(RunError, match=r"has format_version 99, .* upgrade trl_explore"):
        resume(finished)


def test_two_runs_cannot_share_a_folder(tmp_path):
    refusals = []

    def intrude(first):
        if first.frames == 16:
            for attempt in (run, resume):
                with pytest.raises(RunError) as refusal:
                    attempt(tmp_path)
                refusals.append(str(refusal.value))

    with after_each_turn(intrude):
        run(tmp_path)
    assert "already holds files" in refusals[0] and "in use by another run" in refusals[1]


@pytest.mark.cuda
def test_a_run_moves_between_a_gpu_and_a_cpu(tmp_path):
    run(tmp_path, "compile=true", device="cuda")
    assert resume(tmp_path, "total_frames=600", "device=cpu", "compile=false")["device"] == "cpu"
    assert resume(tmp_path, "total_frames=800", "device=cuda", "compile=true")["frames"] == 800
    assert all(value.is_cpu and value.isfinite().all() for value in weights(tmp_path).values())


@pytest.mark.parametrize(
    ("recipe", "overrides", "key", "is_taken"),
    [
        ("r2d2_curiosity", "env.size=5", "network.hidden_size", True),
        ("r2d2_curiosity", "env.size=5", "bonus.hidden_size", True),
        ("r2d2_curiosity", "env.size=5 init_networks=q_network", "network.head_size", True),
        ("r2d2_curiosity", "init_networks=q_network", "bonus.hidden_size", False),
        ("r2d2_curiosity", "init_networks=[bonus.encoder]", "bonus.hidden_size", False),
        ("r2d2_curiosity", "bonus=rnd", "bonus.hidden_size", False),
        ("r2d2_curiosity", "network.hidden_size=48", "network.hidden_size", False),
        ("latent_ode_mpc", "", "policy.hidden_sizes", True),
        ("latent_ode_mpc", "", "model.latent_size", True),
    ],
)
def test_a_warm_start_takes_the_shapes_of_what_it_loads(recipe, overrides, key, is_taken):
    source, (section, name) = ROOT / f"tests/recipes/saved_runs/{recipe}_format_1", key.split(".")
    config = load_config(recipe, [f"init_from={source}", *overrides.split()])
    assert (value_at(config, key) == read_config(source)[1][section][name]) == is_taken


@pytest.mark.parametrize(
    ("recipe", "keys", "key"),
    [
        ("latent_ode_mpc", [], "policy.layer_norm"),
        ("ppo_bonus", ["env=atari"], "network.local_contrast"),
    ],
)
def test_a_warm_start_has_no_layer_that_its_source_lacked(recipe, keys, key):
    source = ROOT / f"tests/recipes/saved_runs/{recipe}_format_1"
    assert value_at(load_config(recipe, keys), key)
    assert not value_at(load_config(recipe, [*keys, f"init_from={source}"]), key)


def test_a_restart_just_after_a_time_limit_shares_a_window_with_it(tmp_path):
    run(
        tmp_path,
        "env=gym",
        "env.id=tests.toy_envs:Locked-v0",
        "env.max_steps=31",
        "total_frames=128",
    )
    assert resume(tmp_path, "total_frames=256")["updates"] == 5
