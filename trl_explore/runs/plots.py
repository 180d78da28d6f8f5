"""The images and animations that a run leaves. Matplotlib and Pillow load when one is drawn."""

import itertools
import math
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_explore.functional.images import channels_first, is_image
from trl_explore.runs.episodes import Evaluation
from trl_explore.runs.files import replacing
from trl_explore.runs.metrics import COUNTERS, Row
from trl_explore.transforms.keys import MASK_KEY

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LEAST_VIDEO_SIDE = 256
_ROUTE_COLOURS = ["#3b7dd8", "#a24fb0", "#f2650f"]
# The ends of a cell's left, lower, right and upper wall, from its centre. Rows count downwards.
_WALLS = np.array([[[-1, -1], [-1, 1]], [[-1, 1], [1, 1]], [[1, -1], [1, 1]], [[-1, -1], [1, -1]]])

_FRAMES_SHOWN = 6

_PANEL, _LABELS = 128, 72


def new_figure(width: float, height: float) -> "Figure":
    """Return an empty figure of this size in inches, which no window or backend knows of."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(path: Path, figure: "Figure") -> None:
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)


def save_curves(path: Path, rows: list[Row], title: str) -> None:
    """Plot each column of ``metrics.csv`` against frames, or in a later stage against updates."""
    from matplotlib.ticker import EngFormatter

    curves: dict[str, list[Row]] = {"episode_return": []}
    for row in rows:
        for name, value in row.items():
            if value is not None and name not in COUNTERS:
                curves.setdefault(name, []).append(row)
    across = min(4, len(curves))
    down = math.ceil(len(curves) / across)
    figure = new_figure(3.4 * across, 2.6 * down + 0.4)
    figure.suptitle(title, parse_math=False, wrap=True)
    for place, (name, points) in enumerate(curves.items(), start=1):
        is_staged = len(points) > 1 and points[0]["frames"] == points[1]["frames"]
        counter = "updates" if is_staged else "frames"
        axes = figure.add_subplot(down, across, place, xlabel=counter)
        axes.set_title(name, parse_math=False)
        columns: Any = ([row[key] for row in points] for key in (counter, name))
        axes.plot(*columns, marker="." if len(points) < 20 else None)
        if not is_staged:
            axes.set_xlim(0, rows[-1]["frames"])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(axis="x", nbins=5)
        axes.grid(alpha=0.3)
    save_figure(path, figure)


def save_episode(stem: Path, evaluation: Evaluation) -> list[Path]:
    """Write the first episode as ``<stem>.gif``, and in a labyrinth its route as ``<stem>.png``."""
    episode, paths = evaluation.first, []
    if episode.pictures:
        paths.append(stem.with_suffix(".gif"))
        _save_gif(paths[-1], episode.pictures)
    if episode.openings is not None:
        paths.append(stem.with_suffix(".png"))
        save_figure(paths[-1], draw_route(episode.openings, episode.cells, episode.bonuses))
    return paths


def _save_gif(path: Path, frames: list[np.ndarray]) -> None:
    """Save an episode. Small frames are enlarged, a short one plays slowly, and the end pauses."""
    from PIL import Image

    height, width = frames[0].shape[:2]
    zoom = math.ceil(_LEAST_VIDEO_SIDE / max(height, width))
    # Pillow's own choice, the median cut, takes several times as long.
    images = (Image.fromarray(x).quantize(method=Image.Quantize.FASTOCTREE) for x in frames)
    first, *others = (
        x.resize((zoom * width, zoom * height), Image.Resampling.NEAREST) for x in images
    )
    milliseconds = 200 if len(frames) < 100 else 50
    durations = [milliseconds] * len(others) + [1000]
    with replacing(path) as file:
        first.save(file, "GIF", save_all=True, append_images=others, duration=durations, loop=0)


def draw_route(openings: list[list[bool]], cells: list[int], bonuses: list[float]) -> "Figure":
    """Draw a walk through ``cells``, coloured by each step's bonus, or by time if there is none."""
    from matplotlib.collections import LineCollection
    from matplotlib.colors import LinearSegmentedColormap, Normalize

    values = np.array(bonuses or range(len(cells) - 1), dtype=float)
    colour_map = LinearSegmentedColormap.from_list("bonus", _ROUTE_COLOURS)
    colours = colour_map(Normalize(min(0, values.min()), values.max())(values))
    figure = new_figure(9.2 if bonuses else 3.6, 3.6)
    if bonuses:
        maze, bars = figure.subplots(1, 2, width_ratios=[1, 1.6])
        _draw_bonuses(bars, cells, values, colours)
    else:
        maze = figure.subplots()
    size = round(len(openings) ** 0.5)
    centres = np.array([(cell % size, cell // size) for cell in range(len(openings))], dtype=float)
    walls = (centres[:, None, None] + _WALLS / 2)[~np.array(openings)]
    maze.add_collection(LineCollection(list(walls), colors="#222", lw=3, capstyle="projecting"))
    _draw_path(maze, centres[cells], colours, weight=min(1.0, 4 / size))
    maze.set(xlim=(-0.55, size - 0.45), ylim=(size - 0.45, -0.55), aspect="equal")
    maze.set_title(f"{len(set(cells))} of {size**2} cells in {len(cells) - 1} steps", size=11)
    maze.set_axis_off()
    return figure


def _draw_path(axes: "Axes", points: np.ndarray, colours: np.ndarray, weight: float) -> None:
    """Arrows keep to the right, and further so on each repeat. A cross is a step into a wall."""
    walked: Counter[tuple[float, ...]] = Counter()
    for (start, end), colour in zip(itertools.pairwise(points), colours, strict=True):
        ahead, repeats = end - start, walked[(*start, *end)]
        walked[(*start, *end)] += 1
        if repeats > 3:
            continue
        if ahead.any():
            aside = np.array([-ahead[1], ahead[0]]) * (0.1 + 0.09 * repeats)
            style = {"width": 0.04, "head_width": 0.13, "head_length": 0.15, "color": colour}
            axes.arrow(
                *start + aside + 0.14 * ahead,
                *0.72 * ahead,
                length_includes_head=True,
                lw=0,
                **style,
            )
        else:
            axes.plot(
                *start + np.array([0.15 * repeats - 0.3, -0.32]), "x", color=colour, ms=6 * weight
            )
    axes.plot(*points[0], "o", color="#222", ms=9 * weight)
    axes.plot(*points[-1], "*", color="#222", ms=14 * weight)


def _draw_bonuses(axes: "Axes", cells: list[int], values: np.ndarray, colours: np.ndarray) -> None:
    steps = np.arange(1, len(cells))
    is_new = np.array([cells.index(cells[step]) == step for step in steps])
    axes.bar(steps, values, color=colours, width=0.8 if len(steps) < 150 else 1.0)
    for chosen, face, label in ((is_new, "#222", "a new cell"), (~is_new, "white", "seen before")):
        if not chosen.any():  # An empty line that is not clipped breaks the figure's layout.
            continue
        size = 5 if len(steps) < 100 else 2
        style: Any = {"ms": size, "mfc": face, "mec": "#222", "clip_on": False}
        axes.plot(steps[chosen], values[chosen], "o", label=label, **style)
    axes.set(xlabel="step", ylabel="raw bonus", xlim=(0.3, len(steps) + 0.7))
    axes.locator_params(axis="x", integer=True, nbins=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)


def save_embedding_path(path: Path, embeddings: Tensor, observations: Tensor, title: str) -> None:
    """Draw ``[T, D]`` embeddings on their first two principal axes, beside some of the frames."""
    points, share = _principal_plane(embeddings.cpu().double())
    figure = new_figure(8.4, 5.2)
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
    save_figure(path, figure)


def _principal_plane(embeddings: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return ``[T, 2]`` coordinates, and each axis's share of the variance."""
    centred = torch.nn.functional.pad(embeddings - embeddings.mean(0), (0, 1))  # Two at least.
    variances, axes = torch.linalg.eigh(centred.T @ centred)
    shares = variances.clamp(min=0) / variances.sum().clamp(min=1e-30)
    return (centred @ axes[:, [-1, -2]]).numpy(), shares[[-1, -2]].numpy()


def save_predictions(path: Path, pieces: TensorDictBase, predictions: Tensor) -> None:
    """Plot open-loop predictions over the truth, in time: a row an episode, a column an entry."""
    valid, entries = pieces[MASK_KEY].cpu(), min(6, predictions.shape[-1])
    rows = valid.sum(1).argsort(descending=True, stable=True)[:3].tolist()
    figure = new_figure(max(6, 2.6 * entries), 1.9 * len(rows) + 0.9)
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
    save_figure(path, figure)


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
    _save_gif(path, frames)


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
