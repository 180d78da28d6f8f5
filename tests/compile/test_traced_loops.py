import pytest
import torch
from torch.testing import assert_close

from trl_explore.modules.scan import scan
from trl_explore.runs.compile._traced.loops import collecting_loops
from trl_explore.runs.compile._traced.tracing import compile_flat, record


@pytest.mark.parametrize("steps", [1, 7])
@pytest.mark.parametrize("is_costly", [False, True])
def test_the_compiled_loop_has_the_plain_loops_states_and_gradients(steps, is_costly):
    cell, head = torch.nn.GRUCell(3, 4), torch.nn.Linear(4, 2)

    def step(state, now):
        hidden = cell(now[0], torch.where(now[1], 0, state[0]))
        return [hidden, head(hidden) + state[1].tanh()]

    def whole(first, inputs, restarts):
        first, weights = first.detach().requires_grad_(), [*cell.parameters(), *head.parameters()]
        inputs = inputs.detach().requires_grad_(not is_costly)
        hidden, sums = scan(step, [first, first[:, :2]], [inputs, restarts], weights * is_costly)
        weights += [first] if is_costly else [first, inputs]
        return [
            hidden.detach(),
            *torch.autograd.grad(hidden.sin().sum() + sums[:, -1].sum(), weights),
        ]

    def draw():
        return [torch.randn(5, 4), torch.randn(5, steps, 3), torch.rand(5, steps, 1) < 0.3]

    compiled = compile_flat(whole, draw())
    for _ in range(2):
        assert_close(
            list(compiled(*(arguments := draw()))), whole(*arguments), atol=1e-5, rtol=1e-4
        )
        cell.weight_hh.data.mul_(2)


def test_its_graph_does_not_grow_with_its_length():
    def nodes(steps):
        with collecting_loops():
            loop = lambda x: scan(lambda a, b: [a[0] * b[0]], [x[:, 0]], [x])  # noqa: E731
            return len(record(loop, [torch.ones(2, steps)]).graph.nodes)

    assert nodes(4) == nodes(64)
