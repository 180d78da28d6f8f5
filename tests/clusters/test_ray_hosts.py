"""R2D2 over a Ray cluster of several hosts, which `ray_hosts.sh` starts for each test."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.clusters.machine import needs, run_beside
from tests.clusters.ray_run import HEAD
from tests.recipes.driving import R2D2, command

pytestmark = [pytest.mark.slow, needs()]

ENV = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

from my_lab.sizes import STEPS

gymnasium.register("Mine-v0", CartPoleEnv, max_episode_steps=STEPS)
"""


@pytest.fixture(autouse=True)
def in_a_folder_that_only_the_learner_sees(tmp_path, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")


@pytest.mark.parametrize(("way", "delay"), [("kill", "20"), ("cut", "")])
def test_a_users_own_code_trains_on_other_hosts_and_outlives_one(way, delay, monkeypatch):
    if delay and not Path("/dev/net/tun").exists():
        pytest.skip("a delayed link needs /dev/net/tun")
    monkeypatch.setenv("DELAY_MS", delay)
    Path("my_env.py").write_text(ENV)
    Path("my_lab").mkdir()
    Path("my_lab/sizes.py").write_text("STEPS = 25")
    assert command("copy", R2D2, "mine.py").returncode == 0
    keys = [
        "preset=smoke",
        "device=cpu",
        "env=gym",
        "env.id=my_env:Mine-v0",
        "total_frames=800",
        "collector.timeout=150",
    ]
    said = run_beside(
        "ray_hosts.sh", "python", "-m", "tests.clusters.ray_run", way, "mine.py", *keys
    )
    figures = json.loads(Path("figures.json").read_text())
    assert "is being replaced" in said and "Traceback" not in said
    assert figures["summary"]["frames"] == 800
    assert (figures["turns"], figures["repeated_turns"]) == (100, 0)


def test_a_machine_that_is_no_node_or_has_no_token_is_told_what_to_do():
    train = shlex.join(
        ["trl-explore", R2D2, "preset=smoke", "collector=ray", f"collector.address={HEAD}"]
    )
    join = f"ray start --address={HEAD} --num-cpus=0"
    steps = [f"! {train} out=first", join, f"! RAY_AUTH_TOKEN=wrong {train} out=second"]
    said = run_beside("ray_hosts.sh", "bash", "-c", " && ".join(steps))
    assert f"first run `{join}` here" in said and "ray get-auth-token" in said
    assert "Traceback" not in said
