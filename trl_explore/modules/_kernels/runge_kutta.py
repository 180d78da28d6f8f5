"""Runge-Kutta steps of a tanh network, as one operator with a hand-written backward pass.

A whole gap is then a single node of a graph. Its loops run as a fused C++ or Triton kernel where
one can be built, and otherwise in plain torch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trl_explore.modules._kernels import on_gpu, runge_kutta_cpp, runge_kutta_torch

_WIDEST_ON_A_GPU = 64  # The kernel holds the weights and their gradients in registers.


def _loops(start: Tensor, hidden: int, method: str) -> Any:
    if on_gpu.serves(start) and max(start.shape[1], hidden) <= _WIDEST_ON_A_GPU:
        sizes = (start.shape[1], hidden, method)
        return on_gpu.checked("runge_kutta_triton", runge_kutta_torch, _trial, start.device, *sizes)
    return runge_kutta_cpp if runge_kutta_cpp.serves(start) else runge_kutta_torch


def _trial(loops: Any, device: torch.device, size: int, hidden: int, method: str) -> list[Tensor]:
    """Run both of ``loops`` on a small fixed problem."""
    shapes = ((3, size), (3, size), (2, 3), (runge_kutta_torch.count_weights(size, hidden),))
    grad, start, step_sizes, weights = on_gpu.examples(device, *shapes)
    arguments = (start, step_sizes.abs(), weights / hidden**0.5, hidden, method)
    return [loops.forward(*arguments), *loops.backward(grad, *arguments)]


def _forward(start: Tensor, *others: Any) -> Tensor:
    return _loops(start, *others[-2:]).forward(start, *others)


def _backward(grad: Tensor, start: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return _loops(start, *others[-2:]).backward(grad, start, *others)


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
