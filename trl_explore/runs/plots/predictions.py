"""Plots of a world model's open-loop predictions."""

from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_explore.runs.files import replacing
from trl_explore.runs.plots.episode import save_gif
from trl_explore.transforms.keys import MASK_KEY

_PANEL, _LABELS = 128, 72


def save_predictions(path: Path, pieces: TensorDictBase, predictions: Tensor) -> None:
    """Plot open-loop predictions over the truth, in time: a row an episode, a column an entry."""
    from matplotlib.figure import Figure

    valid, entries = pieces[MASK_KEY].cpu(), min(6, predictions.shape[-1])
    rows = valid.sum(1).argsort(descending=True, stable=True)[:3].tolist()
    figure = Figure(figsize=(max(6, 2.6 * entries), 1.9 * len(rows) + 0.9), layout="constrained")
    grid = figure.subplots(len(rows), entries, squeeze=False)
    for panels, row in zip(grid, rows, strict=True):
        steps = pieces[row].cpu()[valid[row]]
        times = [0, *steps["next", "elapsed"].flatten().cumsum(0).tolist()]
        for values, style, label in (
            (steps["next", "observation"], "k.-", "true"),
            (predictions[row].cpu()[valid[row]], "C1-", "predicted from the first observation"),
        ):
            for entry, axes in enumerate(panels):
                path_of_entry = [steps["observation"][0, entry], *values[:, entry]]
                axes.plot(times, path_of_entry, style, lw=1.2, ms=3, label=label)
                axes.grid(alpha=0.3)
    for entry in range(entries):
        grid[0, entry].set_title(f"observation {entry}")
        grid[-1, entry].set_xlabel("time")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)


def save_predictions_gif(path: Path, truth: Tensor, prediction: Tensor, context: int) -> None:
    """Animate the truth, the prediction and the error, with a column for each of ``B`` windows.

    ``[B, T, C, H, W]`` images are shown as they are, and ``[B, T, D]`` vectors as bars. The
    heading says whether the model is still seeing its first ``context`` steps.
    """
    from PIL import Image, ImageDraw

    truth, prediction = truth.float().cpu(), prediction.float().cpu()
    if truth.ndim == 3:
        reach = truth.abs().amax((0, 1)).clamp(min=0.1)
        rows = [_bars(x / reach) for x in (truth, prediction, prediction - truth)]
    else:
        rows = [_image(x) for x in (truth, prediction, (prediction - truth + 1) / 2)]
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


def _image(images: Tensor) -> Tensor:
    """Of a stack of grey frames, the newest is shown."""
    colours = images if images.shape[2] == 3 else images[:, :, -1:].expand(-1, -1, 3, -1, -1)
    resized = torch.nn.functional.interpolate(colours.flatten(0, 1), (_PANEL, _PANEL))
    return resized.unflatten(0, images.shape[:2]).movedim(2, -1)


def _bars(values: Tensor) -> Tensor:
    columns = values[..., torch.arange(_PANEL) * values.shape[-1] // _PANEL].unsqueeze(2)
    heights = torch.linspace(1.1, -1.1, _PANEL).unsqueeze(1)
    is_filled = (heights * columns >= 0) & (heights.abs() <= columns.abs()) | (heights.abs() < 0.01)
    return torch.where(is_filled.unsqueeze(-1), torch.tensor([0.12, 0.47, 0.71]), 0.94)
