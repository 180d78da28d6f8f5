"""A GRU that resets inside a sequence.

Only what is truly sequential runs in a loop: one matrix product a step, in each direction. The two
loops are registered as operators, so each is a single node of a compiled graph, however long the
sequence. The rest of the backward pass is written for all steps at once, and the compiler fuses it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from trl_explore.functional.precision import full_precision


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
        rows = super().forward(
            inputs.reshape(-1, self.input_size), state.reshape(-1, self.hidden_size)
        )
        return rows.view_as(state).to(state.dtype)

    def scan(self, inputs: Tensor, state: Tensor, starts: Tensor) -> Tensor:
        """Return the state after every step, ``[B, T, H]``.

        Args:
            inputs: ``[B, T, input_size]``.
            state: ``[B, H]``, the state before the first step.
            starts: ``[B, T]``, the steps that begin from a zero state.
        """
        if inputs.shape[:2] != starts.shape or state.shape != (len(inputs), self.hidden_size):
            raise ValueError(
                f"Expected inputs [B, T, {self.input_size}], state [B, {self.hidden_size}] and "
                f"starts [B, T], got {list(inputs.shape)}, {list(state.shape)} and "
                f"{list(starts.shape)}."
            )
        dtype = self.weight_hh.dtype
        with full_precision(inputs.device):
            states, _, _ = _gru_scan(
                inputs.transpose(0, 1).to(dtype).contiguous(),
                state.to(dtype),
                (~starts).T.unsqueeze(-1).to(dtype).contiguous(),
                self.weight_ih,
                self.weight_hh,
                self.bias_ih,
                self.bias_hh,
            )
        return states.transpose(0, 1)


def _row_groups(rows: Tensor) -> int:
    """BLAS keeps one small product on one core, but spreads a batch of two over two."""
    return 2 if rows.is_cpu and len(rows) % 2 == 0 and torch.get_num_threads() > 1 else 1


def _per_step(sequence: Tensor, groups: int) -> tuple[Tensor, ...]:
    """Cut ``[T, B, ...]`` into T views of ``[groups, B / groups, ...]``."""
    return sequence.unflatten(1, (groups, -1)).unbind()


@torch.library.custom_op("trl_explore::gru_scan", mutates_args=())
def _gru_scan(
    inputs: Tensor,
    state: Tensor,
    keep: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run over time-major inputs. Return the states, and the gates and candidates for backward.

    ``gates`` holds the reset gate, the update gate, and the state's share of the candidate.
    """
    size = state.shape[-1]
    # The input's share of the candidate stays out of `gates`, since the reset gate skips it.
    gate_weight = nn.functional.pad(weight_ih[: 2 * size], (0, 0, 0, size))
    gate_bias = nn.functional.pad(bias_ih[: 2 * size], (0, size)) + bias_hh
    # A column of ones adds the biases inside the products, which saves a pass over each result.
    inputs = nn.functional.pad(inputs, (0, 1), value=1.0)
    gates = inputs @ torch.column_stack([gate_weight, gate_bias]).T
    candidates = inputs @ torch.column_stack([weight_ih, bias_ih])[2 * size :].T
    states = torch.empty_like(candidates)

    groups = _row_groups(state)
    weight = weight_hh.T.contiguous().expand(groups, -1, -1)
    state = state.unflatten(0, (groups, -1))
    parts = (keep, gates, gates[..., : 2 * size], *gates.split(size, -1), candidates, states)
    for kept, gate, both, reset, update, recalled, candidate, out in zip(
        *(_per_step(part, groups) for part in parts), strict=True
    ):
        state = state * kept
        gate.baddbmm_(state, weight)
        both.sigmoid_()
        candidate.addcmul_(reset, recalled).tanh_()
        state = torch.lerp(candidate, state, update, out=out)
    return states, gates, candidates


@_gru_scan.register_fake
def _gru_scan_shapes(inputs: Tensor, state: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    steps, rows, size = len(inputs), *state.shape
    return (
        inputs.new_empty(steps, rows, size),
        inputs.new_empty(steps, rows, 3 * size),
        inputs.new_empty(steps, rows, size),
    )


@torch.library.custom_op("trl_explore::gru_scan_adjoint", mutates_args=())
def _gru_scan_adjoint(
    grad: Tensor, keep: Tensor, update: Tensor, slopes: Tensor, weight_hh: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the total gradient of each state from the start state on, and that of the gates.

    A state reaches the next directly, scaled by the update gate, and through the three gates, whose
    local derivatives are ``slopes`` (``[T, B, 3, H]``).
    """
    total, grad_gates = _gru_scan_adjoint_shapes(grad)
    total[0], total[1:] = 0, grad
    groups = _row_groups(grad[0])
    weight = weight_hh.expand(groups, -1, -1)
    per_gate = (total[1:].unsqueeze(2), slopes, grad_gates.view_as(slopes))
    parts = (total[:-1], total[1:], keep, update, grad_gates, *per_gate)
    steps = list(zip(*(_per_step(part, groups) for part in parts), strict=True))
    for earlier, later, kept, direct, gates, later_per_gate, slope, out in reversed(steps):
        torch.mul(slope, later_per_gate, out=out)
        earlier.addcmul_((later * direct).baddbmm_(gates, weight), kept)
    return total, grad_gates


@_gru_scan_adjoint.register_fake
def _gru_scan_adjoint_shapes(grad: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    steps, rows, size = grad.shape
    return grad.new_empty(steps + 1, rows, size), grad.new_empty(steps, rows, 3 * size)


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    inputs, state, keep, weight_ih, weight_hh, states, gates, candidate = ctx.saved_tensors
    size = state.shape[-1]
    reset, update, recalled = gates.split(size, -1)
    previous = torch.cat([state.unsqueeze(0), states[:-1]]) * keep

    # Derivatives of the new state by what enters the tanh and the two sigmoids.
    by_candidate = (1 - update) * (1 - candidate * candidate)
    by_recalled = by_candidate * reset
    by_reset = by_recalled * recalled * (1 - reset)
    by_update = (previous - candidate) * update * (1 - update)
    slopes = torch.stack([by_reset, by_update, by_recalled], dim=2)

    total, grad_gates = _gru_scan_adjoint(grad, keep, update, slopes, weight_hh)
    grad_gates = grad_gates.flatten(0, 1)
    grad_both = grad_gates[:, : 2 * size]
    grad_candidate = (by_candidate * total[1:]).flatten(0, 1)

    flat_inputs = inputs.flatten(0, 1)
    grad_inputs = torch.addmm(
        grad_both @ weight_ih[: 2 * size], grad_candidate, weight_ih[2 * size :]
    )
    ones = keep.new_ones(1, len(flat_inputs))  # BLAS sums down columns faster than Inductor.
    grad_bias_hh = (ones @ grad_gates)[0]
    return (
        grad_inputs.view_as(inputs),
        total[0],
        None,
        torch.cat([grad_both.T @ flat_inputs, grad_candidate.T @ flat_inputs]),
        grad_gates.T @ previous.flatten(0, 1),
        torch.cat([grad_bias_hh[: 2 * size], (ones @ grad_candidate)[0]]),
        grad_bias_hh,
    )


_gru_scan.register_autograd(_backward, setup_context=_save_for_backward)
