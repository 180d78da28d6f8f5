"""Checking the probe's data, splitting it by episode, and scaling it."""

from collections.abc import Mapping

import torch
from torch import Tensor


def check_columns(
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


def split_by_episode(episodes: Tensor, frame_ids: Tensor | None) -> list[Tensor]:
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


def standardized(features: Tensor, train: Tensor) -> Tensor:
    """Scale each feature by its mean and spread in the ``train`` rows."""
    spread = features[train].std(0, correction=0)
    return (features - features[train].mean(0)) / spread.where(spread > 0, 1.0)
