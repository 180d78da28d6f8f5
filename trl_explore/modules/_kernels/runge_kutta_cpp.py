"""Calling the Runge-Kutta steps' C++ loops, with the arguments of ``runge_kutta_torch``."""

import math

import torch
from torch import Tensor

from trl_explore.modules._kernels import cpp
from trl_explore.modules._kernels.cpp import Array
from trl_explore.modules._kernels.runge_kutta_torch import TABLEAUS, count_weights, square_tableau


def serves(state: Tensor) -> bool:
    is_usual = state.is_cpu and state.dtype == torch.float32
    return is_usual and cpp.library("runge_kutta") is not None


def _kernel_inputs(
    start: Tensor, step_sizes: Tensor, weights: Tensor, hidden: int, method: str
) -> tuple[tuple[int, ...], dict[str, Array]]:
    """Return the sizes and the arrays that both of the kernel's passes take."""
    (rows, size), steps, stages = start.shape, len(step_sizes), len(TABLEAUS[method]) - 1
    return (rows, size, hidden, steps, stages), {
        "start": Array(start, (rows, size)),
        "step_sizes": Array(step_sizes, (steps, rows)),
        "weights": Array(weights, (count_weights(size, hidden),)),
        "tableau": Array(square_tableau(method), (stages + 1, stages)),
    }


def forward(start: Tensor, step_sizes: Tensor, weights: Tensor, hidden: int, method: str) -> Tensor:
    end = start.new_empty(start.shape)
    sizes, inputs = _kernel_inputs(start, step_sizes, weights, hidden, method)
    cpp.call("runge_kutta", "forward", sizes, **inputs, end=Array(end, start.shape))
    return end


def backward(
    grad: Tensor, start: Tensor, step_sizes: Tensor, weights: Tensor, hidden: int, method: str
) -> tuple[Tensor, Tensor]:
    grad_start = start.new_empty(start.shape)
    shares = weights.new_zeros(math.ceil(len(start) / 8), len(weights))
    sizes, inputs = _kernel_inputs(start, step_sizes, weights, hidden, method)
    outputs = {"grad_start": Array(grad_start, start.shape), "shares": Array(shares, shares.shape)}
    cpp.call("runge_kutta", "backward", sizes, grad=Array(grad, start.shape), **inputs, **outputs)
    return grad_start, shares.sum(0)
