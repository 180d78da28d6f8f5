"""Metrics and weights for a classifier's batch, with fixed shapes."""

import torch
from torch import Tensor


def class_totals(labels: Tensor, weight: Tensor, classes: int) -> Tensor:
    """Return the sum of ``weight`` for each class."""
    return weight.new_zeros(classes).index_add(0, labels.flatten(), weight.flatten())


def balancing_weights(labels: Tensor, counted: Tensor, classes: int) -> Tensor:
    """Weight each counted example by its chance of staying if classes were cut to the rarest.

    With only one class present, all weights are 0.

    Example:
        >>> balancing_weights(torch.tensor([0, 0, 2]), torch.ones(3), classes=3)
        tensor([0.5000, 0.5000, 1.0000])
    """
    totals = class_totals(labels, counted, classes)
    rarest = totals.where(totals > 0, torch.inf).min().clamp(max=labels.numel())
    return counted * rarest / totals[labels].clamp(min=1) * ((totals > 0).sum() > 1)


def macro_f1(predicted: Tensor, labels: Tensor, counted: Tensor, classes: int) -> Tensor:
    """Return the mean F1 of the classes that occur or are predicted among the counted examples.

    Example:
        >>> macro_f1(torch.tensor([0, 0, 0]), torch.tensor([0, 0, 2]), torch.ones(3), classes=3)
        tensor(0.4000)
    """
    hits = class_totals(labels, counted * (predicted == labels), classes)
    both = class_totals(labels, counted, classes) + class_totals(predicted, counted, classes)
    return (2 * hits / both.clamp(min=1)).sum() / (both > 0).sum().clamp(min=1)


def weighted_f1(predicted: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Return the mean of each class's F1, weighted by how often the class occurs.

    Example:
        >>> weighted_f1(torch.tensor([0, 0, 0]), torch.tensor([0, 0, 2]), classes=3)
        tensor(0.5333)
    """
    ones = torch.ones_like(labels, dtype=torch.float32)
    hits = class_totals(labels, ones * (predicted == labels), classes)
    support = class_totals(labels, ones, classes)
    both = support + class_totals(predicted, ones, classes)
    return (support * 2 * hits / both.clamp(min=1)).sum() / len(labels)
