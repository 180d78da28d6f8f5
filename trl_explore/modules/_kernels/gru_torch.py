"""The scan's two loops in plain torch, for any device and dtype.

Only what is truly sequential is inside them: one matrix product a step, in each direction.
``gates`` is ``[B, T, 4 H]``: the reset gate, the update gate, the state's share of the candidate,
and the candidate. ``grad_gates`` holds the same four's gradients, before any sigmoid or tanh.
"""

import torch
from torch import Tensor, nn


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
    """Fill ``states``, and ``gates`` unless it is empty."""
    size = state.shape[-1]
    from_inputs = nn.functional.linear(inputs.transpose(0, 1).contiguous(), weight_ih, bias_ih)
    # The input's share of the candidate stays apart, since the reset gate skips it.
    candidates = from_inputs[..., 2 * size :].clone()
    from_inputs[..., 2 * size :] = 0
    sums = from_inputs.add_(bias_hh)
    keep, weight = (~starts).T.unsqueeze(-1).to(state.dtype), weight_hh.T
    parts = (keep, sums, sums[..., : 2 * size], *sums.split(size, -1), candidates)
    for out, kept, total, both, reset, update, recalled, candidate in zip(
        states.unbind(1), *parts, strict=True
    ):
        state = state * kept
        total.addmm_(state, weight)
        both.sigmoid_()
        candidate.addcmul_(reset, recalled).tanh_()
        state = torch.lerp(candidate, state, update, out=out)
    if gates.numel():
        torch.cat([sums.transpose(0, 1), candidates.transpose(0, 1)], dim=-1, out=gates)


def backward(
    grad: Tensor,
    previous: Tensor,
    starts: Tensor,
    gates: Tensor,
    weight_hh: Tensor,
    grad_state: Tensor,
    grad_gates: Tensor,
) -> None:
    """Fill ``grad_gates``, and ``grad_state``, which arrives as zeros."""
    size = grad.shape[-1]
    reset, update, recalled, candidate = gates.split(size, -1)
    # The local derivatives of each new state, for all steps at once.
    by_candidate = (1 - update) * (1 - candidate * candidate)
    by_recalled = by_candidate * reset
    by_reset = by_recalled * recalled * (1 - reset)
    by_update = (previous - candidate) * update * (1 - update)
    torch.cat([by_reset, by_update, by_recalled, by_candidate], dim=-1, out=grad_gates)

    keep = (~starts).unsqueeze(-1).to(grad.dtype)
    parts = (grad, keep, update, grad_gates.unflatten(-1, (4, size)), grad_gates[..., : 3 * size])
    steps = list(zip(*(part.unbind(1) for part in parts), strict=True))
    for given, kept, direct, slopes, through_gates in reversed(steps):
        slopes.mul_(grad_state.add_(given).unsqueeze(1))
        grad_state.mul_(direct).addmm_(through_gates, weight_hh).mul_(kept)
