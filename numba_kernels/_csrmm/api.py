"""`nk.spmm` and `nk.sddmm` for a CSR operand: checks, and the choice of backend."""

import operator
from typing import Any

from .. import _dtypes
from .._runtime import (
    Call,
    Fixed,
    Result,
    Shape,
    Tensor,
    as_flag,
    check_lengths,
    check_out,
    check_product,
    open_call,
    prepared,
    view,
)
from .._sparse.csr import Csr, deliver_rows, rows_here, source_of, transposed_rows
from .._sparse.semiring import CompiledSemiring, Semiring, check_semiring, compiled, element
from .._sparse.sources import Source, check_storable
from ..device._csr import CsrMatrix
from . import cpu, launch
from .config import Options
from .launch import Operands


def spmm(
    a: Any,
    b: Any,
    *,
    semiring: str | Semiring = "plus_times",
    mask: Any = None,
    complement: bool = False,
    alpha: complex = 1,
    beta: complex = 0,
    out: Any = None,
    conj_a: bool = False,
    trans_b: str = "N",
    out_dtype: Any = None,
    precision: str = "ieee",
    stream: Any = None,
    transposed: bool = False,
) -> Any:
    """As `nk.spmm`; with `transposed`, for the transpose of `a`."""
    options = mask, complement, alpha, beta, out, conj_a, trans_b, out_dtype, precision
    check_semiring(semiring)
    if type(a) is not Csr or transposed or (held := a._settled) is None:
        return _spmm(source_of("a", a), b, semiring, *options, stream=stream, transposed=transposed)
    if isinstance(semiring, Semiring):
        return _spmm_of_held(held, b, _fields(semiring), *options, stream=stream)
    if not (all(map(operator.is_, options, _USUAL)) and stream is None):
        return _spmm_of_held(held, b, semiring, *options, stream=stream)
    return _spmm_of_held(held, b, semiring)  # each option that is passed costs time


_USUAL = None, False, 1, 0, None, False, "N", None, "ieee"
_fields = operator.attrgetter("add", "multiply", "identity", "reorder")


@prepared
def _spmm_of_held(held: Fixed, b: Any, semiring: Any, *options: Any, stream: Any = None) -> Any:
    """A `Csr` needs no check of its own, so the whole call can be prepared. A `Semiring` comes in parts."""
    if type(semiring) is tuple:
        semiring = Semiring(semiring[0], semiring[1], semiring[2], reorder=semiring[3])
    return _spmm(Source("a", "csr", "csr", *held.value), b, semiring, *options or _USUAL, stream=stream)


def _spmm(
    source: Source, b: Any, semiring: Any, mask: Any, complement: Any, alpha: Any, beta: Any, out: Any,
    conj_a: Any, trans_b: str, out_dtype: Any, precision: str, *, stream: Any, transposed: bool = False,
) -> Any:  # fmt: skip
    dense, complement = view("b", b), as_flag(complement)
    target, selected = (None if x is None else view(name, x) for name, x in (("out", out), ("mask", mask)))
    shape = result_shape(source.shape[::-1] if transposed else source.shape, dense, trans_b)
    if target is not None:
        check_out(target, shape)
    check_mask(selected, complement, shape)
    if precision not in ("ieee", "tf32"):
        raise ValueError(f"precision is {precision!r}; expected 'ieee' or 'tf32'")
    factors = _dtypes.promote(source.values.dtype, dense.dtype)
    name, wished = ("out_dtype", out_dtype) if target is None else ("out", target.dtype)
    ring, identity, dtype = compiled(semiring, factors, wished, name)
    alpha, beta = check_scalars(semiring, ring, alpha, beta, out is not None)
    options = Options(
        conj_a=as_flag(conj_a) and source.values.dtype.kind == "c",
        conj_b=trans_b == "C" and dense.dtype.kind == "c",
        tf32=precision == "tf32" and factors == _dtypes.float32 and ring.dtype.kind in "fc",
        scales=bool(alpha != 1),
        adds_old=bool(beta != 0),
        masks=mask is not None,
        complement=complement,
        keeps_old=mask is not None and out is not None,
    )
    with open_call(stream, dense, *source.tensors, target, selected) as call:
        (rows,) = rows_here(call, source)
        rows = transposed_rows(call, source, rows) if transposed else rows
        result = Result(call, shape, dtype, out, target, keep_old=options.adds_old or options.keeps_old)
        if result.tensor.size:
            right = _as_matrix(call.input(dense))
            right = right.transposed() if trans_b != "N" and len(shape) == 2 else right
            where = None if selected is None else _as_matrix(call.input(selected))
            operands = Operands(rows, right, _as_matrix(result.tensor), where, identity, alpha, beta)
            (cpu if call.backend == "cpu" else launch).spmm(call, ring, options, operands)
        return result.deliver()


def multiply(call: Call, semiring: str | Semiring, a: CsrMatrix, vector: Tensor, out: Tensor) -> None:
    """out = a @ vector within a call, in `out`'s type. All three are where the backend computes."""
    ring, identity, _ = compiled(semiring, out.dtype)
    if out.size:
        operands = Operands(a, vector.with_axis(1), out.with_axis(1), None, identity, identity, identity)
        (cpu if call.backend == "cpu" else launch).spmm(call, ring, Options(), operands)


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.with_axis(1) if tensor.ndim == 1 else tensor


def result_shape(a: tuple[int, int], b: Tensor, trans_b: str) -> Shape:
    if not (isinstance(trans_b, str) and trans_b in ("N", "T", "C")):
        raise ValueError(f"trans_b is {trans_b!r}; expected 'N', 'T' or 'C'")
    if b.dtype in _dtypes.FLOAT8:
        raise TypeError(f"b is {b.dtype}; expected a wider type, since spmm has no float8")
    check_lengths(b=b.shape)
    if b.ndim not in (1, 2):
        raise ValueError(f"b has shape {b.shape}; expected a vector or a matrix")
    rows, *cols = b.shape if trans_b == "N" else b.shape[::-1]
    if rows != a[1]:
        found = f"a has shape {a} and b {b.shape}, with trans_b={trans_b!r}"
        raise ValueError(f"{found}; expected op(b) to have {a[1]} rows")
    return (a[0], *cols)


def check_mask(mask: Tensor | None, complement: Any, shape: Shape) -> None:
    if mask is None:
        if complement:
            raise ValueError("complement is True but mask is None; expected a mask to take the complement of")
    elif mask.dtype != _dtypes.bool_:
        raise TypeError(f"mask is {mask.dtype}; expected bool")
    elif mask.shape != shape:
        raise ValueError(f"mask has shape {mask.shape}; expected {shape}, the shape of the result")


def check_scalars(semiring: Any, ring: CompiledSemiring, alpha: Any, beta: Any, has_out: bool) -> Any:
    """`alpha` and `beta` in the type of the sums."""
    alpha, beta = _dtypes.number("alpha", alpha), _dtypes.number("beta", beta)
    for name, value, usual in (("alpha", alpha, 1), ("beta", beta, 0)):
        if value != usual and semiring != "plus_times":
            raise ValueError(f"{name} is {value!r}; expected {usual}, since the semiring is not 'plus_times'")
        if value.imag and ring.dtype.kind != "c":
            raise TypeError(f"{name} is {value!r}; expected a real number, since the result is real")
    if beta != 0 and not has_out:
        raise ValueError(f"beta is {beta} but out is None; expected an array to add to")
    return element("alpha", alpha, ring.dtype), element("beta", beta, ring.dtype)


def sddmm(
    pattern: Any,
    x: Any,
    y: Any,
    *,
    out_dtype: Any = None,
    precision: str = "ieee",
    stream: Any = None,
    only_values: bool = False,
) -> Any:
    """As `nk.sddmm`; with `only_values`, the result is a dense array of `x`'s library."""
    source, left, right = source_of("pattern", pattern, reads_values=False), view("x", x), view("y", y)
    check_lengths(x=left.shape, y=right.shape)
    (rows, cols), depth = source.shape, left.shape[1:]
    if len(depth) > 1 or left.shape != (rows, *depth) or right.shape != (cols, *depth):
        found = f"x has shape {left.shape} and y {right.shape}"
        raise ValueError(f"{found}; expected ({rows}, n) and ({cols}, n), for a pattern of {source.shape}")
    for tensor in (left, right):
        if tensor.dtype in _dtypes.FLOAT8:
            raise TypeError(
                f"{tensor.name} is {tensor.dtype}; expected a wider type, since sddmm has no float8"
            )
    product = check_product(left.dtype, right.dtype, (), 1, 0, None, out_dtype, precision, "xy")
    if out_dtype is not None:
        check_storable(product.result)
    dtype = _dtypes.widened(product.result)
    with Call(stream, left, right, *source.tensors) as call:
        (stored,) = rows_here(call, source)
        result = Result(call, stored.columns.shape, dtype) if only_values else None
        values = result.tensor if result else call.empty(stored.columns.shape, dtype, lasting=True)
        sampled = CsrMatrix(stored.count, stored.starts, stored.columns, values)
        if values.size:
            factors = [_as_matrix(call.input(each)) for each in (left, right)]
            sums = _dtypes.promote(product.accumulator, dtype)
            (cpu if call.backend == "cpu" else launch).sddmm(call, sums, product.tf32, sampled, *factors)
        return result.deliver() if result else deliver_rows(call, sampled, source.shape, source)
