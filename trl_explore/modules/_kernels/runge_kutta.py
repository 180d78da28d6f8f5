"""Runge-Kutta steps of a tanh network, as one operator with a hand-written backward pass.

A whole gap is then a single node of a graph. On a CPU the loops run as a fused C++ kernel where
one can be built, and otherwise in plain torch.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from trl_explore.modules._kernels import cpp
from trl_explore.modules._kernels.cpp import Array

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


def _has_kernel(state: Tensor) -> bool:
    is_usual = state.is_cpu and state.dtype == torch.float32
    return is_usual and cpp.library("runge_kutta") is not None


@functools.cache
def _square(method: str) -> Tensor:
    rows = TABLEAUS[method]
    return torch.tensor(
        [[*row, *[0] * (len(rows) - 1 - len(row))] for row in rows],
        dtype=torch.float32,
        device="cpu",
    )


def _kernel_inputs(
    start: Tensor, step_sizes: Tensor, weights: Tensor, hidden: int, method: str
) -> tuple[tuple[int, ...], dict[str, Array]]:
    """Return the sizes and the arrays that both of the kernel's passes take."""
    (rows, size), steps, stages = start.shape, len(step_sizes), len(TABLEAUS[method]) - 1
    return (rows, size, hidden, steps, stages), {
        "start": Array(start, (rows, size)),
        "step_sizes": Array(step_sizes, (steps, rows)),
        "weights": Array(weights, (count_weights(size, hidden),)),
        "tableau": Array(_square(method), (stages + 1, stages)),
    }


def _forward(
    start: Tensor, step_sizes: Tensor, weights: Tensor, hidden: int, method: str
) -> Tensor:
    if not _has_kernel(start):
        layers = layers_of(weights, start.shape[1], hidden)
        return take_steps(lambda x: activations(layers, x)[-1], start, step_sizes, method)
    end = start.new_empty(start.shape)
    sizes, inputs = _kernel_inputs(start, step_sizes, weights, hidden, method)
    cpp.call("runge_kutta", "forward", sizes, **inputs, end=Array(end, start.shape))
    return end


def _backward(
    grad: Tensor, start: Tensor, step_sizes: Tensor, weights: Tensor, hidden: int, method: str
) -> tuple[Tensor, Tensor]:
    """Take the steps again, and return the gradients of ``start`` and of ``weights``."""
    if not _has_kernel(start):
        return _backward_in_torch(grad, start, step_sizes, weights, hidden, method)
    grad_start = start.new_empty(start.shape)
    shares = weights.new_zeros(math.ceil(len(start) / 8), len(weights))
    sizes, inputs = _kernel_inputs(start, step_sizes, weights, hidden, method)
    outputs = {"grad_start": Array(grad_start, start.shape), "shares": Array(shares, shares.shape)}
    cpp.call("runge_kutta", "backward", sizes, grad=Array(grad, start.shape), **inputs, **outputs)
    return grad_start, shares.sum(0)


def _backward_in_torch(
    grad: Tensor, start: Tensor, step_sizes: Tensor, weights: Tensor, hidden: int, method: str
) -> tuple[Tensor, Tensor]:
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


# Defined at this level since `custom_op`'s checks would cost more than a small gap's arithmetic.
_library = torch.library.Library("trl_explore", "FRAGMENT")
_ARGUMENTS = "Tensor start, Tensor step_sizes, Tensor weights, int hidden, str method"
_library.define(f"flow({_ARGUMENTS}) -> Tensor")
_library.define(f"flow_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor)")
_library.impl("flow", _forward, "CompositeExplicitAutograd")
_library.impl("flow_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("trl_explore::flow", lambda start, *_: start.new_empty(start.shape))
torch.library.register_fake(
    "trl_explore::flow_backward",
    lambda _, start, sizes, weights, *__: (start.new_empty(start.shape), torch.empty_like(weights)),
)


class TanhSteps(torch.autograd.Function):
    """``apply(start, step_sizes, weights, hidden, method, end)``: first-order gradients only.

    Given ``end``, the result of these same steps, the forward pass has nothing to do.
    """

    @staticmethod
    def forward(
        ctx: Any,
        start: Tensor,
        step_sizes: Tensor,
        weights: Tensor,
        hidden: int,
        method: str,
        end: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(start, step_sizes, weights)
        ctx.options = (hidden, method)
        if end is not None:
            return end.clone()
        return torch.ops.trl_explore.flow.default(start, step_sizes, weights, hidden, method)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backward: Callable = torch.ops.trl_explore.flow_backward.default
        if torch.is_grad_enabled():  # As it is under `create_graph=True`.
            backward = _FirstDerivative.apply
        grad_start, grad_weights = backward(grad, *ctx.saved_tensors, *ctx.options)
        return grad_start, None, grad_weights, None, None, None


class _FirstDerivative(torch.autograd.Function):
    """The backward pass, as a node that fails if it is differentiated in its turn."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        return torch.ops.trl_explore.flow_backward.default(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise NotImplementedError(
            "The fused flow of a TanhField has no second derivative. To get one, give Flow the "
            "field as a plain function: Flow(lambda z: field(z))."
        )
