"""Scoring an embedding by what linear models can read from it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from trl_explore.functional.statistics import class_totals, weighted_f1

_BATCH, _PATIENCE, _RATE_CUTS = 256, 2, 2
# In 30 epochs, Adam can move a weight as far as in the paper's 100, with batches of 64 at 3e-4.
_PUBLISHED_RATE, _STANDARDIZED_RATE = 4e-3, 3e-2


@dataclass
class ProbeResult:
    """Support-weighted F1 on the test episodes.

    Attributes:
        variables: each category's variables that were kept, with their scores.
        dropped: the variables that hardly vary.
        test_frames: how many frames the scores rest on.
    """

    variables: dict[str, dict[str, float]]
    dropped: list[str]
    test_frames: int

    @property
    def categories(self) -> dict[str, float]:
        return {name: fmean(scores.values()) for name, scores in self.variables.items()}

    @property
    def f1(self) -> float:
        """The mean over categories."""
        return fmean(self.categories.values())

    def figures(self, prefix: str = "probe") -> dict[str, Any]:
        return {
            f"{prefix}_f1": self.f1,
            **{f"{prefix}_f1_{name}": score for name, score in self.categories.items()},
            f"{prefix}_variables": self.variables,
            f"{prefix}_dropped": self.dropped,
            f"{prefix}_test_frames": self.test_frames,
        }


def linear_probe(
    embeddings: Tensor,
    labels: Mapping[str, Mapping[str, Tensor]],
    episodes: Tensor,
    *,
    frame_ids: Tensor | None = None,
    standardize: bool = False,
    min_entropy: float = 0.6,
    max_epochs: int = 30,
) -> ProbeResult:
    """Fit a linear classifier for each variable, and score it on other episodes.

    This is the probe of Anand et al. 2019 (arXiv:1906.08226). Episodes are split 70/10/20, and each
    classifier keeps its best epoch by validation accuracy.

    As published, the score also depends on the embedding's scale: a classifier cannot grow its
    weights enough to read small differences. ``standardize`` removes that, and can raise an
    untrained encoder's score a great deal. Look at both.

    Args:
        embeddings: ``[N, D]``.
        labels: ``{category: {variable: [N] integers}}``.
        episodes: ``[N]``, a number for each frame's episode.
        frame_ids: ``[N]``, equal for identical frames. Test frames that also occur in another
            split are dropped.
        standardize: whether each feature gets unit variance, and the classifiers a higher rate.
        min_entropy: variables with less, in nats, are dropped.
        max_epochs: the most passes for one classifier.

    Example:
        >>> points = torch.randn(4000, 2)
        >>> labels = {"agent": {"side": (points[:, 0] > 0).long()}}
        >>> linear_probe(points, labels, torch.arange(4000) // 100).f1 > 0.9
        True
    """
    _check_columns(embeddings, labels, episodes, frame_ids)
    train, validation, test = (
        part.to(embeddings.device) for part in _split_by_episode(episodes, frame_ids)
    )
    features, rate = embeddings.detach().float(), _PUBLISHED_RATE
    if standardize:
        features, rate = _standardized(features, train), _STANDARDIZED_RATE
    result = ProbeResult({}, [], len(test))
    for category, variables in labels.items():
        for name, values in variables.items():
            kinds, classes = values.to(features.device).unique(return_inverse=True)
            shares = class_totals(classes, features.new_ones(len(classes)), len(kinds))
            if torch.special.entr(shares / len(classes)).sum() < min_entropy:
                result.dropped.append(name)
                continue
            classifier = _fit(features, classes, (train, validation), rate, max_epochs)
            score = weighted_f1(classifier(features[test]).argmax(-1), classes[test], len(kinds))
            result.variables.setdefault(category, {})[name] = score.item()
    if not result.variables:
        raise ValueError(f"No variable has an entropy of {min_entropy} nats: {result.dropped}.")
    return result


@torch.enable_grad()
def _fit(
    features: Tensor, classes: Tensor, rows: tuple[Tensor, Tensor], rate: float, epochs: int
) -> nn.Module:
    """Cut the rate when validation stalls, and stop when it has stalled at the lowest."""
    train, validation = rows
    classifier = nn.Linear(features.shape[1], int(classes.max()) + 1, device=features.device)
    for weight in classifier.parameters():
        nn.init.zeros_(weight)
    adam = torch.optim.Adam(classifier.parameters(), rate, fused=True)
    best, best_accuracy, stalled, cuts = classifier, -1.0, 0, 0
    for _ in range(epochs):
        for batch in train[torch.randperm(len(train), device=train.device)].split(_BATCH):
            adam.zero_grad()
            logits = classifier(features.index_select(0, batch))
            nn.functional.cross_entropy(logits, classes[batch]).backward()
            adam.step()
        guesses = classifier(features[validation]).argmax(-1)
        accuracy, stalled = (guesses == classes[validation]).float().mean().item(), stalled + 1
        if accuracy > best_accuracy:
            best, best_accuracy, stalled = copy.deepcopy(classifier), accuracy, 0
        elif stalled == _PATIENCE:
            if cuts == _RATE_CUTS:
                break
            adam.param_groups[0]["lr"] *= 0.2
            stalled, cuts = 0, cuts + 1
    return best.requires_grad_(False)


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
    _check_columns(embeddings, labels, episodes, None)
    train, _, test = _split_by_episode(episodes, None)
    features = _standardized(embeddings.detach().cpu().double(), train)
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


def _check_columns(
    embeddings: Tensor,
    labels: Mapping[str, Mapping[str, Tensor]],
    episodes: Tensor,
    frame_ids: Tensor | None,
) -> None:
    if not (torch.is_tensor(embeddings) and embeddings.ndim == 2 and embeddings.isfinite().all()):
        raise ValueError("The embeddings must be an [N, D] tensor of finite numbers.")
    columns = [("episodes", episodes), *([] if frame_ids is None else [("frame_ids", frame_ids)])]
    for category, variables in labels.items():
        if not isinstance(variables, Mapping):
            raise ValueError(f"labels[{category!r}] must map the names of variables to values.")
        columns += variables.items()
    for name, values in columns:
        if not isinstance(values, Tensor):
            raise ValueError(f"{name} must be a tensor: convert it with torch.as_tensor.")
        if values.shape != embeddings.shape[:1] or values.dtype.is_floating_point:
            raise ValueError(
                f"{name} must be {len(embeddings)} integers, but is {values.dtype} "
                f"{list(values.shape)}. Put a real number into bins first."
            )


def _split_by_episode(episodes: Tensor, frame_ids: Tensor | None) -> list[Tensor]:
    """Return the rows to train on, to stop by, and to test on."""
    numbers, episodes = episodes.cpu().unique(return_inverse=True)
    if (count := len(numbers)) < 3:
        raise ValueError(f"The probe splits by episode and needs 3 or more, but got {count}.")
    rank = torch.randperm(count)[episodes]
    tested = max(1, round(0.2 * count))
    is_test, is_train = rank < tested, rank >= tested + max(1, round(0.1 * count))
    parts = [is_train, ~is_train & ~is_test, is_test]
    if frame_ids is not None:
        parts[2] = is_test & ~torch.isin(frame_ids.cpu(), frame_ids.cpu()[~is_test])
        if not parts[2].any():
            raise ValueError("Every test frame also occurs in the other episodes.")
    return [part.nonzero().squeeze(1) for part in parts]


def _standardized(features: Tensor, train: Tensor) -> Tensor:
    """Scale each feature by its mean and spread in the ``train`` rows."""
    spread = features[train].std(0, correction=0)
    return (features - features[train].mean(0)) / spread.where(spread > 0, 1.0)
