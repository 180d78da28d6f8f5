import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from trl_explore.modules import Flow, SolverError, TanhField
from trl_explore.modules._kernels import runge_kutta_cpp

SOLVERS = [{"tolerance": 1e-6}, {"solver": "fixed", "steps": 64}]


@pytest.mark.parametrize("options", SOLVERS)
def test_decay_matches_the_exponential_gradients_and_a_zero_gap_included(options):
    rate, start = torch.tensor(1.0, requires_grad=True), torch.full((3, 1), 2.0, requires_grad=True)
    gaps = torch.tensor([0.0, 1.0, 5.0])
    end = Flow(lambda y: -rate * y, **options)(start, gaps)[:, 0]
    end.sum().backward()
    assert_close(end, 2 * (-gaps).exp(), rtol=1e-4, atol=1e-6)
    assert_close(start.grad[:, 0], (-gaps).exp(), rtol=1e-4, atol=1e-6)
    assert_close(rate.grad, (-2 * gaps * (-gaps).exp()).sum(), rtol=1e-4, atol=0)
    assert end[0] == 2


@pytest.mark.parametrize(("rate", "cause"), [(torch.nan, "not finite"), (1e4, "over 50 steps")])
def test_a_failing_row_is_an_error_that_names_it_and_never_spoils_the_others(rate, cause):
    rates = torch.tensor([[1.0], [rate], [1.0]])
    with pytest.raises(SolverError, match=f"row 1, over a gap of 2: .*{cause}"):
        Flow(lambda y: -rates * y.tanh(), max_steps=50)(torch.ones(3, 1), torch.tensor([1.0, 2, 5]))


@pytest.mark.parametrize("options", SOLVERS)
@pytest.mark.parametrize("gap", [-1.0, torch.nan, torch.inf])
def test_a_bad_gap_is_refused(options, gap):
    with pytest.raises(ValueError, match="gap of row 1 is"):
        Flow(TanhField(2, 3), **options)(torch.ones(2, 2), torch.tensor([1.0, gap]))


def lively_field(size=7, hidden=13):
    field = TanhField(size, hidden)
    field.layers()[2][0].data.mul_(10)
    return field


def results(flow, field, start, gaps):
    end = flow(start, gaps)
    return end, *torch.autograd.grad(end.sin().sum(), [start, field.weights])


@pytest.mark.parametrize("kernel", [True, False])
@pytest.mark.parametrize("options", [{"tolerance": 1e-5}, {"solver": "fixed", "steps": 3}])
@pytest.mark.parametrize("sizes", [(21, 7, 13), (1, 1, 1), (33, 10, 20)])
def test_the_fused_steps_match_autograd_through_the_same_solver(
    monkeypatch, kernel, options, sizes
):
    if not kernel:
        monkeypatch.setattr(runge_kutta_cpp, "serves", lambda _: False)
    field, start = lively_field(*sizes[1:]), torch.randn(sizes[:2], requires_grad=True)
    gaps = torch.arange(sizes[0]).flip(0) % 5 * 0.7
    fused, plain = (
        results(Flow(f, **options), field, start, gaps) for f in (field, nn.Sequential(field))
    )
    assert_close(fused, plain, rtol=1e-3, atol=2e-4)


def test_fixed_steps_agree_with_torchode_and_no_row_depends_on_another():
    field, start, gaps = lively_field(), torch.randn(8, 7, requires_grad=True), 4 * torch.rand(8)
    adaptive, fixed = (results(Flow(field, **x), field, start, gaps) for x in SOLVERS)
    assert_close(fixed, adaptive, rtol=1e-3, atol=1e-3)
    loose = Flow(copy.deepcopy(field).double(), tolerance=1e-2)
    alone = torch.cat([loose(start[i : i + 1], gaps[i : i + 1]) for i in range(8)])
    assert_close(loose(start, gaps), alone, rtol=0, atol=1e-12)


def test_fixed_steps_are_one_graph():
    field, start, gaps = lively_field(), torch.randn(8, 7, requires_grad=True), torch.rand(8)
    flow = Flow(field, solver="fixed")
    compiled = torch.compile(flow, fullgraph=True, backend="aot_eager")
    assert_close(results(compiled, field, start, gaps), results(flow, field, start, gaps))


def test_a_steep_field_over_a_long_gap_does_not_overflow():
    end = Flow(lambda z: -(z**3))(torch.ones(2, 1), torch.tensor([1.0, 10.0]))
    assert_close(end.flatten(), torch.tensor([3.0, 21.0]) ** -0.5, rtol=1e-2, atol=0)
