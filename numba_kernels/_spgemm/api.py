"""`nk.spgemm` and `nk.masked_spgemm`: checks, and the choice of kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .._runtime import Call
from .._runtime.settings import current_backend
from .._sparse.assembly import keep_only
from .._sparse.csr import Csr, deliver_rows, rows_here, source_of, transposed_rows
from .._sparse.semiring import Semiring, compiled, element
from .._sparse.sources import check_storable
from ..device._csr import CsrMatrix
from . import full, full_cpu
from .config import SpgemmConfig, config_of
from .kernels.gustavson import FullProduct
from .launch import masked_values
from .room import Room


def spgemm(
    a: Any,
    b: Any,
    *,
    semiring: str | Semiring = "plus_times",
    mask: Any = None,
    complement: bool = False,
    transpose_b: bool = False,
    out_dtype: Any = None,
    stream: Any = None,
) -> Any:
    """`a @ b` for two sparse matrices, with an entry wherever a `k` is shared, even if its sum is 0.

    A result that cannot fit is a `MemoryError` with its size. The call waits for the number of entries.

    Parameters
    ----------
    a, b : sparse matrices of SciPy, CuPy or PyTorch, or `Csr`
        The result is CSR with sorted rows, of `a`'s kind.
    mask : sparse matrix, optional
        Form only the entries that it has, whatever their values.
    complement : bool
        Form only the entries that `mask` lacks.
    transpose_b : bool
        Form `a @ b.T`.
    semiring, out_dtype, stream
        As for `masked_spgemm`.
    """
    if mask is not None and not complement:
        options: Any = {"transpose_b": transpose_b, "out_dtype": out_dtype, "stream": stream}
        return masked_spgemm(a, b, mask, semiring=semiring, empty="drop", **options)
    if mask is None and complement:
        raise ValueError("complement is True but mask is None; expected a mask to take the complement of")
    left = source_of("a", a)
    right = left if b is a else source_of("b", b)
    pattern = left if mask is None or mask is a else source_of("mask", mask, reads_values=False)
    shape = left.shape[0], right.shape[0 if transpose_b else 1]
    check_shapes(left.shape, right.shape, shape if mask is None else pattern.shape, bool(transpose_b))
    ring, identity, dtype = compiled(
        semiring, np.promote_types(left.values.dtype, right.values.dtype), out_dtype
    )
    check_storable(dtype)
    config = SpgemmConfig(ring, mask is not None, fills=False)
    is_bare = mask is stream is None and not transpose_b and dtype == ring.dtype
    if is_bare and _is_held_here(a) and _is_held_here(b) and current_backend() == "cpu":
        # Nothing has to be checked or moved, and finding that out takes longer than a small product.
        product = FullProduct(config, a._rows, b._rows, a._rows, identity)
        return Csr._of(full_cpu.full_product(product, Room(None, dtype), shape[1]), shape)
    like = next((source for source in (left, right, pattern) if source.values.device is not None), left)

    with Call(stream, *left.tensors, *right.tensors, *pattern.tensors) as call:
        a, b, excluded = rows_here(call, left, right, pattern)
        b = transposed_rows(call, right, b) if transpose_b else b
        excluded = replace(excluded, count=np.int32(0)) if mask is None else excluded
        product = FullProduct(config, a, b, excluded, identity)
        if call.backend == "cpu":
            rows = full_cpu.full_product(product, Room(None, dtype), shape[1])
        else:
            rows = full.full_product(call, product, Room(call.device, dtype))
        return deliver_rows(call, replace(rows, values=call.packed(rows.values, dtype)), shape, like, True)


def _is_held_here(matrix: Any) -> bool:
    return type(matrix) is Csr and matrix._rows.values.device is None


def masked_spgemm(
    a: Any,
    b: Any,
    mask: Any,
    *,
    semiring: str | Semiring = "plus_times",
    transpose_b: bool = False,
    select: str | Callable[[Any], Any] | None = None,
    init: Any = None,
    empty: str = "init",
    out_dtype: Any = None,
    stream: Any = None,
) -> Any:
    """`a @ b` at the stored entries of `mask` only. The full product is never formed.

    Each entry starts as `init`. If `select(mask value)`, it becomes `add(entry, multiply(a[i, k], b[k, j]))`
    for each `k` stored in both, in rising order unless the semiring may be reordered.

    Parameters
    ----------
    a, b, mask : sparse matrices of SciPy, CuPy or PyTorch, or `Csr`
        The result is CSR, of `a`'s kind. A `Csr` is not checked again, and can stay on the GPU.
    semiring : str or Semiring
        "plus_times", "plus_pair" (counts, as int64), "min_plus", "max_plus", "max_times", "max_min",
        "min_max" or "or_and" (gives bool).
    transpose_b : bool
        Form `a @ b.T`. This is the faster form: the other transposes `b` first.
    select : None, "nonzero", "positive" or a function of one number
        None takes every stored entry, stored zeros too.
    init : number, optional
        The semiring's identity by default.
    empty : "init" or "drop"
        "init" keeps the mask's pattern. "drop" leaves out the entries that were not selected or have no
        shared `k`, and waits for their number.
    out_dtype : optional
        The result's type, in which the semiring computes too.
    stream : optional
        By default, the current stream of the arrays' library.
    """
    left = source_of("a", a)
    right = left if b is a else source_of("b", b)
    pattern = left if mask is a else right if mask is b else source_of("mask", mask)
    check_shapes(left.shape, right.shape, pattern.shape, bool(transpose_b))
    check_empty(empty)
    ring, identity, dtype = compiled(
        semiring, np.promote_types(left.values.dtype, right.values.dtype), out_dtype
    )
    check_storable(dtype)
    init = identity if init is None else element("init", init, ring.dtype)
    config = config_of(ring, select, pattern.values.dtype, empty == "drop")
    like = next((source for source in (left, right, pattern) if source.values.device is not None), left)

    with Call(stream, *left.tensors, *right.tensors, *pattern.tensors) as call:
        a, b, mask = rows_here(call, left, right, pattern)
        if not transpose_b:
            b = transposed_rows(call, right, b)
        values = call.empty(mask.columns.shape, ring.dtype, lasting=True)
        found = masked_values(call, config, (a, b), mask, init, identity, values)
        result = CsrMatrix(mask.count, mask.starts, mask.columns, call.packed(values, dtype))
        return deliver_rows(
            call, keep_only(call, result, found) if config.drops else result, pattern.shape, like
        )


def check_empty(empty: Any) -> None:
    if not isinstance(empty, str) or empty not in ("init", "drop"):
        raise ValueError(f"empty is {empty!r}; expected 'init' or 'drop'")


def check_shapes(a: tuple[int, int], b: tuple[int, int], mask: tuple[int, int], transpose_b: bool) -> None:
    inner, cols = b[::-1] if transpose_b else b
    if inner != a[1]:
        axis = "columns, with transpose_b=True" if transpose_b else "rows"
        raise ValueError(f"a has shape {a} and b {b}; expected b to have {a[1]} {axis}")
    if mask != (a[0], cols):
        raise ValueError(f"mask has shape {mask}; expected {(a[0], cols)}, the shape of the product")
