"""Operators that are recorded as simpler ones, which can then join the loops around them.

Calling torch takes about as long as ten thousand entries of such a loop. A function that returns
``NotImplemented`` leaves its operator as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

aten = torch.ops.aten

# The longest dimension that is written out entry by entry, as the actions or the critics are.
_LONGEST_UNROLLED = 8
_WIDEST_SOFTMAX = 32  # torch's own is faster on longer rows.


def _extreme(combine: Callable, x: Tensor, dims: Any = (), keepdim: bool = False) -> Any:
    if len(dims) != 1 or not x.ndim or not 0 < x.shape[dims[0]] <= _LONGEST_UNROLLED:
        return NotImplemented
    best = functools.reduce(combine, x.split(1, dims[0]))
    return (best if keepdim else best.squeeze(dims[0])).clone(memory_format=torch.contiguous_format)


def _extreme_and_place(combine: Callable, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """The place is the first of any ties, or that of the first NaN."""
    if (best := _extreme(combine, x, [dim], keepdim)) is NotImplemented:
        return NotImplemented
    *earlier, _ = (part.view_as(best) for part in x.split(1, dim))
    place = best.new_full(best.shape, len(earlier), dtype=torch.long)
    for index, part in reversed(list(enumerate(earlier))):
        place = place.masked_fill((part == best) | (part != part), index)
    return best, place


def _place(combine: Callable, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    both = NotImplemented if dim is None else _extreme_and_place(combine, x, dim, keepdim)
    return both if both is NotImplemented else both[1]


def _any(x: Tensor, dims: Any = None, keepdim: bool = False) -> Any:
    return x.sum(dims, keepdim) != 0 if x.dtype is torch.bool and dims != [] else NotImplemented


def _all(x: Tensor, dims: Any = None, keepdim: bool = False) -> Any:
    return (~x).sum(dims, keepdim) == 0 if x.dtype is torch.bool and dims != [] else NotImplemented


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    if x.dtype is not torch.float32:
        return NotImplemented
    dims = list(range(-len(shape), 0))
    mean = (x := x.contiguous()).mean(dims, keepdim=True)
    factor = ((x - mean).square().mean(dims, keepdim=True) + eps).rsqrt()
    result = (x - mean) * factor
    result = result if weight is None else result * weight
    return result if bias is None else result + bias, mean, factor


def _std(x: Tensor, dims: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    if x.dtype is not torch.float32:
        return NotImplemented
    x = x.double()  # Or a constant's spread would not be zero.
    squares = (x - x.mean(dims, keepdim=True)).square().sum(dims, keepdim)
    count = x.numel() // max(1, squares.numel()) - (1 if correction is None else correction)
    return (squares / max(0, count)).sqrt().float()


def _softmax(x: Tensor, dim: int, _: bool, *, logs: bool = False) -> Any:
    if x.dtype is not torch.float32 or not x.ndim or not 0 < x.shape[dim] <= _WIDEST_SOFTMAX:
        return NotImplemented
    shifted = (x := x.contiguous()) - x.amax(dim, keepdim=True)
    total = (powers := shifted.exp()).sum(dim, keepdim=True)
    return shifted - total.log() if logs else powers / total


def _through_a_view(view: Callable, gradient: Tensor, sizes: list[int], *arguments: int) -> Tensor:
    view(whole := gradient.new_zeros(sizes), *arguments).copy_(gradient)
    return whole


def _roll(x: Tensor, shifts: list[int], dims: Any = ()) -> Any:
    if len(dims) != 1 or not x.ndim or not x.numel():
        return NotImplemented
    parts = x.tensor_split([-shifts[0] % x.shape[dims[0]]], dims[0])
    return torch.cat([part for part in reversed(parts) if part.numel()], dims[0])


def _pad(x: Tensor, sides: list[int], value: float = 0) -> Any:
    if len(sides) != 2 or min(sides) < 0:
        return NotImplemented
    padded = x.new_full((*x.shape[:-1], x.shape[-1] + sum(sides)), value)
    padded.narrow(-1, sides[0], x.shape[-1]).copy_(x)
    return padded


def _batch_norm(inputs: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Any:
    """The usual operator does not declare that it moves the statistics, and may be dropped."""
    if mean is None or not rest[0]:
        return NotImplemented
    return aten._native_batch_norm_legit.default(inputs, weight, bias, mean, var, *rest)


_TORCHS_OWN = (
    *(aten.mse_loss, aten.mse_loss_backward, aten.huber_loss, aten.huber_loss_backward),
    *(aten._softmax_backward_data, aten._log_softmax_backward_data),
    *(aten.native_layer_norm_backward, aten.nan_to_num),
)
DECOMPOSITIONS: dict[Any, Callable] = {
    **get_decompositions([x.default for x in _TORCHS_OWN]),
    **dict.fromkeys((aten.all.default, aten.all.dim, aten.all.dims), _all),
    **dict.fromkeys((aten.any.default, aten.any.dim, aten.any.dims), _any),
    aten.native_layer_norm.default: _layer_norm,
    aten.std.correction: _std,
    aten._softmax.default: _softmax,
    aten._log_softmax.default: functools.partial(_softmax, logs=True),
    aten.amax.default: functools.partial(_extreme, torch.maximum),
    aten.amin.default: functools.partial(_extreme, torch.minimum),
    aten.max.dim: functools.partial(_extreme_and_place, torch.maximum),
    aten.min.dim: functools.partial(_extreme_and_place, torch.minimum),
    aten.argmax.default: functools.partial(_place, torch.maximum),
    aten.argmin.default: functools.partial(_place, torch.minimum),
    aten.select_backward.default: functools.partial(_through_a_view, aten.select.int),
    aten.slice_backward.default: functools.partial(_through_a_view, aten.slice.Tensor),
    aten.constant_pad_nd.default: _pad,
    aten.roll.default: _roll,
    aten.native_batch_norm.default: _batch_norm,
}
