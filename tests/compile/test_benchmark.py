"""`benchmarks/compile.py`, which users run on our parts and their own."""

import inspect
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives import LossModule

from benchmarks import compile as benchmark
from benchmarks import compile_trial
from benchmarks.parts import AGENTS_PARTS, PARTS
from tests.compile.cases import SMALL
from tests.recipes.driving import ROOT
from trl_explore import modules, objectives, transforms


def test_every_public_loss_bonus_and_policy_has_a_part():
    public = {
        name
        for package in (modules, objectives, transforms)
        for name in package.__all__
        if inspect.isclass(kind := getattr(package, name))
        and (issubclass(kind, LossModule | transforms.IntrinsicReward) or name.endswith("Actor"))
    }
    bases = {"EncoderLoss", "EpisodicReward", "IntrinsicLoss", "IntrinsicReward"}
    assert public - PARTS.keys() <= bases and len(public) > 35


@pytest.mark.parametrize("name", [x for x in PARTS if x not in AGENTS_PARTS and "Reward" not in x])
def test_each_bonus_and_encoder_loss_runs_on_its_batch(name):
    part, batch = PARTS[name](replace(SMALL, envs=16))
    found = compile_trial.outcome(part, part, batch)
    assert found.keys() - set(batch.keys(True, True)) or ("next", "intrinsic_reward") in found


class Awkward(torch.nn.Module):
    """It breaks its graph once, compiles again once, and is off by a half when compiled."""

    def __init__(self):
        super().__init__()
        self.weight, self.is_new = torch.nn.Parameter(torch.ones(())), True

    def forward(self, batch):
        scaled = batch["x"] * self.weight
        torch._dynamo.graph_break()
        loss, self.is_new = scaled.mean() + 0.5 * torch.compiler.is_compiling() * self.is_new, False
        return TensorDict(loss_mean=loss)


def test_breaks_recompiles_memory_and_the_difference_are_measured(monkeypatch):
    monkeypatch.setattr(compile_trial, "_SECONDS_A_BURST", 1e-9)
    batch = TensorDict(x=torch.zeros(250_000), batch_size=[250_000])
    found = compile_trial.trial(lambda: (Awkward(), batch), {"backend": "aot_eager"})
    assert [found["default"][x] for x in ("graph_breaks", "recompiles", "difference")] == [
        1,
        1,
        0.5,
    ]
    assert 1 <= found["eager"]["peak_mb"] <= 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("R2D2loss", "Did you mean R2D2Loss"),
        ("absent:Bonus", "absent:Bonus cannot be imported"),
        ("torch.nn:Linear", "Name a function"),
        ("torch.nn:Absent", "no class or function named Absent"),
        ("copy:copy", "must return two things"),
        ("rnd --device gpu", "--device gpu"),
        ("rnd --envs 0", "above 0"),
        ("rnd --against absent.json", "absent.json cannot be read"),
        ("rnd --against other.json", "another size"),
        ("rnd --out other.json/in.json", "cannot be written"),
    ],
)
def test_a_mistake_is_named_before_anything_is_compiled(
    tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    other = {"size": {"envs": 1}, "machine": {"torch": "2"}, "parts": {}}
    (tmp_path / "other.json").write_text(json.dumps(other))
    with pytest.raises(SystemExit, match="2"):
        benchmark.main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_users_bonus_is_timed_and_compared_with_an_earlier_file(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from trl_explore.transforms import RNDReward\nclass Mine(RNDReward): pass"
    )
    size = {"envs": 4, "steps": 32, "width": 128, "observation": [64], "device": "cpu"}
    old = {"size": size, "machine": {"torch": "2"}, "parts": {"mine:Mine": {"eager": {"ms": 0}}}}
    (tmp_path / "old.json").write_text(json.dumps(old))
    words = "mine:Mine --device cpu --envs 4 --modes default --out new.json --against old.json"
    said = subprocess.check_output(
        [sys.executable, ROOT / "benchmarks/compile.py", *words.split()], cwd=tmp_path, text=True
    )
    found = json.loads((tmp_path / "new.json").read_text())["parts"]["mine:Mine"]["default"]
    assert (found["graph_breaks"], found["recompiles"]) == (0, 0) and found["difference"] < 1e-4
    assert "0.00x" in said
