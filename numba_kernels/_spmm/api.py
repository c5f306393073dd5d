"""`nk.spmm` and `nk.sddmm`."""

from typing import Any

from .. import _csrmm
from .._csrmm import plain
from .._dtypes import FLOAT8
from .._runtime import Fixed, Result, check_lengths, check_product, device_of, open_call, prepared, view
from .._sparse import Csr, Semiring
from .._sparse.sources import is_sparse
from . import cpu, launch_sddmm
from .container import BlockedEll
from .pattern import opened
from .product import product_with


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
) -> Any:
    """`alpha * op(a) @ op(b) + beta * out` for a sparse `a` and a dense matrix or vector `b`.

    Parameters
    ----------
    a : BlockedEll, `Csr`, or a sparse matrix of SciPy, CuPy or PyTorch
        All but the first are multiplied as CSR.
    b : array of any supported library, in row or column order
        The types are `matmul`'s without float8; mixed ones are promoted.
    semiring : str or Semiring
        For CSR, as in `masked_spgemm`. Each result is the sum over a row's stored entries, or the identity.
        It computes in the result's type. `alpha` and `beta` need "plus_times".
    mask : boolean array of the result's shape, optional
        For CSR. Where it is false, no work is done, and the result is `out`'s old value or the identity.
    complement : bool
        The same where the mask is true.
    conj_a : bool
        Use the complex conjugate of `a`.
    trans_b : "N", "T" or "C"
        Use `b` as it is, its transpose, or its conjugate transpose.
    alpha, beta, out, out_dtype, precision, stream
        As for `matmul`.
    """
    is_bare = out is out_dtype is stream is None and conj_a is False and type(alpha) is type(beta) is int
    is_bare = is_bare and (alpha, beta, trans_b, precision) == (1, 0, "N", "ieee")
    if not isinstance(a, BlockedEll):
        is_bare = is_bare and mask is None and complement is False
        if is_bare and type(a) is Csr and (product := plain.spmm(a, b, semiring)) is not None:
            return product
        _require_csr("a", a)
        return _csrmm.spmm(
            a, b, semiring=semiring, mask=mask, complement=complement, alpha=alpha, beta=beta, out=out,
            conj_a=conj_a, trans_b=trans_b, out_dtype=out_dtype, precision=precision, stream=stream,
        )  # fmt: skip
    refuse_csr_options(semiring, mask, complement)
    listing = a._pattern.beside(values := a._values, stream)
    if is_bare:
        return product_with(listing, values, b)  # each option that is passed costs a tenth of a microsecond
    return product_with(
        listing, values, b, False, alpha, beta, out, conj_a, trans_b, out_dtype, precision, stream=stream
    )


def sddmm(
    pattern: Any, x: Any, y: Any, *, out_dtype: Any = None, precision: str = "ieee", stream: Any = None
) -> Any:
    """`x @ y.T` at the blocks of `pattern` only, as a `BlockedEll` with the same `columns`.

    For `c = a @ b`, the gradient of `a.values` is `sddmm(a, dc, b).values`. Padding, and whatever lies past
    a ragged edge, is 0. Each copy of a repeated block gets the whole product.

    Parameters
    ----------
    pattern : BlockedEll, `Csr`, or a sparse matrix of SciPy, CuPy or PyTorch
        Its values are not read. All but the first give a CSR matrix of their own kind, with the same entries.
    x, y : matrices with as many rows as `pattern` has rows and columns, or two such vectors
        The new values are of `x`'s library. The types are `spmm`'s.
    out_dtype, precision, stream
        As for `matmul`.
    """
    if not isinstance(pattern, BlockedEll):
        is_bare = out_dtype is stream is None and type(precision) is str and precision == "ieee"
        if is_bare and type(pattern) is Csr and (sampled := plain.sddmm(pattern, x, y)) is not None:
            return sampled
        _require_csr("pattern", pattern)
        return _csrmm.sddmm(pattern, x, y, out_dtype=out_dtype, precision=precision, stream=stream)
    stored, blocks = pattern._values, pattern._pattern
    # The pattern's values are not read, but have a say in where the result goes if x and y are on the host.
    first = x if device_of("x", x) is not None else y if device_of("y", y) is not None else stored
    listing, place = blocks.beside(first, stream), stored if first is stored else None
    values = sampled_values(listing, x, y, place, stored.shape[1], out_dtype, precision, stream=stream)
    return BlockedEll._of(blocks, values)


@prepared
def sampled_values(
    listing: Fixed,
    x: Any,
    y: Any,
    place: Any,
    width: int,
    out_dtype: Any,
    precision: str,
    *,
    out: Any = None,
    with_sums: bool = False,
    stream: Any,
) -> Any:
    """The result's values, which have `width` columns.

    `with_sums` gives a tuple instead, in which the sums of x's rows follow if the kernel can form them too.
    """
    left, right, (facts, index) = view("x", x), view("y", y), opened(listing)
    check_lengths(x=left.shape, y=right.shape)
    (rows, cols), depth = facts.shape, left.shape[1:]
    if len(depth) > 1 or left.shape != (rows, *depth) or right.shape != (cols, *depth):
        found = f"x has shape {left.shape} and y {right.shape}"
        raise ValueError(
            f"{found}; expected ({rows}, n) and ({cols}, n), for a pattern of shape {facts.shape}"
        )
    for name, tensor in (("x", left), ("y", right)):
        if tensor.dtype in FLOAT8:
            raise TypeError(f"{name} is {tensor.dtype}; expected a wider type, since sddmm has no float8")
    shape = facts.block_rows * facts.size, width
    product = check_product(left.dtype, right.dtype, shape, 1, 0, None, out_dtype, precision, "xy")
    stored = None if place is None else view("pattern.values", place, detached=True)
    with open_call(stream, left, right, stored, index) as call:
        result = Result(call, shape, product.result, out, None if out is None else view("out", out))
        sums: list[Result] = []
        if result.tensor.size:
            left, right = (call.input(t) if depth else call.input(t).with_axis(1) for t in (left, right))
            args = call, product, facts, left, right, result.tensor, call.input(index)
            if call.backend == "cpu":
                cpu.sddmm(*args)
            else:
                sums = launch_sddmm.sddmm(*args, with_sums)
        return tuple(each.deliver() for each in (result, *sums)) if with_sums else result.deliver()


def _require_csr(name: str, value: Any) -> None:
    if not (isinstance(value, Csr) or is_sparse(value)):
        expected = "a BlockedEll, a Csr, or a sparse matrix of SciPy, CuPy or PyTorch"
        raise TypeError(f"{name} is a {type(value).__name__}; expected {expected}")


def refuse_csr_options(semiring: Any, mask: Any, complement: Any) -> None:
    if semiring != "plus_times" or mask is not None or complement:
        raise ValueError("a is Blocked-ELL; expected CSR, which alone takes semiring, mask and complement")
