"""Triton kernels for a tanh network's Runge-Kutta steps, called as ``runge_kutta_torch`` is."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trl_explore.modules._kernels.runge_kutta_torch import TABLEAUS, square_tableau
from trl_explore.modules._kernels.triton_parts import (
    block_of,
    load_matrix,
    load_vector,
    store_matrix,
    store_vector,
    tanh,
    times,
    transpose_times,
    warps_for,
)

_MOST_STAGES = tl.constexpr(8)


@triton.jit
def _load_layer(
    place: tl.tensor, out: tl.constexpr, before: tl.constexpr, block: tl.constexpr
) -> tl.tuple:
    matrix = load_matrix(place, out, before, block, block)
    return matrix, load_vector(place + out * before, out, block)


@triton.jit
def _load_field(
    weights: tl.tensor, size: tl.constexpr, hidden: tl.constexpr, block: tl.constexpr
) -> tl.tuple:
    second = weights + hidden * (size + 1)
    return (
        _load_layer(weights, hidden, size, block),
        _load_layer(second, hidden, hidden, block),
        _load_layer(second + hidden * (hidden + 1), size, hidden, block),
    )


@triton.jit
def _hidden_layers(field: tl.tuple, point: tl.tensor) -> tl.tuple:
    first = tanh(times(field[0][0], point) + field[0][1])
    return first, tanh(times(field[1][0], first) + field[1][1])


@triton.jit
def _with_row(matrix: tl.tensor, row: tl.tensor, vector: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, _MOST_STAGES)[:, None] == row, vector[None, :], matrix)


@triton.jit
def _step(
    field: tl.tuple,
    state: tl.tensor,
    length: tl.tensor,
    tableau: tl.tensor,
    points: tl.tensor,
    size: tl.constexpr,
    stages: tl.constexpr,
    keeps_points: tl.constexpr,
) -> tl.tensor:
    slopes, point = tl.zeros([_MOST_STAGES, state.shape[0]], tl.float32), state
    for stage in range(stages):
        if keeps_points:
            store_vector(points + stage * size, point, size)
        slope = times(field[2][0], _hidden_layers(field, point)[1]) + field[2][1]
        slopes = _with_row(slopes, stage, slope)
        shares = load_vector(tableau + (stage + 1) * stages, stages, _MOST_STAGES)
        point = state + length * transpose_times(slopes, shares)
    return point


@triton.jit
def forward_kernel(
    start: tl.tensor,
    step_sizes: tl.tensor,
    weights: tl.tensor,
    tableau: tl.tensor,
    end: tl.tensor,
    steps: tl.tensor,
    size: tl.constexpr,
    hidden: tl.constexpr,
    stages: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, field = tl.program_id(0).to(tl.int64), _load_field(weights, size, hidden, block)
    state = load_vector(start + row * size, size, block)
    for step in range(steps):
        length = tl.load(step_sizes + step * tl.num_programs(0) + row)
        state = _step(field, state, length, tableau, end, size, stages, False)
    store_vector(end + row * size, state, size)


@triton.jit
def _added(layer: tl.tuple, error: tl.tensor, inputs: tl.tensor) -> tl.tuple:
    return layer[0] + error[:, None] * inputs[None, :], layer[1] + error


@triton.jit
def _store_layer(
    place: tl.tensor, layer: tl.tuple, out: tl.constexpr, before: tl.constexpr
) -> None:
    store_matrix(place, layer[0], out, before)
    store_vector(place + out * before, layer[1], out)


@triton.jit
def backward_kernel(
    grad: tl.tensor,
    start: tl.tensor,
    step_sizes: tl.tensor,
    weights: tl.tensor,
    tableau: tl.tensor,
    points: tl.tensor,
    grad_start: tl.tensor,
    grad_weights: tl.tensor,
    steps: tl.tensor,
    size: tl.constexpr,
    hidden: tl.constexpr,
    stages: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Take the steps again, keeping each stage's point, and then go back over them."""
    row, field = tl.program_id(0).to(tl.int64), _load_field(weights, size, hidden, block)
    state = load_vector(start + row * size, size, block)
    points += row * steps * stages * size
    for step in range(steps):
        length = tl.load(step_sizes + step * tl.num_programs(0) + row)
        state = _step(
            field, state, length, tableau, points + step * stages * size, size, stages, True
        )
    tl.debug_barrier()  # Other threads read the points than those that wrote them.

    zeros = tl.zeros([block, block], tl.float32), tl.zeros([block], tl.float32)
    of_first, of_second, of_third = zeros, zeros, zeros
    carried, later = load_vector(grad + row * size, size, block), tl.arange(0, _MOST_STAGES)
    for steps_back in range(steps):
        step = steps - 1 - steps_back
        length = tl.load(step_sizes + step * tl.num_programs(0) + row)
        # As in the tableau, the row after the last stage's is for the step's end.
        of_points = _with_row(tl.zeros([_MOST_STAGES, block], tl.float32), stages, carried)
        for stages_back in range(stages):
            stage = stages - 1 - stages_back
            point = load_vector(points + (step * stages + stage) * size, size, block)
            first, second = _hidden_layers(field, point)
            shares = tl.load(tableau + later * stages + stage, later <= stages, 0.0)
            error = length * transpose_times(of_points, shares)
            of_third = _added(of_third, error, second)
            error = transpose_times(field[2][0], error) * (1 - second * second)
            of_second = _added(of_second, error, first)
            error = transpose_times(field[1][0], error) * (1 - first * first)
            of_first = _added(of_first, error, point)
            of_points = _with_row(of_points, stage, transpose_times(field[0][0], error))
        carried = tl.sum(of_points, 0)
    store_vector(grad_start + row * size, carried, size)
    own = grad_weights + row * (hidden * (2 * size + hidden + 2) + size)
    _store_layer(own, of_first, hidden, size)
    _store_layer(own + hidden * (size + 1), of_second, hidden, hidden)
    _store_layer(own + hidden * (size + hidden + 2), of_third, size, hidden)


def settings(size: int, hidden: int, method: str) -> dict[str, Any]:
    block, stages = block_of(max(size, hidden)), len(TABLEAUS[method]) - 1
    warps = warps_for(6 * block * block)
    return {"size": size, "hidden": hidden, "stages": stages, "block": block, "num_warps": warps}


@functools.cache
def _tableau(method: str, device: torch.device) -> Tensor:
    return square_tableau(method).to(device)


def forward(start: Tensor, step_sizes: Tensor, weights: Tensor, hidden: int, method: str) -> Tensor:
    (rows, size), end = start.shape, start.new_empty(start.shape)
    given = (x.contiguous() for x in (start, step_sizes, weights, _tableau(method, start.device)))
    with torch.cuda.device_of(start):
        forward_kernel[rows,](*given, end, len(step_sizes), **settings(size, hidden, method))
    return end


def backward(
    grad: Tensor, start: Tensor, step_sizes: Tensor, weights: Tensor, hidden: int, method: str
) -> tuple[Tensor, Tensor]:
    (rows, size), steps = start.shape, len(step_sizes)
    options = settings(size, hidden, method)
    given = (grad, start, step_sizes, weights, _tableau(method, start.device))
    points = start.new_empty(rows, steps, options["stages"], size)
    grad_start, shares = start.new_empty(rows, size), start.new_empty(rows, len(weights))
    with torch.cuda.device_of(start):
        backward_kernel[rows,](
            *(x.contiguous() for x in given), points, grad_start, shares, steps, **options
        )
    return grad_start, shares.sum(0)
