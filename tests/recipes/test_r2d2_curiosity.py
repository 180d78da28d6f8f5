import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

from tests.recipes.driving import R2D2, compiled_run, run, weights
from trl_explore.functional import private_ops
from trl_explore.objectives import R2D2Loss
from trl_explore.recipes.cli.launch import load_config
from trl_explore.runs import SettingError

SCRIPT = Path(__file__).parents[2] / "recipes" / f"{R2D2}.py"


def test_the_script_leaves_every_file(tmp_path):
    command = [sys.executable, SCRIPT, "preset=smoke", "total_frames=4.8e2"]
    command.append("eval.epsilon=0.5")  # An agent that stands still would leave a still picture.
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "over 4 fresh episodes" in result.stdout and "\r" not in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    (folder,) = (tmp_path / "runs" / R2D2).iterdir()

    assert yaml.safe_load((folder / "config.yaml").read_text())["total_frames"] == 480
    with (folder / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["frames"]) for row in rows] == [112, 208, 304, 400, 480]
    filled = {name for name, value in rows[-2].items() if value}
    assert filled >= {
        "updates",
        "seconds",
        "bonus_raw",
        "bonus_scaled",
        "loss_q",
        "loss_world_model",
    }
    assert {float(row["episode_return"]) for row in rows if row["episode_return"]} == {-30}
    summary = json.loads((folder / "summary.json").read_text())
    assert summary.keys() >= {"wall_seconds", "compile_seconds", "frames_per_second", "versions"}
    counts = [summary[name] for name in ("format_version", "frames", "updates", "eval_episodes")]
    assert counts == [3, 480, 12, 4]
    assert summary["eval_return_mean"] == -summary["eval_length_mean"]
    assert {name.split(".")[0] for name in weights(folder)} == {"q_network", "bonus"}
    assert len(list((folder / "checkpoints").iterdir())) == 2
    assert Image.open(folder / "episode.png").width > 500
    assert Image.open(folder / "curves.png").width > 500
    assert Image.open(folder / "episode.gif").is_animated


@pytest.mark.parametrize(
    "overrides",
    [
        "bonus=none",
        "learner.start_state=initial replay.alpha=0 replay.burn_in=0 learner.n_step=1 "
        "env.num_envs=1",
        "learner.frames_per_update=5 actor.epsilon=0.1 bf16=true",
        "env=atari env.id=Breakout env.frame_stack=4 env.clip_reward=1",
        "env=atari env.id=Pong encoder=random",
        "env=gym",
        "env.pixels=true encoder.colour_jitter=0.5",
        "env=minigrid bonus=ride",
        "env=gym env.id=Blackjack-v1",
        "env=gym env.id=CliffWalking-v1 env.max_steps=null",
        pytest.param("env=gym env.id=ALE/Pong-v5", marks=pytest.mark.slow),
        "env=gym env.id=tests.toy_envs:Recall-v0",
    ],
)
@pytest.mark.slow_except(overrides=["bonus=none", "learner.start_state=initial"])
def test_the_update_is_one_graph_that_never_recompiles(tmp_path, overrides):
    summary, graphs = compiled_run(tmp_path, *overrides.split())
    trains_encoder = "loss_wmse" in (tmp_path / "metrics.csv").read_text()
    assert trains_encoder == any(x in overrides for x in ("Breakout", "ALE/", "pixels"))
    assert graphs == 2 + trains_encoder
    assert summary["updates"] >= 9
    assert all(value.isfinite().all() for value in weights(tmp_path).values())


@pytest.mark.parametrize("env", ["labyrinth", "atari", "gym"])
@pytest.mark.slow_except(env="labyrinth")
def test_one_seed_gives_one_result_wherever_replay_lives_and_however_often_it_reports(
    tmp_path, env
):
    often = ["report_every=16", "checkpoint_every=64", "eval.episodes=2"]
    variants = [[], [f"replay.memmap_dir='{tmp_path}'", *often], ["seed=1"]]
    for place, overrides in enumerate(variants):
        run(tmp_path / str(place), f"env={env}", *overrides)
    first, again, other = (weights(tmp_path / str(place)) for place in range(3))
    assert all(torch.equal(first[name], again[name]) for name in first)
    assert not torch.equal(first["q_network.gru.weight_hh"], other["q_network.gru.weight_hh"])


def test_first_and_later_priorities_both_come_from_a_freshly_scored_bonus(tmp_path, monkeypatch):
    seen, forward = [], R2D2Loss.forward

    def spy(loss, batch):
        after = batch["next"]
        assert torch.allclose(after["total_reward"], after["reward"] + after["intrinsic_reward"])
        seen.append((torch.is_grad_enabled(), bool(after["intrinsic_reward"].any())))
        return forward(loss, batch)

    monkeypatch.setattr(R2D2Loss, "forward", spy)
    run(tmp_path)
    assert set(seen) == {(False, True), (True, True)}


@pytest.mark.parametrize("remembers", [True, False])
@pytest.mark.slow
def test_only_an_agent_with_memory_recalls_a_cue(tmp_path, monkeypatch, remembers):
    if not remembers:
        from trl_explore.modules import RecurrentQNetwork, ResetGRU

        step, scan, embed = ResetGRU.forward, ResetGRU.scan, RecurrentQNetwork.embed
        monkeypatch.setattr(ResetGRU, "forward", lambda gru, x, h: step(gru, x, 0 * h))
        monkeypatch.setattr(ResetGRU, "scan", lambda gru, x, h, s: scan(gru, x, h, s | True))
        # The previous action could carry the cue along too.
        monkeypatch.setattr(
            RecurrentQNetwork, "embed", lambda net, o, a, r: embed(net, o, 0 * a, r)
        )
    task = "env=gym env.id=tests.toy_envs:Recall-v0 env.num_envs=16 bonus=none eval.episodes=200"
    budget = "total_frames=6000 replay.capacity=3000 replay.warmup_frames=500 learner.lr=1e-2"
    summary = run(
        tmp_path,
        *task.split(),
        *budget.split(),
        "replay.batch_size=16",
        "report_every=1e4",
        "checkpoint_every=1e4",
    )
    assert summary["eval_return_mean"] == pytest.approx(1.0 if remembers else 0.5, abs=0.12)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env=atari env.id=Freewy", "env.id=Freewy: ALE has no game 'Freewy'. Try Freeway"),
        ("env=gym env.id=CartPol-v1", "env.id=CartPol-v1: .*CartPole"),
        ("env=gym env.id=nowhere:Task-v0", "env.id=nowhere:Task-v0: No module named"),
        ("env=gym env.id=Pendulum-v1", "env.id=Pendulum-v1 has continuous actions: R2D2 needs"),
        (
            "replay.unroll=500",
            r"replay.capacity=256 is too small .*replay.unroll.* raise it to 4012",
        ),
        ("replay.warmup_frames=8", "replay.warmup_frames=8 is too small .* raise it to 40"),
        (
            "env=atari replay.capacity=1e10",
            "replay.capacity needs 7.*[GT]B, .* set replay.memmap_dir",
        ),
        ("total_frames=100", "total_frames=100 would end inside the warm-up"),
        ("total_frames=1000.5", "total_frames=1000.5 is not allowed: it must be a whole number"),
        ("env.size=1", "env.size=1 is not allowed: it must be at least 2"),
        ("learner.gamma=nan", "learner.gamma=nan is not allowed"),
        ("learner.start_state=last", "must be one of stored, initial"),
        ("env=atari network.layers=[[8,90,1]]", "network.layers: Images .* are too small"),
        ("env=atari encoder.layers=[[8,6,0]]", "encoder.layers: Each layer needs a positive"),
        ("env=gym env.id=Ant-v3", "env.id=Ant-v3: "),
        ("env=gym bonus.prediction=binary", "use bonus.prediction=real"),
        ("device=cuda:99", "device=cuda:99 names a GPU that torch cannot see"),
    ],
)
def test_a_mistake_is_refused_by_name_before_anything_is_written(tmp_path, overrides, message):
    with pytest.raises(SettingError, match=message):
        run(tmp_path / "run", *overrides.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("env", ["labyrinth", "atari", "gym", "minigrid"])
@pytest.mark.parametrize("preset", ["default", "paper", "smoke"])
def test_every_preset_composes(env, preset):
    cfg = load_config(R2D2, [f"env={env}", f"preset={preset}", "bonus=none"])
    assert (cfg.env.name, cfg.preset.name, cfg.compile) == (env, preset, preset != "smoke")
    assert type(cfg.total_frames) is int


def test_a_larger_maze_has_a_larger_budget():
    assert load_config(R2D2, ["env.size=5"]).total_frames > load_config(R2D2).total_frames


@pytest.mark.first
def test_the_default_command_is_compiled_and_explores_as_the_readme_says(tmp_path):
    script = [sys.executable, SCRIPT]
    said = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert said.returncode == 0, said.stderr
    (folder,) = (tmp_path / "runs" / R2D2).iterdir()
    summary = json.loads((folder / "summary.json").read_text())
    is_traced = summary["device"] == "cpu" and private_ops.IS_TESTED_TORCH
    assert summary["compiler"] == ("traced" if is_traced else "torch"), said.stderr
    assert summary["cuda_graphs"] == (summary["device"] != "cpu") and "warnings" not in summary
    assert summary["eval_length_mean"] <= 30  # Depth-first search takes 24, and random play 490.
    assert (folder / "curves.png").exists() and (folder / "episode.png").exists()
