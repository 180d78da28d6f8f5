"""Small operations that keep a result's precision, or a gradient's order of summation."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def full_precision(device: torch.device) -> AbstractContextManager:
    """Switch autocast off. Meta tensors have none, and torch refuses to be asked about it."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def at_least_float32(value: torch.Tensor) -> torch.Tensor:
    """Undo autocast's halving, and leave float64 as it is."""
    return value if value.dtype == torch.float64 else value.float()


@torch.library.custom_op("trl_explore::look_up", mutates_args=())
def look_up(table: Tensor, rows: Tensor) -> Tensor:
    """Return ``table[rows]``, for a ``[K, D]`` table and ``[N]`` indices.

    On a CPU its gradient is several times as fast as ``nn.Embedding``'s. Compiled, it is still
    summed in a fixed order, which an exact resume needs.
    """
    return table.index_select(0, rows)


@torch.library.custom_op("trl_explore::sum_by_row", mutates_args=())
def _sum_by_row(values: Tensor, rows: Tensor, count: int) -> Tensor:
    sums = values.new_zeros(values.shape[1], count)
    return sums.scatter_add_(1, rows.expand(len(sums), -1), values.T).T.contiguous()


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.count = len(inputs[0])
    ctx.save_for_backward(inputs[1])


look_up.register_fake(lambda table, rows: table.new_empty(len(rows), table.shape[1]))
_sum_by_row.register_fake(lambda values, rows, count: values.new_empty(count, values.shape[1]))
look_up.register_autograd(
    lambda ctx, grad: (_sum_by_row(grad, *ctx.saved_tensors, ctx.count), None), setup_context=_save
)
