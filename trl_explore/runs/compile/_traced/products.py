"""Which operator multiplies two matrices, in a graph for a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trl_explore.functional import private_ops

# Below these, oneDNN's set-up costs more than its wider vectors save.
_FEWEST_PRODUCTS, _SHORTEST_SIDE = 2**22, 8


def plain_products() -> dict[Any, Callable]:
    """Return decompositions into ``mm``, the product that a CPU reaches soonest, or into oneDNN's.

    A bias then joins the kernel that follows, where ``addmm`` would first copy it to every row.
    """

    def addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
        is_plain = left.is_cpu and left.dtype == torch.float32 and set(factors.values()) <= {1}
        return left.mm(right) + bias if is_plain else NotImplemented

    def bmm(left: Tensor, right: Tensor) -> Any:
        is_single = left.is_cpu and len(left) == 1
        return left.squeeze(0).mm(right.squeeze(0)).unsqueeze(0) if is_single else NotImplemented

    aten = torch.ops.aten
    products: dict[Any, Callable] = {aten.addmm.default: addmm, aten.bmm.default: bmm}
    if private_ops.IS_TESTED_TORCH and torch.backends.mkldnn.enabled and _mkl_lags():
        products[aten.mm.default] = _mm
    return products


@functools.cache
def _mkl_lags() -> bool:
    """On AMD's CPUs with AVX-512, ``mm`` goes to MKL, and takes about twice as long as oneDNN.

    This asks what the CPU is, and times nothing, so that a seed gives the same weights each run.
    """
    cpu = torch.cpu.get_capabilities()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)


def _mm(left: Tensor, right: Tensor) -> Any:
    (rows, inner), columns = left.shape, right.shape[1]
    is_large = rows * inner * columns >= _FEWEST_PRODUCTS
    is_thin = min(rows, inner, columns) < _SHORTEST_SIDE
    if not (left.is_cpu and left.dtype == torch.float32) or is_thin or not is_large:
        return NotImplemented
    # oneDNN reads its left side by rows. Of a weight's gradient, copy the smaller factor.
    if left.stride(1) != 1 and columns < rows:
        return torch.ops.trl_explore.onednn_mm(right.T.contiguous(), left.T).T.contiguous()
    return torch.ops.trl_explore.onednn_mm(left.contiguous(), right)


def _onednn_mm(left: Tensor, right: Tensor) -> Tensor:
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(left, weight, None, "none", [], "")


# An operator of our own, since Inductor takes oneDNN's only for frozen weights.
_library = torch.library.Library("trl_explore", "FRAGMENT")
_library.define("onednn_mm(Tensor left, Tensor right) -> Tensor")
_library.impl("onednn_mm", _onednn_mm, "CPU")
torch.library.register_fake(
    "trl_explore::onednn_mm", lambda left, right: left.new_empty(len(left), right.shape[1])
)
