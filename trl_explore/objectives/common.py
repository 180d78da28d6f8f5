"""What our losses share."""

from typing import Any, Literal

from torch import Tensor
from torchrl.objectives import LossModule

from trl_explore.functional.masks import check_same_shape

Reduction = Literal["mean", "sum", "none"]


def list_in_keys(loss: LossModule) -> None:
    """TorchRL lists ``in_keys`` at a loss's first call, and so its second would compile again."""
    loss._in_keys = None
    _ = loss.in_keys


class ReducingLoss(LossModule):
    """A ``LossModule`` with ``reduction``, importance weights and no value estimator."""

    def __init__(self, reduction: Reduction) -> None:
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
        super().__init__()
        self.reduction = reduction

    def _forward_value_estimator_keys(self, **keys: Any) -> None:
        """``set_keys`` calls this, and there is no estimator to tell."""

    def _reduce(self, loss: Tensor, weight: Tensor | None = None) -> Tensor:
        if weight is not None:
            check_same_shape(loss=loss, weight=weight)
            loss = loss * weight
        if self.reduction == "none":
            return loss
        return loss.mean() if self.reduction == "mean" else loss.sum()
