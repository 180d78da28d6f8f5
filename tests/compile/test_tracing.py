import gc

import pytest
import torch

from trl_explore.runs import Accelerator
from trl_explore.runs.compile._traced.tracing import compile_flat
from trl_explore.runs.progress import Progress


def test_compiling_runs_nothing_and_each_call_reads_and_changes_the_tensors_it_holds():
    weight, calls = torch.nn.Parameter(torch.tensor([2.0])), torch.zeros(1)

    def step(x):
        calls.add_(1)
        return [*torch.autograd.grad((weight**2 * x).sum(), weight), weight.data * calls]

    compiled = compile_flat(step, [torch.ones(3)])
    assert calls == 0
    assert [x.item() for x in compiled(torch.ones(3))] == [12, 2]
    weight.data.fill_(3)
    assert [x.item() for x in compiled(2 * torch.ones(3))] == [36, 6] and calls == 2
    assert not torch.compiler.is_compiling()


def test_a_branch_on_a_tensors_value_is_an_error_and_not_fixed_silently():
    held = torch.ones(())
    for step in (lambda x: [x + 1 if x.sum() > 0 else x], lambda x: [x + 1 if held > 0 else x]):
        with pytest.raises(Exception, match="data-dependent"):
            compile_flat(step, [torch.ones(3)])


def test_garbage_is_collected_again_after_a_step_fails_to_compile():
    function = Accelerator(torch.device("cpu")).function(lambda x: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        function(torch.ones(3))
    assert gc.isenabled()


def test_tidying_keeps_changes_in_place_checks_and_unused_draws():
    count = torch.zeros(1)

    def step(x):
        count.detach().add_(1)
        torch.rand(3), x.exp()
        torch._assert_async((x > 0).all(), "not positive")
        return [torch.rand(3) * count]

    compiled = compile_flat(step, [torch.ones(3)])
    torch.manual_seed(0)
    expected = 2 * step(torch.ones(3))[0]
    torch.manual_seed(0)
    assert compiled(torch.ones(3))[0].equal(expected)
    with pytest.raises(RuntimeError, match="not positive"):
        compiled(torch.zeros(3))


def test_a_build_is_kept_for_other_weights_and_other_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for layer in (torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)):
        compiled = compile_flat(lambda x, layer=layer: [layer(x).detach()], [torch.ones(4, 3)])
        assert torch.allclose(compiled(x := torch.randn(4, 3))[0], layer(x), atol=1e-6)
    assert len(list(tmp_path.glob("trl_explore/traced-*.so"))) == 1


def test_the_progress_bar_says_what_is_being_compiled_and_only_then(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    accelerator, progress = Accelerator(torch.device("cpu"), backend="eager"), Progress(0, 9)
    accelerator.compiler.waiting = progress.waiting
    accelerator.function(lambda x: {"y": x + 1}, "the resets")(torch.ones(1))
    progress.close()
    *earlier, last = capsys.readouterr().err.split("\r")
    assert "compiling the resets" in "".join(earlier) and "compiling" not in last
