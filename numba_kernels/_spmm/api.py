"""`nk.spmm` and `nk.sddmm`."""

from typing import Any

from .._dtypes import FLOAT8
from .._runtime import Fixed, Result, check_lengths, check_product, device_of, open_call, prepared, view
from . import cpu, launch_sddmm
from .container import BlockedEll
from .pattern import opened
from .product import product_with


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
    _require_blocked("a", a)
    listing = a._pattern.beside(values := a._values, stream)
    is_bare = out is out_dtype is stream is None and conj_a is False and type(alpha) is type(beta) is int
    if is_bare and (alpha, beta, trans_b, precision) == (1, 0, "N", "ieee"):
        return product_with(listing, values, b)  # each option that is passed costs a tenth of a microsecond
    return product_with(
        listing, values, b, False, alpha, beta, out, conj_a, trans_b, out_dtype, precision, stream=stream
    )


def sddmm(
    pattern: BlockedEll, x: Any, y: Any, *, out_dtype: Any = None, precision: str = "ieee", stream: Any = None
) -> BlockedEll:
    """`x @ y.T` at the blocks of `pattern` only, as a `BlockedEll` with the same `columns`.

    For `c = a @ b`, the gradient of `a.values` is `sddmm(a, dc, b).values`. Padding, and whatever lies past
    a ragged edge, is 0. Each copy of a repeated block gets the whole product.

    Parameters
    ----------
    pattern : BlockedEll
        Its values are not read.
    x, y : matrices with as many rows as `pattern` has rows and columns, or two such vectors
        The new values are of `x`'s library. The types are `spmm`'s.
    out_dtype, precision, stream
        As for `matmul`.
    """
    _require_blocked("pattern", pattern)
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
    stream: Any,
) -> Any:
    """The result's values, which have `width` columns."""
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
        if result.tensor.size:
            factors = [call.input(t) if depth else call.input(t).with_axis(1) for t in (left, right)]
            run = cpu.sddmm if call.backend == "cpu" else launch_sddmm.sddmm
            run(call, product, facts, factors[0], factors[1], result.tensor, call.input(index))
        return result.deliver()


def _require_blocked(name: str, value: Any) -> None:
    if not isinstance(value, BlockedEll):
        raise TypeError(
            f"{name} is a {type(value).__name__}; expected a BlockedEll (see BlockedEll.from_scipy)"
        )
