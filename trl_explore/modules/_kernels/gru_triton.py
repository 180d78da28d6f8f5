"""The scan's two loops as Triton kernels, with the arguments of ``gru_torch``."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from trl_explore.modules._kernels.triton_parts import (
    block_of,
    load_matrix,
    load_vector,
    store_vector,
    tanh,
    times,
    transpose_times,
    warps_for,
)


@triton.jit
def forward_kernel(
    from_inputs: tl.tensor,
    first: tl.tensor,
    starts: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    gates: tl.tensor,
    steps: tl.tensor,
    size: tl.constexpr,
    block: tl.constexpr,
    keeps_gates: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    to_reset = load_matrix(weight, size, size, block, block)
    to_update = load_matrix(weight + size * size, size, size, block, block)
    to_recalled = load_matrix(weight + 2 * size * size, size, size, block, block)
    state = load_vector(first + row * size, size, block)
    for time in range(steps):
        step = row * steps + time
        given = from_inputs + step * 3 * size
        state = tl.where(tl.load(starts + step) != 0, 0.0, state)
        reset = times(to_reset, state) + load_vector(bias, size, block)
        reset = tl.sigmoid(reset + load_vector(given, size, block))
        update = times(to_update, state) + load_vector(bias + size, size, block)
        update = tl.sigmoid(update + load_vector(given + size, size, block))
        recalled = times(to_recalled, state) + load_vector(bias + 2 * size, size, block)
        candidate = tanh(reset * recalled + load_vector(given + 2 * size, size, block))
        state = candidate + update * (state - candidate)
        store_vector(states + step * size, state, size)
        if keeps_gates:
            kept = gates + step * 4 * size
            store_vector(kept, reset, size)
            store_vector(kept + size, update, size)
            store_vector(kept + 2 * size, recalled, size)
            store_vector(kept + 3 * size, candidate, size)


@triton.jit
def backward_kernel(
    grad: tl.tensor,
    previous: tl.tensor,
    starts: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    grad_state: tl.tensor,
    grad_gates: tl.tensor,
    steps: tl.tensor,
    size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    to_reset = load_matrix(weight, size, size, block, block)
    to_update = load_matrix(weight + size * size, size, size, block, block)
    to_recalled = load_matrix(weight + 2 * size * size, size, size, block, block)
    carried = tl.zeros([block], tl.float32)
    for back in range(steps):
        step = (row + 1) * steps - 1 - back
        kept, out = gates + step * 4 * size, grad_gates + step * 4 * size
        reset, update = load_vector(kept, size, block), load_vector(kept + size, size, block)
        recalled = load_vector(kept + 2 * size, size, block)
        candidate = load_vector(kept + 3 * size, size, block)
        before = load_vector(previous + step * size, size, block)
        carried += load_vector(grad + step * size, size, block)
        by_candidate = carried * (1 - update) * (1 - candidate * candidate)
        by_recalled = by_candidate * reset
        by_reset = by_recalled * recalled * (1 - reset)
        by_update = carried * (before - candidate) * update * (1 - update)
        store_vector(out, by_reset, size)
        store_vector(out + size, by_update, size)
        store_vector(out + 2 * size, by_recalled, size)
        store_vector(out + 3 * size, by_candidate, size)
        carried = carried * update + transpose_times(to_reset, by_reset)
        carried += transpose_times(to_update, by_update) + transpose_times(to_recalled, by_recalled)
        carried = tl.where(tl.load(starts + step) != 0, 0.0, carried)
    store_vector(grad_state + row * size, carried, size)


def settings(size: int) -> dict[str, Any]:
    block = block_of(size)
    return {"size": size, "block": block, "num_warps": warps_for(3 * block * block)}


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
    (rows, steps, size), keeps_gates = states.shape, bool(gates.numel())
    given = (nn.functional.linear(inputs, weight_ih, bias_ih), state, starts, weight_hh, bias_hh)
    outputs = (states, gates if keeps_gates else states)  # An empty tensor has no address.
    with torch.cuda.device_of(states):
        forward_kernel[rows,](
            *(x.contiguous() for x in given),
            *outputs,
            steps,
            keeps_gates=keeps_gates,
            **settings(size),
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
    rows, steps, size = grad.shape
    given = (x.contiguous() for x in (grad, previous, starts, gates, weight_hh))
    with torch.cuda.device_of(grad):
        backward_kernel[rows,](*given, grad_state, grad_gates, steps, **settings(size))
