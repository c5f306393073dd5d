"""CSR times dense and the sampled product on the CPU. A row is summed from left to right."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._compiler import native
from .._dtypes import round_to_tf32
from .._runtime import Call, Tensor, in_parallel
from .._sparse.semiring import CompiledSemiring
from ..device._csr import CsrMatrix
from .config import Options
from .launch import Operands

_GRAIN = 2**21  # multiplications that pay for a thread
_ENTRY = 6  # what reading an entry costs, in those
_KNOWN_WIDTHS = 1, 2, 4, 8, 16, 32
_PARTS = 8  # of a dot product, which are summed apart so that they fill a vector register


def _spmm_loop(dtype: np.dtype, add: Any, multiply: Any, masks: bool, known: int) -> Any:
    """`known` is the width, or 0. A short loop is much faster with a constant length."""
    cast = dtype.type

    def loop(
        first: int, last: int, starts: Any, columns: Any, values: Any,
        width: int, wanted: Any, identity: Any, b: Any, sums: Any,
    ) -> None:  # fmt: skip
        def step(total: Any, x: Any, y: Any) -> Any:
            return cast(add(cast(total), cast(multiply(cast(x), cast(y)))))

        width = width if known == 0 else known
        for row in range(first, last):
            start, stop = starts[row], starts[row + 1] if not masks or wanted[row] else starts[row]
            if known == 1:
                total = cast(identity[0])
                for i in range(start, stop):
                    total = step(total, values[i], b[columns[i]])
                sums[row] = total
                continue
            here = row * width
            for j in range(width):
                sums[here + j] = identity[0]
            rest = stop - (stop - start) % 4
            for i in range(start, rest, 4):  # so that a sum is loaded and stored once for four terms
                w, x, y, z = values[i], values[i + 1], values[i + 2], values[i + 3]
                p, q = columns[i] * width, columns[i + 1] * width
                r, s = columns[i + 2] * width, columns[i + 3] * width
                for j in range(width):
                    total = step(step(sums[here + j], w, b[p + j]), x, b[q + j])
                    sums[here + j] = step(step(total, y, b[r + j]), z, b[s + j])
            for i in range(rest, stop):
                w, p = values[i], columns[i] * width
                for j in range(width):
                    sums[here + j] = step(sums[here + j], w, b[p + j])

    return loop


def _factor(tensor: Tensor, dtype: np.dtype, conjugates: bool, tf32: bool) -> np.ndarray:
    with np.errstate(all="ignore"):
        array = np.ascontiguousarray(round_to_tf32(tensor.numpy()) if tf32 else tensor.numpy(), dtype)
    return array.conj() if conjugates else array


def _over_rows(name: str, rows: CsrMatrix, width: int, loop: Any) -> Callable[..., None]:
    count = int(rows.count)
    grain = count * _GRAIN // ((rows.columns.size + count) * (width + _ENTRY) + 1) + 1
    return partial(in_parallel, name, count, loop, grain)


def multiplier(
    ring: CompiledSemiring, identity: Any, a: CsrMatrix, values: Any, width: int, wanted: Any = None
) -> Callable[..., None]:
    """A function of b and the result, which are contiguous and of the semiring's type."""
    constants = ring.dtype, ring.add, ring.multiply, wanted is not None, width * (width in _KNOWN_WIDTHS)
    args = a.starts, a.columns, values, width, a.starts if wanted is None else wanted, np.array([identity])
    return _over_rows("csr_spmm_cpu", a, width, native(_spmm_loop, constants, *args, later=(ring.dtype,) * 2))


def spmm(call: Call, ring: CompiledSemiring, options: Options, operands: Operands) -> None:
    a, b, mask, identity = operands.a, operands.b, operands.mask, operands.identity
    out = operands.out.numpy()
    if ring.reads_values:
        values = _factor(a.values, ring.dtype, options.conj_a, options.tf32)
        right = _factor(b, ring.dtype, options.conj_b, options.tf32)
    else:
        values, right = np.zeros(a.values.shape, ring.dtype), np.zeros(b.shape, ring.dtype)
    selected = np.ones((1, 1), bool) if mask is None else mask.numpy() != options.complement
    is_direct = out.dtype == ring.dtype and out.flags.c_contiguous and not (options.adds_old or options.masks)
    sums = out if is_direct else np.empty(out.shape, ring.dtype)
    multiplier(ring, identity, a, values, b.shape[1], selected.any(1) if options.masks else None)(right, sums)
    with np.errstate(all="ignore"):
        if options.scales:
            sums *= operands.alpha
        if options.adds_old:
            sums += operands.beta * out.astype(ring.dtype)
        if options.masks and not options.keeps_old:
            out[...] = identity
        if not is_direct:
            np.copyto(out, sums, "unsafe", selected if options.masks else True)


def _sddmm_loop(dtype: np.dtype) -> Any:
    cast = dtype.type

    def loop(first: int, last: int, starts: Any, columns: Any, depth: int, x: Any, y: Any, out: Any) -> None:
        whole = depth - depth % _PARTS
        for row in range(first, last):
            for entry in range(starts[row], starts[row + 1]):
                here, there = row * depth, columns[entry] * depth
                s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = cast(0)
                for k in range(0, whole, _PARTS):
                    i, j = here + k, there + k
                    s0, s1 = s0 + x[i] * y[j], s1 + x[i + 1] * y[j + 1]
                    s2, s3 = s2 + x[i + 2] * y[j + 2], s3 + x[i + 3] * y[j + 3]
                    s4, s5 = s4 + x[i + 4] * y[j + 4], s5 + x[i + 5] * y[j + 5]
                    s6, s7 = s6 + x[i + 6] * y[j + 6], s7 + x[i + 7] * y[j + 7]
                total = ((s0 + s4) + (s2 + s6)) + ((s1 + s5) + (s3 + s7))
                for k in range(whole, depth):
                    total += x[here + k] * y[there + k]
                out[entry] = cast(total)

    return loop


def sampler(pattern: CsrMatrix, depth: int, sums: np.dtype, result: np.dtype) -> Callable[..., None]:
    """A function of x and y, which are contiguous and of the type of the `sums`, and the result's values."""
    loop = native(_sddmm_loop, (sums,), pattern.starts, pattern.columns, depth, later=(sums, sums, result))
    return _over_rows("csr_sddmm_cpu", pattern, depth, loop)


def sddmm(call: Call, dtype: np.dtype, tf32: bool, out: CsrMatrix, x: Tensor, y: Tensor) -> None:
    left, right = (_factor(each, dtype, False, tf32) for each in (x, y))
    sampler(out, x.shape[1], dtype, out.values.dtype)(left, right, out.values.numpy())
