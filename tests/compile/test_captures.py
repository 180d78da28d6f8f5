"""What may be captured as a CUDA graph, and what happens when a capture fails.

The CPU plays the GPU. As with a real graph, the capturing call runs its function and then records
it, and no later call runs any Python.
"""

import dataclasses
import gc
import itertools
import random
import weakref

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.recipes.driving import R2D2, compiled_run, rows, run, skip_plots, weights
from trl_explore.modules import ResetGRU
from trl_explore.recipes.common import replay
from trl_explore.runs import Accelerator, Optimizer, RunError
from trl_explore.runs.compile import cuda_graphs
from trl_explore.runs.compile.user_parts import UserParts

GAIN, GENERATOR, mean = 1.0, np.random.default_rng(0), 0


def gain_from_a_helper():
    return sum([GAIN for _ in range(1)])


def draw():
    return float(GENERATOR.random())


class Frozen:
    """Its replays give what the capture gave, which is right if no tensor has changed."""

    def __init__(self, function, warmup, *_):
        self.function, self.left = function, warmup

    def __call__(self, given):
        if self.left:
            self.left, self.result = self.left - 1, self.function(given)
        return self.result.clone()


class Failing(Frozen):
    def __call__(self, given):
        result = super().__call__(given)
        if not self.left:
            try:
                with Refusing():
                    self.function(given)
            finally:  # As torch does when it ends a spoilt capture.
                raise RuntimeError("CUDA error: operation failed due to a previous error")
        return result


class Refusing(TorchDispatchMode):
    def __torch_dispatch__(self, *_, **__):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


class FailingAtOnce(Frozen):
    def __call__(self, given):
        if self.left == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().__call__(given)


@pytest.fixture
def capture_with(monkeypatch):
    make = Accelerator.__init__

    def capturing(accelerator, *arguments, **options):
        make(accelerator, *arguments, **options)
        accelerator.captures.are_on = True

    def install(graph):
        monkeypatch.setattr(Accelerator, "__init__", capturing)
        monkeypatch.setattr(cuda_graphs, "CudaGraphModule", graph)

    return install


def counter(**options):
    count = torch.zeros(1)
    accelerator = Accelerator(torch.device("cpu"), backend="eager", **options)
    return accelerator, accelerator.captured(lambda step: {"count": count.add_(step).clone()})


@pytest.mark.parametrize("graph", [Failing, FailingAtOnce])
def test_a_failed_capture_counts_its_step_once_and_is_told_once(capture_with, graph, capsys):
    capture_with(graph)
    accelerator, count = counter()
    assert [count(torch.ones(1))["count"].item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    (said,) = capsys.readouterr().err.splitlines()
    assert "CUDA" in said and said.endswith("without CUDA graphs.") and not accelerator.cuda_graphs


def test_an_explicit_compiler_does_not_go_on_without_graphs(capture_with):
    capture_with(Failing)
    _, count = counter(compiler="torch")
    with pytest.raises(RunError, match=r"when stream is capturing.*compiler=auto"):
        for _ in range(3):
            count(torch.ones(1))


def test_a_steps_own_error_is_not_blamed_on_its_capture(capture_with, capsys):
    capture_with(Frozen)
    divisors = iter([1, 1, 0])
    accelerator = Accelerator(torch.device("cpu"), compile=False)
    step = accelerator.captured(lambda x: {"y": x * (1 / next(divisors))})
    with pytest.raises(ZeroDivisionError):
        for _ in range(3):
            step(torch.ones(1))
    assert accelerator.cuda_graphs and capsys.readouterr().err == ""


@pytest.mark.parametrize("recipe", [R2D2, "ppo_bonus", "dqn"])
def test_a_run_whose_capture_fails_goes_on_as_if_it_had_no_graphs(
    tmp_path, capture_with, recipe, capsys
):
    settings = ["env=labyrinth", "bonus=ride", *["replay.draw_together=1"] * (recipe == "dqn")]
    run(tmp_path / "plain", *settings, recipe=recipe)
    capture_with(Failing)
    summary = run(tmp_path / "failed", *settings, recipe=recipe)
    assert capsys.readouterr().err.count("without CUDA graphs") == 1 and not summary["cuda_graphs"]
    assert_close(weights(tmp_path / "failed"), weights(tmp_path / "plain"))
    assert rows(tmp_path / "failed")[-1]["updates"] == rows(tmp_path / "plain")[-1]["updates"]


@dataclasses.dataclass(slots=True)
class Schedule:
    gain: float = 1.0


class Part(nn.Module):
    shared_gain = 1.0
    settings = type("Settings", (dict,), {"__getattr__": dict.__getitem__})()

    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.gain, self.schedule, self.calls = fault, 1.0, Schedule(), 0
        self.gains, self.generator = np.ones(1), np.random.default_rng(0)
        self.counter, self.layer = itertools.count(1), nn.LeakyReLU(1.0)
        self.register_buffer("held_gain", torch.ones(()))

    def forward(self, x):
        if self.fault == "python":
            return x + random.random()
        if self.fault == "numpy":
            return x + torch.as_tensor(np.random.rand(1)).float()
        if self.fault == "generator":
            return x + float(self.generator.random())
        if self.fault == "counts":
            self.calls += 1
            return x * self.calls
        if self.fault == "helper":
            return x + draw()
        if self.fault == "iterator":
            return x * next(self.counter)
        if self.fault == "reads":
            return x * torch.rand(1).item()
        gain = self.gain * self.schedule.gain * self.shared_gain * gain_from_a_helper()
        x = -self.layer(-x.mean(0, keepdim=True))
        return x * gain * self.held_gain * torch.as_tensor(self.gains).float()


def policy_of(part, **options):
    accelerator = Accelerator(torch.device("cpu"), backend="eager", **options)
    accelerator.watch(part)
    act = accelerator.policy(TensorDictModule(part, ["x"], ["y"]))
    return accelerator, lambda: act(TensorDict(x=torch.ones(1), batch_size=[1]))["y"].item()


@pytest.mark.parametrize("options", [{"compiler": "torch"}, {"compile": False}], ids=str)
@pytest.mark.parametrize(
    "fault", ["python", "numpy", "generator", "helper", "counts", "iterator", "reads"]
)
def test_a_part_that_a_graph_would_freeze_is_not_captured(capture_with, options, fault, capsys):
    capture_with(Frozen)
    accelerator, act = policy_of(Part(fault), **options)
    assert len({act() for _ in range(7)}) == 7 and not accelerator.cuda_graphs
    assert capsys.readouterr().err.count("test_captures:Part cannot be captured") == 1


@pytest.mark.parametrize("change", ["attribute", "nested", "array", "layer", "class", "global"])
def test_a_change_after_the_capture_is_seen(capture_with, monkeypatch, change):
    capture_with(Frozen)
    accelerator, act = policy_of(part := Part(), compiler="torch")
    assert [act() for _ in range(6)] == [1] * 6 and accelerator.cuda_graphs
    {
        "attribute": lambda: setattr(part, "gain", 2.0),
        "nested": lambda: setattr(part.schedule, "gain", 2.0),
        "array": lambda: part.gains.fill(2.0),
        "layer": lambda: setattr(part.layer, "negative_slope", 2.0),
        "class": lambda: monkeypatch.setattr(Part, "shared_gain", 2.0),
        "global": lambda: monkeypatch.setitem(globals(), "GAIN", 2.0),
    }[change]()
    assert act() == 2 and not accelerator.cuda_graphs


def test_a_buffer_or_an_unread_global_may_change(capture_with, monkeypatch):
    capture_with(Frozen)
    accelerator, act = policy_of(part := Part(), compiler="torch")
    for step in range(6):
        act(), part.held_gain.add_(1), monkeypatch.setitem(globals(), "mean", step)
    assert accelerator.cuda_graphs


def test_a_tensor_that_a_part_leaves_on_the_host_is_found():
    class Noisy(nn.Module):
        def forward(self, x):
            return x * torch.rand(())

    parts, device = UserParts(), torch.device("meta")
    parts.add(part := Noisy())
    _, fault = parts.tried(lambda: part(torch.ones(1, device=device)), device)
    assert "it uses a tensor on the CPU, at" in fault[1]


@pytest.mark.parametrize("recipe", [R2D2, "ppo_bonus", "dqn"])
@pytest.mark.slow_except(recipe="ppo_bonus")
def test_a_users_bonus_is_watched_in_each_of_its_copies(tmp_path, capture_with, recipe):
    capture_with(lambda function, *_: function)
    own = ["env=labyrinth", "network.encoder=tests.own_parts:Small", "compiler=torch"]
    for name, is_captured in (("Rebuild", True), ("Counting", False)):
        settings = [*own, f"bonus=tests.own_parts:{name}"]
        summary, _ = compiled_run(tmp_path / name, *settings, recipe=recipe, may_fail=True)
        assert summary["cuda_graphs"] == is_captured


def test_on_cuda_the_grus_step_has_a_shape_rule_and_the_cells_values(monkeypatch):
    gru, inputs, state = ResetGRU(3, 16), torch.randn(8, 3), torch.randn(8, 16)
    assert_close(gru._unfused_cell(inputs, state), nn.GRUCell.forward(gru, inputs, state))

    def on_cuda(value):
        return FakeTensor(mode, value.detach().to("meta"), torch.device("cuda:0"))

    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    mode = FakeTensorMode(allow_fallback_kernels=False)
    named = {name: on_cuda(x) for name, x in gru.named_parameters()}
    given = (on_cuda(inputs), on_cuda(state))
    with mode, torch.no_grad():
        assert torch.func.functional_call(gru, named, given).shape == (8, 16)


@pytest.mark.parametrize("fault", [None, RunError, ZeroDivisionError])
def test_a_sweeps_run_starts_with_no_buffer_of_the_last(cli, monkeypatch, fault):
    buffers, alive, make = [], [], replay.SequenceReplayBuffer

    def noted(*arguments, **options):
        alive.append(sum(buffer() is not None for buffer in buffers))
        buffers.append(weakref.ref((buffer := make(*arguments, **options)).storage))
        return buffer

    def gradients(optimizer, loss, stock=Optimizer.gradients):
        if fault and len(buffers) == 1:
            raise fault("It failed.") from ValueError()
        return stock(optimizer, loss)

    monkeypatch.setattr(replay, "SequenceReplayBuffer", noted)
    monkeypatch.setattr(Optimizer, "gradients", gradients)
    skip_plots(monkeypatch)
    sweep = ["-m", "seed=0,1", "preset=smoke", "total_frames=160", "hydra/launcher=basic"]
    gc.disable()
    try:
        assert cli("dqn", *sweep, "env=labyrinth", "out=sweep")[0] == (fault is RunError)
    except ZeroDivisionError as error:
        assert "in gradients" in error.__notes__[0]  # Its traceback is still shown.
    finally:
        gc.enable()
    assert alive == [0, 0]
