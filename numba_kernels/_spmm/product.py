"""The checks and the call behind `spmm`, `@`, `matvec` and `rmatvec`."""

import math
from typing import Any

import numpy as np

from .._dtypes import FLOAT8
from .._runtime import Fixed, Result, Tensor, as_flag, check_lengths, check_product, open_call, prepared, view
from .._runtime.products import rank
from . import cpu, launch
from .operands import Operands, Options
from .pattern import Pattern, opened


def multiply(pattern: Pattern, values: Any, b: Any, *, transposed: bool = False, **options: Any) -> Any:
    listing = (pattern.by_columns if transposed else pattern).beside(values, options.get("stream"))
    return product_with(listing, values, b, transposed, **options)


@prepared
def product_with(
    listing: Fixed,
    values: Any,
    b: Any,
    transposed: bool = False,
    alpha: complex = 1,
    beta: complex = 0,
    out: Any = None,
    conj_a: bool = False,
    trans_b: str = "N",
    out_dtype: Any = None,
    precision: str = "ieee",
    by_rows: bool = False,
    bias: Any = None,
    *,
    stream: Any = None,
) -> Any:
    """With `by_rows`, `b` and the result hold their vectors in their rows: both are transposed.

    `bias` is a vector that is added to each of the result's.
    """
    if not (isinstance(trans_b, str) and trans_b in ("N", "T", "C")):
        raise ValueError(f"trans_b is {trans_b!r}; expected 'N', 'T' or 'C'")
    stored, dense, target = view("a.values", values), view("b", b), None if out is None else view("out", out)
    facts, index = opened(listing)
    shape = (
        _shape_by_rows(facts.shape, dense.shape)
        if by_rows
        else result_shape(facts.shape, dense.shape, trans_b)
    )
    if dense.dtype in FLOAT8:
        raise TypeError(f"b is {dense.dtype}; expected a wider type, since spmm has no float8")
    product = check_product(stored.dtype, dense.dtype, shape, alpha, beta, target, out_dtype, precision)
    added = None if bias is None else _checked_bias(bias, facts.shape[0], product.result)
    conjugates = as_flag(conj_a) and stored.dtype.kind == "c", trans_b == "C" and dense.dtype.kind == "c"
    options = Options(product, facts, *conjugates, transposed)
    with open_call(stream, dense, stored, target, added, index) as call:
        result = Result(call, shape, product.result, out, target, keep_old=product.beta != 0)
        if math.prod(shape):
            dense, into = call.input(dense), result.tensor
            if dense.ndim == 1:
                dense, into = dense.with_axis(1), into.with_axis(1)
            elif by_rows:
                dense, into = dense.transposed(), into.transposed()
            elif trans_b != "N":
                dense = dense.transposed()
            added = added and call.input(added).with_axis(1).broadcast_to(into.shape)
            operands = Operands(call.input(stored), dense, into, call.input(index), added)
            (cpu if call.backend == "cpu" else launch).spmm(call, options, operands)
        return result.deliver()


def _checked_bias(bias: Any, rows: int, result: np.dtype) -> Tensor:
    added = view("bias", bias)
    if added.shape != (rows,):
        raise ValueError(f"bias has shape {added.shape}; expected ({rows},)")
    if added.dtype in FLOAT8 or rank(added.dtype) > rank(result):
        raise TypeError(f"bias is {added.dtype}; expected a type that can be added to {result}")
    return added


def _shape_by_rows(a: tuple[int, int], x: tuple[int, ...]) -> tuple[int, ...]:
    check_lengths(x=x)
    if len(x) not in (1, 2) or x[-1] != a[1]:
        raise ValueError(f"x has shape {x}; expected a vector or a matrix with a last axis of {a[1]}")
    return (*x[:-1], a[0])


def result_shape(a: tuple[int, int], b: tuple[int, ...], trans_b: str) -> tuple[int, ...]:
    check_lengths(b=b)
    if len(b) not in (1, 2):
        raise ValueError(f"b has shape {b}; expected a vector or a matrix")
    rows, *cols = b if trans_b == "N" else b[::-1]
    if rows != a[1]:
        raise ValueError(
            f"op(a) has shape {a} and b {b}, with trans_b={trans_b!r}; expected op(b) to have {a[1]} rows"
        )
    return (a[0], *cols)
