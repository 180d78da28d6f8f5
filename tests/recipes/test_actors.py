"""R2D2 and PPO with real worker processes, and with a real Ray on the loopback address."""

import ipaddress
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from tests.recipes.driving import R2D2, after_each_turn, resume, rows, run, same_weights, wait_for
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.r2d2_curiosity import Agent
from trl_explore.runs import Accelerator, Run, RunError, SettingError
from trl_explore.runs.checkpoints import Checkpoints

slow = pytest.mark.slow


def descendants(process=None):
    found = []
    for child in (process or psutil.Process()).children(recursive=True):
        with suppress(psutil.Error):
            words = " ".join(child.cmdline())
            if words and not any(x in words for x in ("resource_tracker", "loky", "_inductor")):
                found.append(child)
    return found


def actors():
    marks = ("spawn_main", "ray::Actor")
    return [x for x in descendants() if any(mark in " ".join(x.cmdline()) for mark in marks)]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def addresses(processes):
    sockets = [x for process in processes for x in process.net_connections()]
    found = {ipaddress.ip_address(end.ip) for x in sockets for end in (x.laddr, x.raddr) if end}
    return {str(getattr(ip, "ipv4_mapped", None) or ip) for ip in found}


@pytest.mark.parametrize("collector", ["ray", "process"])
@slow
def test_r2d2_outlives_a_killed_actor_at_the_local_pace(tmp_path, reference, collector, capsys):
    seen = []

    def kill_one(run):
        if run.frames == 208:
            seen.extend(descendants())
            assert addresses(seen) <= {"127.0.0.1"}
            assert not any("dashboard.py" in " ".join(x.cmdline()) for x in seen)
            assert len(actors()) == 2
            actors()[0].kill()

    with after_each_turn(kill_one):
        run(tmp_path, f"collector={collector}")
    assert "is being replaced" in capsys.readouterr().err
    wait_for(lambda: all(map(is_gone, seen)) and not descendants())
    ours, local = rows(tmp_path), rows(reference)
    assert [(x["frames"], x["updates"]) for x in ours] == [
        (x["frames"], x["updates"]) for x in local
    ]
    assert float(ours[-1]["weights_age"]) > 0
    # An episode that was cut short is not added on to the next.
    assert max(float(x["episode_length"] or 0) for x in ours) == 30


@pytest.mark.slow
def test_ppo_stops_with_a_checkpoint_when_restarts_are_used_up_and_resumes(tmp_path, capsys):
    settings = ("collector=process", "collector.max_restarts=0", "checkpoint_every=1e6")
    with (
        after_each_turn(lambda run: actors()[1].kill()),
        pytest.raises(RunError, match=r"Actor \d failed.*The checkpoint of frame \d+ is kept"),
    ):
        run(tmp_path, "env=labyrinth", *settings, recipe="ppo_bonus")
    assert not actors() and Checkpoints(tmp_path).newest_intact().frames > 0
    resume(tmp_path, "collector.actors=1", recipe="ppo_bonus")
    assert "episodes restart" in capsys.readouterr().err
    assert {x["weights_age"] for x in rows(tmp_path)} == {"0"}  # PPO stays on-policy.


@pytest.mark.parametrize(
    "task",
    [
        "bonus.plus={rnd:1,count:1}",
        pytest.param("env=atari bonus.plus={noveld:1} encoder=curl", marks=slow),
    ],
)
@pytest.mark.slow
def test_actors_score_with_the_learners_weights_statistics_and_ladder(tmp_path, monkeypatch, task):
    settings = [*task.split(), "collector=process", "collector.queue=0", "actor.ladder_base=1e-9"]
    cfg, collected, errors = load_config(R2D2, ["preset=smoke", *settings]), Run.collected, []
    env = Agent.make_env(cfg, cpu := torch.device("cpu"), "actor")
    twin = Agent(cfg, env).acting(env, Accelerator(cpu, compile=False))

    def compare(run, rollout):
        collected(run, rollout)
        for bonus in run.agent.bonuses:
            rescorer = bonus.clone()
            rescorer.update_stats = False
            again = rescorer(rollout.clone())["next", bonus.out_key]
            errors.append((again - rollout["next", bonus.out_key]).abs().max())
        if run.updates:
            twin.policy.network.load_state_dict(run.networks["q_network"].state_dict())
            step = twin.policy(rollout[:, 0].clone())
            assert step["action"].equal(rollout["action"][:, 0])

    monkeypatch.setattr(Run, "collected", compare)
    run(tmp_path, *settings)
    assert max(errors) < 1e-3


@slow
def test_a_signal_does_not_wait_for_a_frozen_actor(tmp_path):
    def freeze(run):
        if run.frames == 256:
            actors()[0].suspend()
            signal.raise_signal(signal.SIGTERM)

    with after_each_turn(freeze), pytest.raises(RunError, match=r"SIGTERM.*frame 256 is kept"):
        run(tmp_path, "collector=process", "collector.queue=0")
    assert not actors()


@slow
def test_the_engine_changes_no_weight(tmp_path):
    for collector in ("process", "ray"):
        run(tmp_path / collector, f"collector={collector}", "collector.actors=3")
    assert same_weights(tmp_path / "process", tmp_path / "ray")


@slow
@pytest.mark.parametrize("collector", ["process", "ray"])
def test_a_frozen_actor_is_replaced(tmp_path, collector, capsys):
    with after_each_turn(lambda run: run.frames == 208 and actors()[0].suspend()):
        run(tmp_path, f"collector={collector}", "collector.timeout=45")
    assert "it sent nothing" in capsys.readouterr().err
    wait_for(lambda: not descendants())


@pytest.mark.parametrize(
    ("collector", "sent"),
    [
        ("process", signal.SIGINT),
        *(pytest.param("ray", x, marks=slow) for x in (signal.SIGINT, signal.SIGTERM)),
        *(pytest.param(x, signal.SIGKILL, marks=slow) for x in ("process", "ray")),
    ],
)
@pytest.mark.slow
def test_a_signal_leaves_no_process_behind(tmp_path, collector, sent):
    words = [Path(sys.executable).with_name("trl-explore"), R2D2, "preset=smoke", f"out={tmp_path}"]
    words += [f"collector={collector}", "total_frames=1e6", "device=cpu"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True) as main:
        try:
            wait_for(lambda: main.poll() or Checkpoints(tmp_path).paths())
            started = descendants(psutil.Process(main.pid))
            # As a terminal does, Ctrl-C goes to every process of the group.
            (os.killpg if sent == signal.SIGINT else os.kill)(main.pid, sent)
            said = main.communicate(timeout=120)[1]
        finally:
            main.kill()
    assert len(started) >= 2
    wait_for(lambda: all(map(is_gone, started)))
    if sent != signal.SIGKILL:
        assert main.returncode == 128 + sent and f"Stopped by {sent.name}" in said
        assert "Traceback" not in said and "replaced" not in said


CLUSTER = """
import ray, sys
from trl_explore.runs.actors.engines import ray_session
with ray_session(None, 2):
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


@slow
def test_it_joins_a_cluster_and_leaves_it_running(tmp_path, monkeypatch):
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # Stay on loopback.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        joined = ("collector=ray", f"collector.address={address}")
        assert run(tmp_path / "fits", *joined, "env=gym", recipe="ppo_bonus")["updates"]
        with pytest.raises(RunError, match=r"Actor \d could not start"):
            run(tmp_path / "too many", *joined, "collector.actors=3", "collector.timeout=40")
        wait_for(lambda: not actors())
        assert head.poll() is None


def test_what_cannot_work_is_refused(tmp_path):
    for overrides, message in (
        ("collector=process collector.actors=5", "cannot share env.num_envs=4"),
        ("collector.address=auto", "needs collector=ray"),
    ):
        with pytest.raises(SettingError, match=message):
            run(tmp_path, *overrides.split())
    with socket.socket() as unused, pytest.raises(RunError, match="is not a Ray cluster"):
        unused.bind(("127.0.0.1", 0))
        run(tmp_path, "collector=ray", f"collector.address=127.0.0.1:{unused.getsockname()[1]}")
