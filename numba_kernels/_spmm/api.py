"""`nk.spmm`: checks, and the choice of kernel."""

import math
from typing import Any

import numpy as np

from .._dtypes import FLOAT8
from .._runtime import Call, Result, check_lengths, check_product, view
from .._sparse import BlockedEll
from ..device._matrix import matrix_of
from ..device._output import output_of
from . import cpu, plan
from .general_kernel import spmm_general
from .mma_kernel import StoredBlocks, spmm_mma
from .problem import Operands, Options


def spmm(
    a: BlockedEll,
    b: Any,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    out: Any = None,
    conj_a: bool = False,
    trans_b: str = "N",
    out_dtype: Any = None,
    precision: str = "ieee",
    stream: Any = None,
) -> Any:
    """`alpha * op(a) @ op(b) + beta * out` for a Blocked-ELL `a` and a dense matrix or vector `b`.

    Parameters
    ----------
    a : BlockedEll
    b : array of any supported library, in row or column order
        The types are `matmul`'s without float8; mixed ones are promoted.
    conj_a : bool
        Use the complex conjugate of `a`.
    trans_b : "N", "T" or "C"
        Use `b` as it is, its transpose, or its conjugate transpose.
    alpha, beta, out, out_dtype, precision, stream
        As for `matmul`.
    """
    if not isinstance(a, BlockedEll):
        raise TypeError(f"a is a {type(a).__name__}; expected a BlockedEll (see BlockedEll.from_scipy)")
    if not (isinstance(trans_b, str) and trans_b in ("N", "T", "C")):
        raise ValueError(f"trans_b is {trans_b!r}; expected 'N', 'T' or 'C'")
    values, dense, target = (
        view("a.values", a.values),
        view("b", b),
        None if out is None else view("out", out),
    )
    shape = _result_shape(a.shape, dense.shape, trans_b)
    if dense.dtype in FLOAT8:
        raise TypeError(f"b is {dense.dtype}; expected a wider type, since spmm has no float8")
    product = check_product(a.dtype, dense.dtype, shape, alpha, beta, target, out_dtype, precision)
    conjugates = bool(conj_a) and a.dtype.kind == "c", trans_b == "C" and dense.dtype.kind == "c"
    options = Options(product, a.block_size, a.index_base, *conjugates)
    with Call(stream, dense, values, target, a._columns, *a._blocks) as call:
        result = Result(call, shape, product.result, out, target, keep_old=product.beta != 0)
        if math.prod(shape):
            dense, into = call.input(dense), result.tensor
            if dense.ndim == 1:
                dense, into = dense.with_axis(1), into.with_axis(1)
            elif trans_b != "N":
                dense = dense.transposed()
            run = cpu.spmm if call.backend == "cpu" else _launch
            tensors = call.input(values), dense, into, *map(call.input, (a._columns, *a._blocks))
            call.repeatable(options, lambda *here: run(call, options, Operands(*here)), *tensors)
        return result.deliver()


def _result_shape(a: tuple[int, int], b: tuple[int, ...], trans_b: str) -> tuple[int, ...]:
    check_lengths(b=b)
    if len(b) not in (1, 2):
        raise ValueError(f"b has shape {b}; expected a vector or a matrix")
    rows, *cols = b if trans_b == "N" else b[::-1]
    if rows != a[1]:
        raise ValueError(
            f"a has shape {a} and b {b}, with trans_b={trans_b!r}; expected op(b) to have {a[1]} rows"
        )
    return (a[0], *cols)


def _launch(call: Call, options: Options, operands: Operands) -> None:
    (values, b, out, columns), product, size = operands[:4], options.product, options.block_size
    output = output_of(out, product.alpha, product.beta)
    if size % 16 == 0 and product.tensor_cores(call.arch.number):
        values = call.with_aligned_rows(values, product.factors)
        b, by_rows = call.in_either_order(b, product.factors)
        tiling = plan.mma_tiling(product.factors, size, b.shape[1], not by_rows, call.arch)
        stored = StoredBlocks(plan.BlockSize(size), operands.starts, operands.slots, operands.block_columns)
        blocks = -(-out.shape[0] // tiling.rows) * -(-b.shape[1] // tiling.cols)
        args: Any = (tiling, stored, matrix_of(values), matrix_of(b), output)
        call.launch(spmm_mma, args, blocks, tiling.threads, tiling.shared_bytes)
    else:
        general = plan.general(
            product, size, b.shape[1], out.is_column_major(), options.conj_a, options.conj_b
        )
        blocks = columns.shape[0] * -(-b.shape[1] // general.cols)
        sizes = np.int32(size), np.int32(options.index_base)
        args = (general, matrix_of(columns), matrix_of(values), *sizes, matrix_of(b), output)
        call.launch(spmm_general, args, blocks, general.rows * general.cols)
