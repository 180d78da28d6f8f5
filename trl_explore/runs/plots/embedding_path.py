"""The picture of an episode's path through an embedding."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trl_explore.modules.encoders import channels_first, is_image
from trl_explore.runs.files import replacing

_FRAMES_SHOWN = 6


def save_embedding_path(path: Path, embeddings: Tensor, observations: Tensor, title: str) -> None:
    """Draw ``[T, D]`` embeddings on their first two principal axes, beside some of the frames."""
    from matplotlib.figure import Figure

    points, share = _principal_plane(embeddings.cpu().double())
    figure = Figure(figsize=(8.4, 5.2), layout="constrained")
    has_frames = is_image(observations.shape[1:])
    grid = figure.add_gridspec(3, 5)
    axes = figure.add_subplot(grid[:, : 3 if has_frames else 5], title=title)
    across, up = points.T
    axes.plot(across, up, color="0.75", lw=0.5, zorder=1)
    dots = axes.scatter(across, up, c=np.arange(len(points)), s=9, cmap="viridis", zorder=2)
    axes.set_xlabel(f"first principal axis ({share[0]:.0%} of the variance)")
    axes.set_ylabel(f"second ({share[1]:.0%})")
    figure.colorbar(dots, ax=axes, label="step", location="bottom", aspect=40)
    moments = np.unique(np.linspace(0, len(points) - 1, _FRAMES_SHOWN).astype(int))
    for place, step in enumerate(moments.tolist() if has_frames else []):
        letter, box = "ABCDEF"[place], {"boxstyle": "circle,pad=0.15", "fc": "white", "ec": "0.3"}
        axes.text(across[step], up[step], letter, ha="center", va="center", bbox=box, zorder=3)
        beside = figure.add_subplot(grid[place // 2, 3 + place % 2])
        planes = channels_first(observations[step : step + 1])[0].cpu()
        is_colour = len(planes) == 3 and planes.dtype == torch.uint8
        beside.imshow((planes.permute(1, 2, 0) if is_colour else planes[-1]).numpy(), cmap="gray")
        beside.set_title(f"{letter}: step {step}", fontsize=10)
        beside.set_axis_off()
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)


def _principal_plane(embeddings: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return ``[T, 2]`` coordinates, and each axis's share of the variance."""
    centred = torch.nn.functional.pad(embeddings - embeddings.mean(0), (0, 1))  # Two at least.
    variances, axes = torch.linalg.eigh(centred.T @ centred)
    shares = variances.clamp(min=0) / variances.sum().clamp(min=1e-30)
    return (centred @ axes[:, [-1, -2]]).numpy(), shares[[-1, -2]].numpy()
