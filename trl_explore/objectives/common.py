"""What our losses share."""

from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule, ValueEstimators, default_value_kwargs

from trl_explore.functional.masks import blank, check_same_shape
from trl_explore.functional.private_ops import assert_on_device
from trl_explore.transforms.batches import check
from trl_explore.transforms.keys import LEARNED_KEY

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


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """Return the mean of the ``valid`` values, or zero if there are none."""
    return blank(values, valid).sum() / valid.sum().clamp(min=1)


def discount_asked_for(value_type: Any, hyperparams: dict[str, Any]) -> float:
    """Return the ``gamma`` of a call to ``make_value_estimator``, if that is all that it sets."""
    if value_type not in (None, ValueEstimators.TD0) or set(hyperparams) - {"gamma"}:
        raise NotImplementedError(
            "This loss makes its own n-step targets, so make_value_estimator can only set gamma."
        )
    return float(hyperparams.get("gamma", default_value_kwargs(ValueEstimators.TD0)["gamma"]))


def check_learns_from(batch: TensorDictBase, first: int, stop: int, advice: str) -> None:
    """Refuse windows of our replay that are meant to be learned from at other steps than these."""
    if (marked := batch.get(LEARNED_KEY, None)) is not None and batch.ndim == 2:
        times = torch.arange(batch.shape[1], device=marked.device)
        verify = check if marked.is_cpu else assert_on_device  # A loss never waits for a GPU.
        verify((marked == ((times >= first) & (times < stop))).all(), advice)
