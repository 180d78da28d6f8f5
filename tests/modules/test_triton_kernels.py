import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.modules import triton_checks
from trl_explore.modules._kernels import gru_torch, on_gpu

triton = pytest.importorskip("triton")


@pytest.mark.slow
def test_the_kernels_agree_with_the_plain_loops_under_tritons_interpreter():
    command = [sys.executable, triton_checks.__file__, "cpu"]
    settings = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.cuda
def test_the_kernels_agree_with_the_plain_loops_on_a_gpu():
    triton_checks.compare("cuda")


def wrong_forward(*arguments):
    gru_torch.forward(*arguments)
    arguments[-2].mul_(1.1)


def no_driver(*_):
    raise RuntimeError("0 active\ndrivers")


@pytest.mark.parametrize(
    ("forward", "reason"), [(wrong_forward, "results differ"), (no_driver, "0 active drivers")]
)
def test_a_kernel_that_fails_its_check_steps_down_with_one_message(monkeypatch, forward, reason):
    expected = triton_checks.scan("cpu", 20, 7)
    kernel = SimpleNamespace(forward=forward, backward=gru_torch.backward)
    monkeypatch.setitem(sys.modules, "trl_explore.modules._kernels.gru_triton", kernel)
    monkeypatch.setattr(on_gpu, "_verdicts", {})
    monkeypatch.setattr(on_gpu, "serves", lambda _: True)
    with pytest.warns(RuntimeWarning, match=f"gru_triton is not used .*{reason}") as messages:
        found = [triton_checks.scan("cpu", 20, 7) for _ in range(2)]
    assert len(messages) == 1
    torch.testing.assert_close(found, [expected, expected])


def builds():
    from trl_explore.modules._kernels import gru_triton, runge_kutta_triton

    for size in (20, 128):
        options = gru_triton.settings(size)
        yield gru_triton.backward_kernel, options
        for keeps_gates in (False, True):
            yield gru_triton.forward_kernel, options | {"keeps_gates": keeps_gates}
    for sizes in ((10, 20, "dopri5"), (64, 64, "rk4")):
        for kernel in (runge_kutta_triton.forward_kernel, runge_kutta_triton.backward_kernel):
            yield kernel, runge_kutta_triton.settings(*sizes)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90], ids=["A100", "H100"])
def test_the_kernels_build_ahead_of_time(capability, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for kernel, settings in builds():
        constants = {name: x for name, x in settings.items() if name != "num_warps"}
        types = {"steps": "i32", "starts": "*i1"} | dict.fromkeys(constants, "constexpr")
        source = ASTSource(kernel, {x: types.get(x, "*fp32") for x in kernel.arg_names}, constants)
        options = {"num_warps": settings["num_warps"]}
        built = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert built.asm["cubin"]
        assert built.metadata.shared <= 48 * 1024  # What any GPU gives without being asked.
