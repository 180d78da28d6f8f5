import pytest
import torch

from trl_explore.runs.compile._traced import tracing
from trl_explore.runs.compile._traced.tracing import compile_flat, record
from trl_explore.runs.compile.compilers import inductor_options


def operators(step, *examples):
    return [str(node.target) for node in record(step, examples).graph.nodes]


@pytest.fixture
def on_amd(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This torch has no oneDNN.")
    monkeypatch.setattr(tracing, "_mkl_lags", lambda: True)
    monkeypatch.setattr(tracing.private_ops, "IS_TESTED_TORCH", True)


def test_products_on_a_cpu_are_recorded_as_mm_and_keep_their_values():
    layer, block = torch.nn.Linear(5, 4), torch.randn(1, 4, 2)

    def step(x):
        scaled = torch.addmm(layer.bias, x, layer.weight.T, alpha=3)
        return [layer(x)[None].bmm(block), scaled, x.expand(2, 3, 5).bmm(x.T.expand(2, 5, 3))]

    x = torch.randn(3, 5)
    names = operators(step, x)
    assert [names.count(f"aten.{name}.default") for name in ("mm", "addmm", "bmm")] == [2, 1, 1]
    torch.testing.assert_close(compile_flat(step, [x], "aot_eager")(x), step(x))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_onednn_gives_the_same_values_and_gradients_in_every_layout(on_amd, backend):
    torch.manual_seed(0)
    wide, narrow = torch.nn.Linear(64, 256), torch.nn.Linear(256, 32)
    weights = [*wide.parameters(), *narrow.parameters()]

    def step(x):
        hidden = wide(x[:, :64]).tanh()
        sliced = hidden[:, ::2] @ wide.weight[:128, 8:48]
        loss = narrow(hidden).square().mean() + sliced.view(-1).square().mean()
        return [sliced, *torch.autograd.grad(loss, weights)]

    x = torch.randn(1024, 80)
    names = operators(step, x)
    assert names.count("trl_explore.onednn_mm.default") == 8 and "aten.mm.default" not in names
    with torch._inductor.config.patch(inductor_options(x.device)):
        compiled = compile_flat(step, [x], backend)
    with torch.no_grad():
        wide.weight.mul_(2)  # No packed copy of a weight may go stale.
    torch.testing.assert_close(compiled(x), step(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "inner", "columns", "dtype"),
    [(64, 64, 64, torch.float32), (2**14, 256, 1, torch.float32), (256, 256, 256, torch.float64)],
)
def test_small_thin_and_double_products_stay_with_mm(on_amd, rows, inner, columns, dtype):
    right = torch.ones(inner, columns, dtype=dtype)
    assert "aten.mm.default" in operators(lambda x: [x @ right], right.new_ones(rows, inner))


def test_turning_onednn_off_in_torch_is_obeyed(on_amd, monkeypatch):
    x = torch.ones(256, 256)
    assert "aten.mm.default" not in operators(lambda x: [x @ x], x)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert "aten.mm.default" in operators(lambda x: [x @ x], x)


def test_an_untested_torch_keeps_to_mm(on_amd, monkeypatch):
    monkeypatch.setattr(tracing.private_ops, "IS_TESTED_TORCH", False)
    assert "aten.mm.default" in operators(lambda x: [x @ x], torch.ones(256, 256))
