"""What our losses share."""

from typing import Any, Literal

from tensordict import NestedKey
from torch import Tensor
from torchrl.objectives import LossModule

from trl_explore.functional.masks import check_same_shape

Reduction = Literal["mean", "sum", "none"]


def list_in_keys(loss: LossModule) -> None:
    """TorchRL lists ``in_keys`` at a loss's first call, and so its second would compile again."""
    loss._in_keys = None
    _ = loss.in_keys


class ReducingLoss(LossModule):
    """A ``LossModule`` with ``reduction``, importance weights and no value estimator.

    Its ``in_keys`` are the entries that it cannot do without, and follow ``set_keys``. Its
    ``out_keys`` are those of its result.
    """

    def __init__(self, reduction: Reduction) -> None:
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
        super().__init__()
        self.reduction = reduction

    def _reads(self) -> list[NestedKey]:
        return []

    def _returns(self) -> list[str]:
        return []

    @property
    def in_keys(self) -> list[NestedKey]:
        return self.__dict__.get("_given_in_keys") or list(dict.fromkeys(self._reads()))

    @in_keys.setter
    def in_keys(self, keys: list[NestedKey]) -> None:
        self._given_in_keys = keys

    @property
    def out_keys(self) -> list[str]:
        return self.__dict__.get("_given_out_keys") or self._returns()

    @out_keys.setter
    def out_keys(self, keys: list[str]) -> None:
        self._given_out_keys = keys

    def _forward_value_estimator_keys(self, **keys: Any) -> None:
        """``set_keys`` calls this, and there is no estimator to tell."""

    def _reduce(self, loss: Tensor, weight: Tensor | None = None) -> Tensor:
        if weight is not None:
            check_same_shape(loss=loss, weight=weight)
            loss = loss * weight
        if self.reduction == "none":
            return loss
        return loss.mean() if self.reduction == "mean" else loss.sum()
