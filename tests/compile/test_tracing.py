import gc

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from trl_explore.runs import Accelerator
from trl_explore.runs.compile._traced.tracing import compile_flat


def test_compiling_runs_nothing_and_each_call_reads_and_changes_the_tensors_it_holds():
    weight, calls = torch.nn.Parameter(torch.tensor([2.0])), torch.zeros(1)

    def step(x):
        calls.add_(1)
        return [*torch.autograd.grad((weight**2 * x).sum(), weight), weight.data * calls]

    compiled = compile_flat(step, [torch.ones(3)], "aot_eager")
    assert calls == 0
    assert [x.item() for x in compiled(torch.ones(3))] == [12, 2]
    weight.data.fill_(3)
    assert [x.item() for x in compiled(2 * torch.ones(3))] == [36, 6] and calls == 2
    assert not torch.compiler.is_compiling()


def test_a_branch_on_a_tensors_value_is_an_error_and_not_fixed_silently():
    held = torch.ones(())
    for step in (lambda x: [x + 1 if x.sum() > 0 else x], lambda x: [x + 1 if held > 0 else x]):
        with pytest.raises(Exception, match=r"data-dependent|DataDependent"):
            compile_flat(step, [torch.ones(3)], "aot_eager")


def test_the_back_end_gets_numbers_for_sizes_and_no_symbols():
    sizes = []

    def note_sizes(graph, examples):
        sizes.extend(size for x in examples for size in x.shape)
        return make_boxed_func(graph)

    weight = torch.ones(5, 7)
    compile_flat(lambda x: [x @ weight], [torch.ones(3, 5)], aot_autograd(fw_compiler=note_sizes))
    assert {type(size) for size in sizes} == {int}


def test_garbage_is_collected_again_after_a_step_fails_to_compile():
    function = Accelerator(torch.device("cpu"), backend="aot_eager").function(lambda x: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        function(torch.ones(3))
    assert gc.isenabled()


@pytest.mark.parametrize(("rows", "threads"), [(64, 1), (1024, 2)])
def test_only_a_small_graph_is_built_and_run_on_one_thread_and_gives_the_others_back(rows, threads):
    seen, weight = [], torch.ones(128, 128)

    def note_threads(graph, examples):
        seen.append(torch.get_num_threads())
        return lambda *tensors: (seen.append(torch.get_num_threads()), graph(*tensors))[1]

    torch.set_num_threads(2)
    compiled = compile_flat(lambda x: [x @ weight.T], [torch.ones(rows, 128)], note_threads)
    assert compiled(torch.ones(rows, 128))[0].eq(128).all()
    assert seen == 2 * [threads] and torch.get_num_threads() == 2


def test_tidying_keeps_changes_in_place_checks_and_unused_draws():
    count = torch.zeros(1)

    def step(x):
        count.detach().add_(1)
        torch.rand(3), x.exp()
        torch._assert_async((x > 0).all(), "not positive")
        return [torch.rand(3) * count]

    compiled = compile_flat(step, [torch.ones(3)], "eager")
    torch.manual_seed(0)
    expected = 2 * step(torch.ones(3))[0]
    torch.manual_seed(0)
    assert compiled(torch.ones(3))[0].equal(expected)
    with pytest.raises(RuntimeError, match="not positive"):
        compiled(torch.zeros(3))


def test_the_back_end_gets_each_held_tensor_once_so_that_it_can_change_it_in_place():
    shapes = []

    def note_shapes(graph, examples):
        shapes.extend(tuple(x.shape) for x in examples)
        return make_boxed_func(graph)

    table, layer = torch.zeros(1000), torch.nn.Linear(3, 2, bias=False)

    def step(x):
        table.index_put_((torch.arange(2),), layer(x).detach())
        return [table[:2].sum()]

    compiled = compile_flat(step, [torch.ones(3)], aot_autograd(fw_compiler=note_shapes))
    assert sorted(shapes) == [(2, 3), (3,), (1000,)]
    assert compiled(torch.ones(3))[0].item() == pytest.approx(layer.weight.sum().item(), abs=1e-6)
    assert table[:2].tolist() == pytest.approx(layer.weight.sum(1).tolist(), abs=1e-6)
