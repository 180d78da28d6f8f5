"""A GRU that resets inside a sequence.

The loops over time, forward and backward, are registered as operators. Each is therefore a single
node of a compiled graph, however long the sequence. They run as a fused C++ or Triton kernel where
one can be built, and otherwise in plain torch.
"""

from typing import Any

import torch
from torch import Tensor, nn

from trl_explore.functional.masks import delay
from trl_explore.functional.ops import full_precision
from trl_explore.modules._kernels import gru_cpp, gru_torch, on_gpu

_WIDEST_ON_A_GPU = 128  # The kernel holds the recurrent weights in registers.


class ResetGRU(nn.GRUCell):
    """A GRU whose state returns to zero at each episode's start.

    It has the parameters and equations of ``torch.nn.GRUCell``, so weights move between the two.
    Calling it takes one step, and :meth:`scan` takes a whole sequence. The scan has first-order
    gradients only, and runs in the weights' precision under autocast.

    Example:
        >>> gru = ResetGRU(3, 8)
        >>> starts = torch.zeros(2, 5, dtype=torch.bool)
        >>> gru.scan(torch.randn(2, 5, 3), torch.zeros(2, 8), starts).shape
        torch.Size([2, 5, 8])
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:  # type: ignore[override]
        """Return the state after one step, for any leading dimensions."""
        cell = self._unfused_cell if state.is_cuda else super().forward
        rows = cell(inputs.reshape(-1, self.input_size), state.reshape(-1, self.hidden_size))
        return rows.view_as(state).to(state.dtype)

    def _unfused_cell(self, inputs: Tensor, state: Tensor) -> Tensor:
        """CUDA's fused cell has no shape rule, and so compiles for only one batch size."""
        given = nn.functional.linear(inputs, self.weight_ih, self.bias_ih).chunk(3, 1)
        held = nn.functional.linear(state, self.weight_hh, self.bias_hh).chunk(3, 1)
        reset, update = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
        candidate = (given[2] + reset * held[2]).tanh()
        return candidate + update * (state - candidate)

    def scan(self, inputs: Tensor, state: Tensor, starts: Tensor) -> Tensor:
        """Return the state after every step, ``[B, T, H]``.

        Args:
            inputs: ``[B, T, input_size]``.
            state: ``[B, H]``, the state before the first step.
            starts: ``[B, T]``, the steps that begin from a zero state.
        """
        expected = ((*starts.shape, self.input_size), (len(starts), self.hidden_size))
        if starts.ndim != 2 or (inputs.shape, state.shape) != expected or not starts.numel():
            raise ValueError(
                f"Expected inputs [B, T, {self.input_size}], state [B, {self.hidden_size}] and "
                f"starts [B, T], got {list(inputs.shape)}, {list(state.shape)} and "
                f"{list(starts.shape)}."
            )
        weights = (self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        inputs, state = inputs.to(self.weight_hh.dtype), state.to(self.weight_hh.dtype)
        with full_precision(inputs.device):
            return _scan(inputs, state, starts.bool(), *weights, torch.is_grad_enabled())[0]


def _loops(state: Tensor) -> Any:
    if on_gpu.serves(state) and state.shape[-1] <= _WIDEST_ON_A_GPU:
        return on_gpu.checked("gru_triton", gru_torch, _trial, state.device, state.shape[-1])
    return gru_cpp if gru_cpp.serves(state) else gru_torch


def _trial(loops: Any, device: torch.device, size: int) -> list[Tensor]:
    """Run both of ``loops`` on a small fixed problem, with a reset in it."""
    shapes = ((2, 3, size), (2, 3, 4), (2, size), (3 * size, 4), (3 * size, size), (2, 3 * size))
    grad, inputs, state, weight_ih, weight_hh, biases = on_gpu.examples(device, *shapes)
    starts, weight_hh = torch.arange(6, device=device).view(2, 3) == 1, weight_hh / size**0.5
    arguments = (inputs, state, starts, weight_ih, weight_hh, *biases)
    states, gates = _scan_outputs(*arguments, True)
    without_gates, gradients = _scan_outputs(*arguments, False), _scan_backward_outputs(grad)
    loops.forward(*arguments, states, gates)
    loops.forward(*arguments, *without_gates)
    loops.backward(grad, delay(states, state), starts, gates, weight_hh, *gradients)
    return [states, gates, without_gates[0], *gradients]


@torch.library.custom_op("trl_explore::gru_scan", mutates_args=())
def _scan(
    inputs: Tensor,
    state: Tensor,
    starts: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
    keep_gates: bool,
) -> tuple[Tensor, Tensor]:
    """Return the states, and if asked, the gates that the backward pass needs."""
    arguments = (inputs, state, starts, weight_ih, weight_hh, bias_ih, bias_hh)
    if any(argument.device != state.device for argument in arguments):
        raise ValueError("The scan's inputs, state, starts and weights must share one device.")
    outputs = _scan_outputs(*arguments, keep_gates)
    _loops(state).forward(*arguments, *outputs)
    return outputs


@_scan.register_fake
def _scan_outputs(inputs: Tensor, state: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    rows, steps, size, keep_gates = *inputs.shape[:2], state.shape[-1], others[-1]
    gates = state.new_empty(rows, steps, 4 * size if keep_gates else 0)
    return state.new_empty(rows, steps, size), gates


@torch.library.custom_op("trl_explore::gru_scan_backward", mutates_args=())
def _scan_backward(
    grad: Tensor, previous: Tensor, starts: Tensor, gates: Tensor, weight_hh: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the start state and of the gates."""
    outputs = _scan_backward_outputs(grad)
    _loops(grad).backward(grad, previous, starts, gates, weight_hh, *outputs)
    return outputs


@_scan_backward.register_fake
def _scan_backward_outputs(grad: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    rows, steps, size = grad.shape
    return grad.new_zeros(rows, size), grad.new_empty(rows, steps, 4 * size)


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    """With the gates' gradients known for all steps, each weight's is one matrix product."""
    inputs, state, starts, weight_ih, weight_hh, states, gates = ctx.saved_tensors
    size = state.shape[-1]
    previous = delay(states, state) * (~starts).unsqueeze(-1).to(states.dtype)
    grad_state, grad_gates = _scan_backward(grad, previous, starts, gates, weight_hh)

    grad_gates, rows = grad_gates.flatten(0, 1), inputs.flatten(0, 1)
    grad_both, grad_candidate = grad_gates[:, : 2 * size], grad_gates[:, 3 * size :]
    grad_inputs = torch.addmm(
        grad_both @ weight_ih[: 2 * size], grad_candidate, weight_ih[2 * size :]
    )
    # BLAS sums down columns faster than Inductor does.
    grad_biases = (rows.new_ones(1, len(rows)) @ grad_gates)[0]
    return (
        grad_inputs.view(inputs.shape),
        grad_state,
        None,
        torch.cat([grad_both.T @ rows, grad_candidate.T @ rows]),
        grad_gates[:, : 3 * size].T @ previous.flatten(0, 1),
        torch.cat([grad_biases[: 2 * size], grad_biases[3 * size :]]),
        grad_biases[: 3 * size],
        None,
    )


_scan.register_autograd(_gradients, setup_context=_save_for_backward)


def _refuse_second_derivative(*_: Any) -> None:
    raise NotImplementedError(
        "ResetGRU.scan has no second derivative. Call the GRU one step at a time to get one."
    )


_scan_backward.register_autograd(_refuse_second_derivative)
