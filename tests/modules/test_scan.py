import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from trl_explore.modules import ResetGRU
from trl_explore.modules._kernels import cpp, gru_cpp
from trl_explore.runs.compile.compilers import missing_build_tool


def problem(rows=4, steps=9, dtype=torch.float64, size=5):
    inputs = torch.randn(rows, steps, 3, dtype=dtype, requires_grad=True)
    state = torch.randn(rows, size, dtype=dtype, requires_grad=True)
    return ResetGRU(3, size).to(dtype), inputs, state, torch.rand(rows, steps) < 0.3


def stepwise(gru, inputs, state, starts):
    cell, states = nn.GRUCell.forward, []
    for t in range(inputs.shape[1]):
        state = cell(gru, inputs[:, t], state * ~starts[:, t, None])
        states.append(state)
    return torch.stack(states, dim=1)


def assert_same_values_and_gradients(actual, expected, leaves):
    assert_close(actual, expected)
    weights = torch.randn_like(actual)
    assert_close(*(torch.autograd.grad(out, leaves, weights) for out in (actual, expected)))


@pytest.mark.parametrize(("rows", "steps"), [(1, 1), (3, 7), (4, 1), (6, 20)])
def test_the_scan_equals_torchs_cell_with_resets_at_different_places(rows, steps):
    gru, inputs, state, starts = problem(rows, steps)
    assert_same_values_and_gradients(
        gru.scan(inputs, state, starts),
        stepwise(gru, inputs, state, starts),
        [inputs, state, *gru.parameters()],
    )


@pytest.mark.skipif(sys.platform != "linux" or bool(missing_build_tool()), reason="needs g++")
@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(
    ("rows", "steps", "size"), [(1, 1, 16), (3, 7, 32), (9, 2, 48), (18, 20, 16)]
)
def test_the_cpp_kernel_equals_torchs_cell(rows, steps, size, threads):
    torch.set_num_threads(threads)
    gru, inputs, state, starts = problem(rows, steps, torch.float32, size)
    assert gru_cpp.serves(state)
    expected = stepwise(gru, inputs, state, starts)
    actual = gru.scan(inputs, state, starts)
    assert_same_values_and_gradients(actual, expected, [inputs, state, *gru.parameters()])
    with torch.no_grad():
        assert torch.equal(gru.scan(inputs, state, starts), actual)


def test_huge_inputs_saturate_and_nan_is_not_hidden():
    gru, inputs, state, starts = problem(dtype=torch.float32, size=16)
    inputs = inputs.detach() * torch.tensor([1e-4, 30, 1e30, torch.nan]).view(4, 1, 1)
    actual = gru.scan(inputs, state, starts)
    assert_close(actual, stepwise(gru, inputs, state, starts), equal_nan=True)
    assert actual[3].isnan().all()


def test_without_a_compiler_the_plain_loops_take_over(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(cpp, "library", cpp.library.__wrapped__)
    gru, inputs, state, starts = problem(dtype=torch.float32, size=16)
    with pytest.warns(RuntimeWarning, match="no-such-compiler was not found"):
        assert not gru_cpp.serves(state)
        assert_close(gru.scan(inputs, state, starts), stepwise(gru, inputs, state, starts))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow_except(backend="aot_eager")
def test_the_compiled_scan_equals_the_cell(backend):
    gru, inputs, state, starts = problem(dtype=torch.float32, size=16)
    assert_same_values_and_gradients(
        torch.compile(gru.scan, fullgraph=True, backend=backend)(inputs, state, starts),
        stepwise(gru, inputs, state, starts),
        [inputs, state, *gru.parameters()],
    )


def test_the_graph_does_not_grow_with_the_sequence():
    sizes = []

    def count_nodes(graph, _):
        sizes.append(len(graph.graph.nodes))
        return graph

    for steps in (4, 200):
        gru, *arguments = problem(steps=steps)
        torch.compile(gru.scan, fullgraph=True, dynamic=False, backend=count_nodes)(*arguments)
    assert sizes[0] == sizes[1]


def test_the_operators_keep_torchs_rules():
    gru, *arguments = problem()
    arguments = (*arguments, *gru.parameters(), True)
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    results = torch.library.opcheck(torch.ops.trl_explore.gru_scan, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


def test_a_state_of_the_wrong_shape_is_refused():
    gru, inputs, state, starts = problem()
    with pytest.raises(ValueError, match=r"state \[B, 5\]"):
        gru.scan(inputs, state[:1], starts)
