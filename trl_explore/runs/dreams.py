"""The animation of a world model's open-loop predictions."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trl_explore.runs.pictures import save_gif

_PANEL, _LABELS = 128, 72


def save_dreams(path: Path, truth: Tensor, prediction: Tensor, context: int) -> None:
    """Animate the truth, the prediction and the error, with a column for each of ``B`` windows.

    ``[B, T, C, H, W]`` pictures are shown as they are, and ``[B, T, D]`` vectors as bars. The
    heading says whether the model is still seeing its first ``context`` steps.
    """
    from PIL import Image, ImageDraw

    truth, prediction = truth.float().cpu(), prediction.float().cpu()
    if truth.ndim == 3:
        reach = truth.abs().amax((0, 1)).clamp(min=0.1)
        rows = [_bars(x / reach) for x in (truth, prediction, prediction - truth)]
    else:
        rows = [_picture(x) for x in (truth, prediction, (prediction - truth + 1) / 2)]
    panels = torch.nn.functional.pad(torch.stack(rows), (0, 0, 2, 2, 2, 2), value=1.0)
    sheets = (255 * panels.clamp(0, 1)).byte().permute(2, 0, 3, 1, 4, 5).flatten(3, 4).flatten(1, 2)
    frames = []
    for step, sheet in enumerate(sheets.numpy()):
        frame = Image.new("RGB", (sheet.shape[1] + _LABELS, sheet.shape[0] + 20), "white")
        frame.paste(Image.fromarray(sheet), (_LABELS, 20))
        pen = ImageDraw.Draw(frame)
        pen.text(
            (_LABELS, 4), f"step {step}: {'seeing' if step < context else 'open loop'}", "black"
        )
        for row, label in enumerate(("truth", "prediction", "error")):
            pen.text((6, 14 + (row + 0.5) * (_PANEL + 4)), label, "black")
        frames.append(np.array(frame))
    save_gif(path, frames)


def _picture(pictures: Tensor) -> Tensor:
    """Of a stack of grey frames, the newest is shown."""
    colours = pictures if pictures.shape[2] == 3 else pictures[:, :, -1:].expand(-1, -1, 3, -1, -1)
    resized = torch.nn.functional.interpolate(colours.flatten(0, 1), (_PANEL, _PANEL))
    return resized.unflatten(0, pictures.shape[:2]).movedim(2, -1)


def _bars(values: Tensor) -> Tensor:
    columns = values[..., torch.arange(_PANEL) * values.shape[-1] // _PANEL].unsqueeze(2)
    heights = torch.linspace(1.1, -1.1, _PANEL).unsqueeze(1)
    is_filled = (heights * columns >= 0) & (heights.abs() <= columns.abs()) | (heights.abs() < 0.01)
    return torch.where(is_filled.unsqueeze(-1), torch.tensor([0.12, 0.47, 0.71]), 0.94)
