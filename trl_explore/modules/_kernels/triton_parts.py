"""What the Triton kernels share. Each program handles one row, with the weights in registers."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def times(matrix: tl.tensor, vector: tl.tensor) -> tl.tensor:
    return tl.sum(matrix * vector[None, :], 1)


@triton.jit
def transpose_times(matrix: tl.tensor, vector: tl.tensor) -> tl.tensor:
    return tl.sum(matrix * vector[:, None], 0)


@triton.jit
def load_vector(place: tl.tensor, size: tl.tensor, block: tl.constexpr) -> tl.tensor:
    """Pad with zeros to ``block``, which is a power of two."""
    return tl.load(place + tl.arange(0, block), tl.arange(0, block) < size, 0.0)


@triton.jit
def store_vector(place: tl.tensor, vector: tl.tensor, size: tl.tensor) -> None:
    entries = tl.arange(0, vector.shape[0])
    tl.store(place + entries, vector, entries < size)


@triton.jit
def load_matrix(
    place: tl.tensor, rows: tl.tensor, columns: tl.tensor, high: tl.constexpr, wide: tl.constexpr
) -> tl.tensor:
    row, column = tl.arange(0, high)[:, None], tl.arange(0, wide)[None, :]
    return tl.load(place + row * columns + column, (row < rows) & (column < columns), 0.0)


@triton.jit
def store_matrix(place: tl.tensor, matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> None:
    row, column = tl.arange(0, matrix.shape[0])[:, None], tl.arange(0, matrix.shape[1])[None, :]
    tl.store(place + row * columns + column, matrix, (row < rows) & (column < columns))


def block_of(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


def warps_for(floats: int) -> int:
    """Return enough warps that each thread holds about 64 of these floats."""
    return min(16, triton.next_power_of_2(-(-floats // (32 * 64))))
