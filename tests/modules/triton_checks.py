"""Run as a script, since Triton reads TRITON_INTERPRET when it is first imported."""

import sys
import warnings

import torch

from trl_explore.modules import Flow, ResetGRU, TanhField
from trl_explore.modules._kernels import on_gpu


def with_gradients(output, inputs):
    weights = torch.linspace(-1, 2, output.numel(), device=output.device).view_as(output)
    return [output, *torch.autograd.grad((output * weights).sum(), inputs)]


def scan(device, size, steps):
    torch.manual_seed(0)
    gru, starts = ResetGRU(5, size).to(device), (torch.rand(3, steps) < 0.3).to(device)
    given = [torch.randn(*x).to(device).requires_grad_() for x in ((3, steps, 5), (3, size))]
    return with_gradients(gru.scan(*given, starts), [*given, *gru.parameters()])


def flow(device, size, hidden, solver):
    torch.manual_seed(0)
    field = TanhField(size, hidden).to(device)
    field.weights.data *= 3
    start = torch.randn(3, size).to(device).requires_grad_()
    end = Flow(field, solver=solver, steps=3)(start, torch.tensor([0.0, 0.7, 2.0], device=device))
    return with_gradients(end, [start, field.weights])


CASES = [(scan, 16, 1), (scan, 20, 7), (scan, 128, 4)]
CASES += [(flow, 3, 20, "fixed"), (flow, 64, 33, "fixed"), (flow, 10, 5, "adaptive")]


def compare(device):
    """Each kernel must pass its own check, and then agree with the CPU's loops."""
    expected = [case("cpu", *sizes) for case, *sizes in CASES]
    if device == "cpu":
        on_gpu.serves = lambda _: True
    for (case, *sizes), wanted in zip(CASES, expected, strict=True):
        on_gpu._verdicts.clear()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The GPU kernel")
            found = [x.cpu() for x in case(device, *sizes)]
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)
        assert any(on_gpu._verdicts.values())


if __name__ == "__main__":
    compare(sys.argv[1])
