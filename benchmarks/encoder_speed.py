"""ST-DIM's loss and the augmentations, against the loops that they replace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.micro import in_turns
from trl_explore.functional.images import random_crop, random_intensity, random_shift
from trl_explore.modules import ConvEncoder
from trl_explore.objectives import STDIMLoss

Calls = dict[str, Callable[[], object]]


def _stdim(pairs: int, device: str) -> Calls:
    loss = STDIMLoss(ConvEncoder((1, 84, 84), 256), 256).to(device)
    embedding = torch.randn(pairs, 256, device=device, requires_grad=True)
    # In the layout that the encoder gives them.
    local, later = (
        (0.1 * torch.randn(pairs, 9, 9, 64, device=device)).permute(0, 3, 1, 2).requires_grad_()
        for _ in range(2)
    )
    labels, inputs = torch.arange(pairs, device=device), [embedding, local, later]

    def loop() -> Tensor:
        # `unbind` spares it the zero-filled gradient that indexing makes for each position.
        whole, losses = loss.heads.from_global(embedding), []
        for here, ahead in zip(*(x.flatten(2).unbind(2) for x in (local, later)), strict=True):
            for query in (whole, loss.heads.from_local(here)):
                losses.append(functional.cross_entropy(query @ ahead.T, labels))
        return torch.stack(losses).sum() / 81

    def batched() -> Tensor:
        terms = loss.terms(*inputs)
        return (terms["loss_stdim_global"] + terms["loss_stdim_local"]).mean()

    torch.testing.assert_close(loop(), batched())
    compiled = torch.compile(batched, fullgraph=True, dynamic=False)
    wanted = [*inputs, *loss.heads.parameters()]
    return {
        "loop": lambda: torch.autograd.grad(loop(), wanted),
        "eager": lambda: torch.autograd.grad(batched(), wanted),
        "compiled": lambda: torch.autograd.grad(compiled(), wanted),
    }


def _augmentations(device: str) -> dict[str, Calls]:
    """Each loop draws its numbers at once, and works on one frame at a time."""
    frames = torch.randint(256, (256, 1, 84, 84), dtype=torch.uint8, device=device)

    def cut(images: list[Tensor], size: int) -> list[Tensor]:
        places = torch.randint(9, (len(images), 2)).tolist()
        return [x[:, i : i + size, j : j + size] for x, (i, j) in zip(images, places, strict=True)]

    def shift() -> list[Tensor]:
        return cut([functional.pad(x, (4, 4, 4, 4), mode="replicate") for x in frames], 84)

    def brighten(images: list[Tensor]) -> list[Tensor]:
        gains = (1 + 0.05 * torch.randn(len(images)).clamp(-2, 2)).tolist()
        scaled = (x * gain for x, gain in zip(images, gains, strict=True))
        return [x.round_().clamp_(max=255).byte() for x in scaled]

    return {
        "shift": {"loop": lambda: torch.stack(shift()), "eager": lambda: random_shift(frames, 4)},
        "crop to 76x76": {
            "loop": lambda: torch.stack(cut(list(frames), 76)),
            "eager": lambda: random_crop(frames, 76),
        },
        "intensity": {
            "loop": lambda: torch.stack(brighten(list(frames))),
            "eager": lambda: random_intensity(frames),
        },
        "shift and intensity": {
            "loop": lambda: torch.stack(brighten(shift())),
            "eager": lambda: random_intensity(random_shift(frames, 4)),
        },
    }


def measure(device: str) -> dict[str, Any]:
    """ST-DIM's loss, forward and backward on 9x9 maps, and augmentations of 256 84x84 frames."""
    races = {f"ST-DIM, {pairs} pairs": _stdim(pairs, device) for pairs in (64, 256)}
    races |= _augmentations(device)
    return {"ms": {name: in_turns(calls, repeats=5) for name, calls in races.items()}}
