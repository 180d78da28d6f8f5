"""Runge-Kutta steps in plain torch: of any field, and of a tanh network with their gradient."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

# Row s weights the earlier slopes to give stage s's point, and the last row gives the step's end.
TABLEAUS = {
    "rk4": ((), (1 / 2,), (0, 1 / 2), (0, 0, 1), (1 / 6, 1 / 3, 1 / 3, 1 / 6)),
    "dopri5": (
        (),
        (1 / 5,),
        (3 / 40, 9 / 40),
        (44 / 45, -56 / 15, 32 / 9),
        (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
        (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
        (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
    ),
}


def count_weights(size: int, hidden: int) -> int:
    return hidden * (2 * size + hidden + 2) + size


def layers_of(weights: Tensor, size: int, hidden: int) -> list[tuple[Tensor, Tensor]]:
    """View a flat vector as the matrix and bias of each of three layers."""
    shapes = ((hidden, size), (hidden, hidden), (size, hidden))
    parts = weights.split([n for out, before in shapes for n in (out * before, out)])
    return [(parts[2 * i].view(shape), parts[2 * i + 1]) for i, shape in enumerate(shapes)]


def activations(layers: list[tuple[Tensor, Tensor]], state: Tensor) -> list[Tensor]:
    """Return each layer's input, and then the slope."""
    first = linear(state, *layers[0]).tanh()
    second = linear(first, *layers[1]).tanh()
    return [state, first, second, linear(second, *layers[2])]


def take_steps(
    field: Callable[[Tensor], Tensor], state: Tensor, step_sizes: Tensor, method: str
) -> Tensor:
    """Follow any field from ``[N, D]`` states, through ``[steps, N]`` step sizes."""
    *stages, last = TABLEAUS[method]
    for size in step_sizes.unsqueeze(-1):
        slopes: list[Tensor] = []
        for row in stages:
            slopes.append(field(_moved(state, size, row, slopes)))
        state = _moved(state, size, last, slopes)
    return state


def _moved(state: Tensor, size: Tensor, row: tuple, slopes: list[Tensor]) -> Tensor:
    for share, slope in zip(row, slopes, strict=True):
        state = torch.addcmul(state, size, slope, value=share) if share else state
    return state


@functools.cache
def square_tableau(method: str) -> Tensor:
    rows = TABLEAUS[method]
    return torch.tensor(
        [[*row, *[0] * (len(rows) - 1 - len(row))] for row in rows],
        dtype=torch.float32,
        device="cpu",
    )


def forward(start: Tensor, step_sizes: Tensor, weights: Tensor, hidden: int, method: str) -> Tensor:
    layers = layers_of(weights, start.shape[1], hidden)
    return take_steps(lambda x: activations(layers, x)[-1], start, step_sizes, method)


def backward(
    grad: Tensor, start: Tensor, step_sizes: Tensor, weights: Tensor, hidden: int, method: str
) -> tuple[Tensor, Tensor]:
    """Take the steps again, and return the gradients of ``start`` and of ``weights``."""
    rows, kept, grad_weights = TABLEAUS[method], [], torch.zeros_like(weights)
    layers, grad_layers = (layers_of(x, start.shape[1], hidden) for x in (weights, grad_weights))

    def field(state: Tensor) -> Tensor:
        *inputs, slope = activations(layers, state)
        kept.append(inputs)
        return slope

    take_steps(field, start, step_sizes, method)
    for size in step_sizes.unsqueeze(-1).flip(0):
        of_points = [grad]  # From the step's end back to its first stage.
        for stage in reversed(range(len(rows) - 1)):
            shares = tuple(row[stage] for row in rows[:stage:-1])
            error, inputs = _moved(torch.zeros_like(grad), size, shares, of_points), kept.pop()
            for layer in (2, 1, 0):
                grad_layers[layer][0].addmm_(error.T, inputs[layer])
                grad_layers[layer][1].add_(error.sum(0))
                error = error @ layers[layer][0]
                error = error * (1 - inputs[layer].square()) if layer else error
            of_points.append(error)
        grad = torch.stack(of_points).sum(0)
    return grad, grad_weights
