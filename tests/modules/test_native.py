"""Building, caching and calling the C++ kernels."""

import shutil

import pytest
import torch

from trl_explore.modules import Flow, ResetGRU, TanhField
from trl_explore.modules._kernels import cpp

pytestmark = pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")
load = cpp.library.__wrapped__  # As a new process would.


class Toolchain:
    """A stand-in compiler that counts its runs, for a tiny kernel with a cache of its own."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.source = folder, folder / "tiny.cpp"
        self.source.write_text('extern "C" int answer() { return 42; }\n')
        (folder / "vectors.h").touch()
        self.install()
        monkeypatch.setattr(cpp, "__file__", str(folder / "cpp.py"))
        monkeypatch.setenv("CXX", str(folder / "cxx"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        monkeypatch.delenv("TRL_EXPLORE_KERNELS", raising=False)

    def install(self, refuses="nothing"):
        refusal = f'case "$*" in *{refuses}*) echo "error: no {refuses}" >&2; exit 1;; esac'
        script = f'#!/bin/sh\n{refusal}\necho >> "{self.folder}/builds"\nexec g++ "$@"\n'
        (self.folder / "cxx").write_text(script)
        (self.folder / "cxx").chmod(0o755)

    def builds_after_a_load(self):
        assert load("tiny").answer() == 42
        return len((self.folder / "builds").read_text())


@pytest.fixture
def toolchain(tmp_path, monkeypatch):
    return Toolchain(tmp_path, monkeypatch)


def test_a_build_is_reused_until_the_source_the_compiler_or_the_cpu_changes(toolchain, monkeypatch):
    assert [toolchain.builds_after_a_load() for _ in range(2)] == [1, 1]
    (toolchain.folder / "vectors.h").write_text("// changed")
    assert toolchain.builds_after_a_load() == 2
    toolchain.install(refuses="something-else")
    assert toolchain.builds_after_a_load() == 3
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "another"})
    assert [toolchain.builds_after_a_load() for _ in range(2)] == [4, 4]


def test_a_damaged_build_is_replaced(toolchain):
    toolchain.builds_after_a_load()
    (kept,) = toolchain.folder.glob("cache/trl_explore/*")
    kept.write_text("damaged")
    assert [toolchain.builds_after_a_load() for _ in range(2)] == [2, 2]


def test_without_a_writable_cache_each_process_builds(toolchain):
    (toolchain.folder / "cache").write_text("a file")
    assert [toolchain.builds_after_a_load() for _ in range(2)] == [1, 2]


def test_it_builds_without_openmp(toolchain):
    toolchain.install(refuses="-fopenmp")
    assert toolchain.builds_after_a_load() == 1


def test_a_failed_build_is_a_warning_with_the_compilers_reason(toolchain):
    toolchain.install(refuses="-std=c++17")
    with pytest.warns(RuntimeWarning, match=r"tiny.cpp could not be built \(error: no -std"):
        assert load("tiny") is None


def operator_calls():
    gru, ops = ResetGRU(3, 16), torch.ops.trl_explore
    steps, state, starts = torch.ones(2, 5, 3), torch.ones(2, 16), torch.zeros(2, 5).bool()
    states, weights = torch.ones(2, 5, 16), [x.detach() for x in gru.parameters()]
    flow = [torch.ones(2, 4), torch.ones(3, 2), TanhField(4, 8).weights.detach(), 8, "rk4"]
    return {
        ops.gru_scan: [steps, state, starts, *weights, True],
        ops.gru_scan_backward: [states, states, starts, torch.ones(2, 5, 64), weights[1]],
        ops.flow: flow,
        ops.flow_backward: [torch.ones(2, 4), *flow],
    }


def test_no_kernel_gets_a_pointer_to_a_tensor_of_another_shape_or_dtype():
    for operator, arguments in operator_calls().items():
        operator(*arguments)
        for place, tensor in enumerate(arguments):
            for wrong in (tensor[:-1], tensor.half()) if torch.is_tensor(tensor) else ():
                if len(wrong) == 2 and place and wrong.shape == (2, 2):
                    continue  # Fewer step sizes are simply fewer steps.
                with pytest.raises((ValueError, RuntimeError)):
                    operator(*arguments[:place], wrong, *arguments[place + 1 :])


@pytest.mark.parametrize("solver", ["fixed", "adaptive"])
@pytest.mark.parametrize("width", [3, 5])
def test_a_state_of_another_width_than_the_field_is_refused(solver, width):
    with pytest.raises(ValueError, match=f"width 4, but got {width}"):
        Flow(TanhField(4, 8), solver=solver)(torch.ones(2, width), torch.ones(2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Flow(TanhField(16, 8), solver="fixed")(x, torch.ones(2)),
        lambda x: Flow(TanhField(16, 8), solver="adaptive")(x, torch.ones(2)),
        lambda x: ResetGRU(3, 16).scan(torch.ones(2, 5, 3), x, torch.zeros(2, 5).bool()),
    ],
)
def test_a_second_derivative_is_refused_and_a_first_is_not(function):
    state = torch.randn(2, 16, requires_grad=True)
    output = function(state).sum()
    (slope,) = torch.autograd.grad(output, state, create_graph=True)
    assert slope.equal(torch.autograd.grad(output, state, retain_graph=True)[0])
    with pytest.raises(NotImplementedError, match="no second derivative"):
        slope.square().sum().backward()
