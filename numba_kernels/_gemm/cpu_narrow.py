"""A few rows times a 16-bit weight on the CPU. To widen all of it would take longer than the product."""

import math
from typing import Any

import numba
import numpy as np

from .. import _dtypes
from .._compiler import ceil_div, half_widener, native
from .._runtime import core_count, in_parallel
from .operands import Gemm

_MOST_ROWS, _LEAST_ELEMENTS = 16, 2**18
_PARTS = (
    8  # of k, where the weight is stored by rows; a constant, so that the bits do not depend on the cores
)


def _widening(is_bfloat16: bool) -> Any:
    """From bits to float32, by an instruction or by arithmetic that the compiler can vectorise."""

    def bfloat16(bits: Any) -> Any:
        return np.uint32(np.uint32(bits) << np.uint32(16)).view(np.float32)

    def float16(bits: Any) -> Any:
        size = np.int32(bits & 0x7FFF)
        normal = np.int32(np.int32(size << 13) + np.int32(0x70000000 if size >= 0x7C00 else 0x38000000))
        value = np.float32(size) * np.float32(2.0**-24) if size < 0x400 else normal.view(np.float32)
        return -value if bits >= 0x8000 else value

    return numba.njit(bfloat16) if is_bfloat16 else half_widener() or numba.njit(float16)


def _by_columns(is_bfloat16: bool) -> Any:
    widen = _widening(is_bfloat16)

    @numba.njit(fastmath={"reassoc", "contract"})
    def dot(x: Any, first: int, bits: Any, start: int, k: int) -> Any:
        total = np.float32(0)
        for place in range(k):
            total += x[first + place] * widen(bits[start + place])
        return total

    def loop(start: int, stop: int, x: Any, bits: Any, stride: int, m: int, n: int, k: int, out: Any) -> None:
        for col in range(start, stop):
            for row in range(m):
                out[row * n + col] = dot(x, row * k, bits, col * stride, k)

    return loop


def _by_rows(is_bfloat16: bool) -> Any:
    widen = _widening(is_bfloat16)

    def loop(start: int, stop: int, x: Any, bits: Any, stride: int, m: int, n: int, k: int, out: Any) -> None:
        for part in range(start, stop):
            for line in range(part * k // _PARTS, (part + 1) * k // _PARTS):
                for row in range(m):
                    factor, first = x[row * k + line], (part * m + row) * n
                    for col in range(n):
                        out[first + col] += factor * widen(bits[line * stride + col])

    return loop


def product(gemm: Gemm) -> np.ndarray | None:
    """a @ b in float32; None if the product is not of this kind."""
    x, weight = gemm.a, gemm.b
    if flips := weight.without_repeats().size < x.without_repeats().size:
        x, weight = weight.transposed(), x.transposed()
    (k, n), m, stored = weight.shape[-2:], math.prod(x.shape[:-1]), weight.without_repeats()
    if not (weight.dtype in _dtypes.HALVES and gemm.product.accumulator == _dtypes.float32):
        return None
    if gemm.product.tf32 or m > _MOST_ROWS or stored.size != k * n or stored.shape[-2:] != (k, n):
        return None
    down, across = weight.steps[-2:]
    if k * n < _LEAST_ELEMENTS or 1 not in (down, across):
        return None
    bits, rows = stored.numpy().view(np.uint16), np.ascontiguousarray(x.numpy(), np.float32)
    by_columns = down == 1 and (across != 1 or n == 1)
    out = np.zeros((1 if by_columns else _PARTS, m, n), np.float32)
    constants = (weight.dtype == _dtypes.bfloat16,)
    loop = native(
        _by_columns if by_columns else _by_rows,
        constants,
        rows,
        bits,
        across if by_columns else down,
        m,
        n,
        k,
        out,
    )
    count = n if by_columns else _PARTS
    in_parallel("gemv_cpu", count, loop, ceil_div(count, min(core_count(), k * n // _LEAST_ELEMENTS)))
    sums = out.sum(0).reshape(*x.shape[:-1], n)
    return sums.swapaxes(-1, -2) if flips else sums
