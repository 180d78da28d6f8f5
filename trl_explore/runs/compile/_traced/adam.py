"""Calling Adam's fused kernel. On a small network, ``Adam.step`` spends longer in reaching it."""

from typing import Any

import torch


@torch.no_grad()
def step_adam(group: dict[str, Any], weights: list, gradients: list, states: list[dict]) -> None:
    counts, means, squares = ([x[key] for x in states] for key in ("step", "exp_avg", "exp_avg_sq"))
    # Given a Python 1, a CPU would make a tensor of it for each weight.
    torch._foreach_add_(counts, [torch.ones_like(counts[0])] * len(counts))
    torch._fused_adam_(
        *(weights, gradients, means, squares, [], counts),
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=False,
    )
