import os

import pytest
import torch

from trl_explore.recipes.cli.catalog import RECIPES
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.common import training
from trl_explore.runs import SettingError, resources
from trl_explore.runs.resources import choose_device


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Set what `nvidia-smi` lists, and what torch makes of it."""

    def set_up(listing="GPU 0: NVIDIA H100", built=True, available=False, error=None):
        def ones(*_, device):
            if error:
                raise RuntimeError(error)
            return torch.zeros(1)

        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {listing}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(available))
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**36, 2**36))
        monkeypatch.setattr(torch, "ones", ones)

    flags = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    yield set_up
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = flags


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"built": False}, "built without CUDA"),
        ({"error": "The NVIDIA driver on your system is too old."}, "driver on your system"),
        ({"available": True, "error": "CUDA error: no kernel image\nmore"}, "no kernel image"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(machine, capsys, state, reason):
    machine(**state)
    assert choose_device("auto").type == "cpu"
    (said,) = capsys.readouterr().err.splitlines()
    assert "has an NVIDIA GPU" in said and reason in said
    with pytest.raises(SettingError, match=reason):
        choose_device("cuda")


def test_a_hidden_gpu_is_explained(machine, monkeypatch, capsys):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto").type == "cpu"
    assert "CUDA_VISIBLE_DEVICES" in capsys.readouterr().err


def test_nothing_is_said_without_a_gpu_or_when_the_cpu_was_asked_for(machine, capsys):
    machine(listing="No devices were found", built=False)
    assert choose_device("auto").type == choose_device("auto", slower_on_a_gpu="x").type == "cpu"
    machine(built=False)
    assert choose_device("cpu").type == "cpu" and capsys.readouterr().err == ""


def set_up(recipe, *overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "seed_everything", lambda seed: None)
        patch.setattr("trl_explore.runs.compile.compilers.missing_build_tool", lambda **_: None)
        return training.set_up(load_config(recipe, overrides))


@pytest.mark.parametrize("recipe", RECIPES)
def test_auto_takes_the_gpu_unless_the_recipe_is_slower_there(machine, capsys, recipe):
    machine(available=True)
    stays = recipe.startswith("latent_ode")
    assert set_up(recipe).device.type == ("cpu" if stays else "cuda")
    assert ("device=cuda to use the GPU anyway" in capsys.readouterr().err) == stays
    assert set_up(recipe, "device=cuda").device == torch.device("cuda", 0)


def test_tf32_is_on_unless_it_is_turned_off(machine):
    machine(available=True)
    for overrides, allowed in (([], True), (["tf32=false"], False)):
        set_up("dqn", *overrides)
        assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == allowed


@pytest.mark.parametrize("recipe", ["r2d2_curiosity", "dqn", "curious_dreamer"])
def test_prefetching_is_refused_beside_cuda_graphs(machine, recipe):
    machine(available=True)
    with pytest.raises(SettingError, match=r"replay.prefetch=2.*cuda_graphs=false"):
        set_up(recipe, "replay.prefetch=2")
    assert not set_up(recipe, "replay.prefetch=2", "cuda_graphs=false").cuda_graphs


@pytest.mark.parametrize(
    ("listing", "file"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        (
            "5:cpu,cpuacct:/\n4:memory:/slurm/job_7/step_0",
            "memory/slurm/job_7/memory.limit_in_bytes",
        ),
        ("0::/the/hosts/name/for/it", "memory.max"),  # A container sees its own as the root.
    ],
)
def test_the_memory_limit_is_read_from_every_cgroup_above_the_process(tmp_path, listing, file):
    unlimited = "slurm/job_7/step_0/memory.max"
    files = {
        "proc/self/cgroup": listing,
        f"sys/fs/cgroup/{file}": "2048",
        f"sys/fs/cgroup/{unlimited}": "max",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(resources._memory_limits(tmp_path)) == [2048]
