"""A probe that reads each variable as a number, where the published one reads it as a class."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trl_explore.runs.probe.splits import check_columns, split_by_episode, standardized


def regression_probe(
    embeddings: Tensor, labels: Mapping[str, Mapping[str, Tensor]], episodes: Tensor
) -> dict[str, dict[str, float]]:
    """Fit each variable by least squares, and return its R squared on other episodes.

    :func:`linear_probe` needs each exact value, and counts a position that is one pixel off as
    wrong. It therefore scores a few smooth features poorly even if they hold the position. This
    probe scores them well. It suits positions, and not variables whose numbers have no order.
    A variable that is constant in the test episodes is left out.

    Args:
        embeddings: ``[N, D]``.
        labels: ``{category: {variable: [N] integers}}``.
        episodes: ``[N]``, a number for each frame's episode.

    Example:
        >>> x = torch.randint(100, (400,))
        >>> scores = regression_probe(x[:, None] / 7, {"agent": {"x": x}}, torch.arange(400) // 40)
        >>> round(scores["agent"]["x"], 3)
        1.0
    """
    check_columns(embeddings, labels, episodes, None)
    train, _, test = split_by_episode(episodes, None)
    features = standardized(embeddings.detach().cpu().double(), train)
    # Softmax outputs sum to 1, so the features need not have full rank.
    solver = torch.linalg.pinv(features[train], rtol=1e-5)
    scores: dict[str, dict[str, float]] = {}
    for category, variables in labels.items():
        for name, values in variables.items():
            values = values.cpu().double()
            values = values - values[train].mean()
            if (variance := values[test].var(correction=0)) > 0:
                error = (features[test] @ (solver @ values[train]) - values[test]).square().mean()
                scores.setdefault(category, {})[name] = 1 - (error / variance).item()
    return scores
