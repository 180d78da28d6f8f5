"""Calling the scan's C++ loops."""

import torch
from torch import Tensor

from trl_explore.modules._kernels import cpp
from trl_explore.modules._kernels.cpp import Array


def serves(state: Tensor) -> bool:
    """Whether the kernel can take a scan with this ``[..., H]`` state."""
    fits = state.is_cpu and state.dtype == torch.float32 and state.shape[-1] % 16 == 0
    return fits and cpp.library("gru") is not None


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
    """As :func:`gru_torch.forward`."""
    (rows, steps, size), width = states.shape, inputs.shape[-1]
    cpp.call(
        "gru",
        "forward",
        (rows, steps, size, width),
        inputs=Array(inputs, (rows, steps, width)),
        state=Array(state, (rows, size)),
        starts=Array(starts, (rows, steps), torch.bool),
        weight_ih=Array(weight_ih, (3 * size, width)),
        weight_hh=Array(weight_hh, (3 * size, size)),
        bias_ih=Array(bias_ih, (3 * size,)),
        bias_hh=Array(bias_hh, (3 * size,)),
        states=Array(states, (rows, steps, size)),
        gates=Array(gates, (rows, steps, 4 * size if gates.numel() else 0)),
    )


def backward(
    grad: Tensor,
    previous: Tensor,
    starts: Tensor,
    gates: Tensor,
    weight_hh: Tensor,
    grad_state: Tensor,
    grad_gates: Tensor,
) -> None:
    """As :func:`gru_torch.backward`."""
    rows, steps, size = grad.shape
    weight = weight_hh.unflatten(1, (-1, 16)).transpose(0, 1)
    cpp.call(
        "gru",
        "backward",
        (rows, steps, size),
        grad=Array(grad, (rows, steps, size)),
        previous=Array(previous, (rows, steps, size)),
        starts=Array(starts, (rows, steps), torch.bool),
        gates=Array(gates, (rows, steps, 4 * size)),
        weight_hh=Array(weight, (size // 16, 3 * size, 16)),
        grad_state=Array(grad_state, (rows, size)),
        grad_gates=Array(grad_gates, (rows, steps, 4 * size)),
    )
