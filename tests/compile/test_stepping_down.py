"""Which compiler is chosen, and what happens when it fails."""

import os
import re
import subprocess
import sys

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from tests.compile.test_accelerator import Agent
from tests.recipes.driving import ROOT, compiled_run, run, same_weights
from trl_explore.functional import private_ops
from trl_explore.runs import Accelerator, Optimizer, RunError
from trl_explore.runs.compile._traced import tracing
from trl_explore.runs.compile.compilers import _is_known, inductor_options, reason_of

CPU, CACHES = torch.device("cpu"), ("TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME")


def broken(*_, **__):
    raise AttributeError("module 'torch' has no attribute '_moved_away'\nand pages more")


def updates(objective=None, **options):
    """Return an accelerator, and the weight that two of its steps reach in two updates each."""
    accelerator, layer = Accelerator(CPU, **options), torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    optimizer = Optimizer({layer: 0.25}, eps=1, kind="sgd")
    objective = objective or (lambda x: TensorDict(loss_square=layer(x["input"]).square().sum()))
    for step in [accelerator.update(objective, optimizer) for _ in range(2)]:
        for _ in range(2):
            step(TensorDict(input=torch.ones(1, 1), batch_size=[1]))
    return accelerator, layer.weight.item()


@pytest.fixture
def tested(monkeypatch):
    monkeypatch.setattr(private_ops, "IS_TESTED_TORCH", True)


@pytest.mark.parametrize(
    ("device", "is_tested", "name"),
    [("cpu", True, "traced"), ("cpu", False, "torch"), ("cuda", True, "torch")],
)
def test_auto_takes_the_tracer_only_on_a_cpu_and_a_tested_torch(
    monkeypatch, device, is_tested, name
):
    monkeypatch.setattr(private_ops, "IS_TESTED_TORCH", is_tested)
    assert Accelerator(torch.device(device), backend="eager").compiler.name == name


def test_the_pinned_torch_is_a_tested_one():
    pinned = re.search(r"\btorch==(\d+\.\d+)", (ROOT / "constraints.txt").read_text())[1]
    assert pinned in private_ops.TESTED_TORCH


def test_when_the_tracer_fails_torch_compile_takes_over_and_it_is_said_once(
    tested, monkeypatch, capsys
):
    monkeypatch.setattr(tracing, "record", broken)
    accelerator, weight = updates(backend="aot_eager")
    assert (accelerator.compiler.name, accelerator.graphs, weight) == ("torch", 2, 1 / 16)
    (said,) = capsys.readouterr().err.splitlines()
    assert "_moved_away" in said and "uses torch.compile" in said


def test_when_both_fail_it_runs_eagerly_and_that_is_said_once(tested, monkeypatch, capsys):
    monkeypatch.setattr(tracing, "record", broken)
    accelerator, weight = updates(backend=broken)
    assert (accelerator.compiler.name, accelerator.graphs, weight) == ("eager", 0, 1 / 16)
    (said,) = capsys.readouterr().err.splitlines()
    assert "_moved_away" in said and "uncompiled" in said and accelerator.compile_seconds > 0


@pytest.mark.parametrize("compiler", ["torch", "traced"])
def test_an_explicit_compiler_does_not_step_down(monkeypatch, compiler):
    monkeypatch.setattr(tracing, "record", broken)
    with pytest.raises(RunError, match=f"compiler={compiler} failed.*_moved_away.*compiler=auto"):
        updates(compiler=compiler, backend=broken)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RunError, match=f"compiler={compiler}.*no-such-compiler"):
        Accelerator(CPU, compiler=compiler)


@pytest.mark.parametrize("compiler", ["auto", "torch"])
def test_a_steps_own_error_is_raised_and_no_compiler_is_blamed(capsys, compiler):
    with pytest.raises(KeyError, match="absent"):
        updates(lambda batch: batch["absent"], compiler=compiler, backend="aot_eager")
    assert capsys.readouterr().err == ""


def test_a_compiler_that_was_stopped_by_ctrl_c_is_not_replaced(monkeypatch):
    monkeypatch.setattr(tracing, "record", broken)
    accelerator = Accelerator(CPU, backend=broken)
    accelerator.compiler.is_stopping = lambda: True
    with pytest.raises(Exception, match="_moved_away"):
        accelerator.function(lambda x: {"y": x + 1})(torch.ones(1))
    assert accelerator.compiles


def test_a_recompile_under_torch_compile_is_counted():
    accelerator, factor = Accelerator(CPU, compiler="torch", backend="eager"), [2]
    function = accelerator.function(lambda x, y: {"sum": factor[0] * x + y})
    ones = torch.ones(2, 1)
    for arguments in ([ones, ones], [ones, torch.ones(1, 2).T]):
        assert function(*arguments)["sum"].tolist() == [[3], [3]]
    assert (accelerator.graphs, accelerator.recompiles) == (1, 0)
    factor[0] = 3
    assert function(ones, ones)["sum"].tolist() == [[4], [4]]
    assert (accelerator.graphs, accelerator.recompiles) == (2, 1)


@pytest.mark.parametrize("most_builds", [1, 100], ids=["it fails", "it reaches torch's limit"])
def test_a_later_recompile_that_fails_steps_down_too(monkeypatch, capsys, most_builds):
    monkeypatch.setattr(private_ops, "IS_TESTED_TORCH", False)
    builds, name = [], ["0"]

    def backend(graph, _):
        builds.append(graph)
        return graph if len(builds) <= most_builds else broken()

    accelerator = Accelerator(CPU, backend=backend)
    function = accelerator.function(lambda x: {"y": x * int(name[0])})
    for factor in range(12):
        name[0] = str(factor)
        assert function(torch.ones(1))["y"] == factor
    assert not accelerator.compiles and capsys.readouterr().err.count("goes on uncompiled") == 1


def test_a_backward_pass_that_fails_to_compile_does_not_count_its_batch_twice(monkeypatch):
    from torch._dynamo.backends.common import aot_autograd

    monkeypatch.setattr(private_ops, "IS_TESTED_TORCH", False)
    backend = aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=broken)
    accelerator, norm = Accelerator(CPU, backend=backend), torch.nn.BatchNorm1d(1)
    accelerator.watch(norm)
    update = accelerator.update(
        lambda batch: TensorDict(loss_sum=norm(batch["x"]).sum()), Optimizer({norm: 0.1}, eps=1)
    )
    update(TensorDict(x=torch.randn(4, 1), batch_size=[4]))
    assert not accelerator.compiles and norm.num_batches_tracked == 1


def test_an_untested_torch_needs_no_private_name_and_learns_the_same(tmp_path, monkeypatch):
    run(tmp_path / "tested")
    monkeypatch.setattr(private_ops, "IS_TESTED_TORCH", False)
    monkeypatch.setattr("trl_explore.runs.optimizer.step_adam", broken)
    for name in ("_assert_async", "_foreach_lerp_"):
        monkeypatch.setattr(torch, name, broken)
    run(tmp_path / "untested")
    assert same_weights(tmp_path / "tested", tmp_path / "untested")
    with pytest.raises(RuntimeError, match="the message"):
        private_ops.assert_on_device(torch.tensor(False), "the message")


def test_an_untested_torch_still_compiles_its_checks(monkeypatch):
    monkeypatch.setattr(private_ops, "IS_TESTED_TORCH", False)
    eager, compiled = Agent("cpu", compile=False), Agent("cpu", backend="aot_eager")
    assert_close(*(agent.update(eager.batches[0]).to_dict() for agent in (eager, compiled)))
    assert compiled.fast.compiler.name == "torch"


@pytest.mark.parametrize("letter", ["x", "é"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_check_off_the_cpu_has_a_message_that_cuda_accepts(monkeypatch, letter, compiled):
    messages = []

    def check(condition):
        private_ops.assert_on_device(condition, "x" + letter * 300)
        return ~condition

    def backend(graph, _):
        messages.extend(x.args[1] for x in graph.graph.nodes if "assert" in str(x.target))
        return graph

    if compiled:
        check = torch.compile(check, backend=backend, fullgraph=True)
    else:
        monkeypatch.setattr(torch, "_assert_async", lambda _, text: messages.append(text))
    check(torch.tensor(True, device="meta"))
    assert len(messages[0].encode()) in (253, 254) and messages[0].endswith(letter)


def test_the_reason_for_a_failure_in_a_build_worker_is_its_last_line():
    error = OSError("It failed in a subprocess:\n\nTraceback:\n  f()\nKeyError: pass 3\n")
    assert reason_of(error) == "OSError: KeyError: pass 3"


def test_torchs_private_names_stay_in_their_own_files():
    files = [*ROOT.glob("trl_explore/**/*.py"), *ROOT.glob("recipes/**/*.py")]
    private = re.compile(r"^(?!.*FutureWarning).*\btorch(\.\w+)*\._[a-zA-Z]", re.MULTILINE)
    users = {x for x in files if private.search(x.read_text())}
    assert {x.name for x in users if "_traced" not in x.parts} == {"private_ops.py"}


def test_a_gpu_keeps_inductors_stride_checks_and_unknown_options_are_left_out():
    assert inductor_options(CPU)["size_asserts"] is False
    assert "size_asserts" not in inductor_options(torch.device("cuda"))
    assert not _is_known("no_such_option", True)


@pytest.mark.parametrize("compiler", ["traced", "torch"])
@pytest.mark.slow_except(compiler="traced")
def test_the_summary_names_the_compiler(tmp_path, capsys, compiler):
    summary, graphs = compiled_run(tmp_path / "on", f"compiler={compiler}", recipe="dqn")
    assert (summary["compiler"], summary["compiled"], graphs) == (compiler, True, 2)
    assert run(tmp_path / "off", f"compiler={compiler}", recipe="dqn")["compiler"] == "eager"
    assert capsys.readouterr().err.count("has no effect, since compile=false") == 1


def script(folder, *overrides, pinned=False, **variables):
    """Run the DQN's script from a cold cache, and return what it says."""
    words = [sys.executable, ROOT / "recipes/dqn.py", "preset=smoke", "device=cpu", *overrides]
    result = subprocess.run(
        [*words, f"out={folder / 'run'}"],
        env=os.environ | dict.fromkeys(CACHES, str(folder / "cache")) | variables,
        preexec_fn=(lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]))
        if pinned
        else None,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stderr
    return result.stderr + (folder / "run/summary.json").read_text()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's affinity and /proc")
class TestOnAnAwkwardMachine:
    @pytest.mark.parametrize("compiler", ["traced", "torch"])
    def test_a_cold_compile_ends_on_one_cpu(self, tmp_path, compiler):
        said = script(tmp_path, "compile=true", f"compiler={compiler}", pinned=True)
        assert f'"compiler": "{compiler}"' in said

    def test_the_tracer_needs_no_cache(self, tmp_path):
        said = script(tmp_path, "compile=true", **dict.fromkeys(CACHES, "/proc"))
        assert '"compiler": "traced"' in said

    def test_an_old_compilers_complaint_is_quoted_once(self, tmp_path):
        old = tmp_path / "g++"
        old.write_text(
            '#!/bin/sh\ncase "$*" in *-std=*) echo "error: too old" >&2; exit 1;; esac\n'
            'exec g++ "$@"\n'
        )
        old.chmod(0o755)
        said = script(tmp_path, "compile=true", CXX=str(old))
        assert said.count("error: too old") == 1 and '"compiler": "eager"' in said
