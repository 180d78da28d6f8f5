"""The private torch operators that our parts use, each with a public way that takes over.

They buy speed on the torch versions that the test suite has passed on, and are never needed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

TESTED_TORCH = ("2.11", "2.13", "2.16")
"""Add a version once ``make test-torch`` passes with it listed here."""

IS_TESTED_TORCH = ".".join(torch.__version__.split(".")[:2]) in TESTED_TORCH


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail unless a one-element ``condition`` holds, without making the host wait for it."""
    if IS_TESTED_TORCH:
        torch._assert_async(condition, message if condition.is_cpu else _cut_for_a_gpu(message))
    elif torch.compiler.is_compiling():
        # torch.compile puts this in its graph, and takes only a literal message.
        assert condition, "A check of a batch's values failed. Run uncompiled to see which."
    elif not (condition.is_cuda and torch.cuda.is_current_stream_capturing()) and not condition:
        raise RuntimeError(message)


def _cut_for_a_gpu(message: str) -> str:
    """CUDA's kernel refuses a message of 255 bytes or more, even if the condition holds."""
    return message.encode()[:254].decode(errors="ignore")


@torch.no_grad()
def lerp_all_(targets: Sequence[Tensor], sources: Sequence[Tensor], weight: float) -> None:
    """Move each target a share ``weight`` of the way to its source, in place."""
    if IS_TESTED_TORCH:
        torch._foreach_lerp_(list(targets), list(sources), weight)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.lerp_(source, weight)


@torch.no_grad()
def step_adam(group: dict[str, Any], weights: list, gradients: list, states: list[dict]) -> None:
    """Call Adam's fused kernel. On a small network, ``Adam.step`` spends longer in reaching it.

    Unless ``IS_TESTED_TORCH``, call ``Adam.step`` instead.
    """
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
