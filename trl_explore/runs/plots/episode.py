"""An episode as an animation."""

from pathlib import Path

import numpy as np

from trl_explore.runs.episodes import Evaluation
from trl_explore.runs.files import replacing


def save_episode(stem: Path, evaluation: Evaluation) -> list[Path]:
    """Write the first episode as ``<stem>.gif``, and in a labyrinth its route as ``<stem>.png``."""
    episode, paths = evaluation.first, []
    if episode.pictures:
        paths.append(stem.with_suffix(".gif"))
        save_gif(paths[-1], episode.pictures)
    if episode.openings is not None:
        from trl_explore.runs.plots.maze import draw_route

        paths.append(stem.with_suffix(".png"))
        with replacing(paths[-1]) as file:
            figure = draw_route(episode.openings, episode.cells, episode.bonuses)
            figure.savefig(file, format="png", dpi=110)
    return paths


def save_gif(path: Path, frames: list[np.ndarray]) -> None:
    """Save an episode. A short one plays slowly, and each pauses on its last frame."""
    from PIL import Image

    # Pillow's own choice, the median cut, takes several times as long.
    first, *others = (Image.fromarray(x).quantize(method=Image.Quantize.FASTOCTREE) for x in frames)
    milliseconds = 200 if len(frames) < 100 else 50
    durations = [milliseconds] * len(others) + [1000]
    with replacing(path) as file:
        first.save(file, "GIF", save_all=True, append_images=others, duration=durations, loop=0)
