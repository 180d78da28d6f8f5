"""Calling the scan's C++ loops."""

import torch
from torch import Tensor

from trl_explore.modules import native


def serves(state: Tensor) -> bool:
    """Whether the kernel can take a scan with this ``[..., H]`` state."""
    fits = state.is_cpu and state.dtype == torch.float32 and state.shape[-1] % 16 == 0
    return fits and native.library("scan_kernel") is not None


def forward(
    inputs: Tensor,
    state: Tensor,
    starts: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
    states: Tensor,
    gates: Tensor,
) -> None:
    """As :func:`scan_loops.forward`."""
    rows, steps, size = states.shape
    arrays = (inputs, state, starts, weight_ih, weight_hh, bias_ih, bias_hh, states, gates)
    native.call("scan_kernel", "forward", (rows, steps, size, inputs.shape[-1]), arrays)


def backward(
    grad: Tensor,
    previous: Tensor,
    starts: Tensor,
    gates: Tensor,
    weight_hh: Tensor,
    grad_state: Tensor,
    grad_gates: Tensor,
) -> None:
    """As :func:`scan_loops.backward`."""
    weight = weight_hh.unflatten(1, (-1, 16)).transpose(0, 1)
    native.call(
        "scan_kernel",
        "backward",
        grad.shape,
        (grad, previous, starts, gates, weight, grad_state, grad_gates),
    )
