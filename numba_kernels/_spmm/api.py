"""`nk.spmm` and `nk.sddmm`."""

from typing import Any

from .._dtypes import FLOAT8
from .._runtime import Call, Result, check_lengths, check_product, view
from . import cpu, launch
from .container import BlockedEll
from .product import multiply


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
    return multiply(
        a._pattern, a.values, b, alpha=alpha, beta=beta, out=out, conj_a=conj_a, trans_b=trans_b,
        out_dtype=out_dtype, precision=precision, stream=stream,
    )  # fmt: skip


def sddmm(pattern: BlockedEll, x: Any, y: Any, *, out_dtype: Any = None, stream: Any = None) -> BlockedEll:
    """`x @ y.T` at the blocks of `pattern` only, as a `BlockedEll` with the same `columns`.

    For `c = a @ b`, the gradient of `a.values` is `sddmm(a, dc, b).values`. Padding, and whatever lies past
    a ragged edge, is 0. Each copy of a repeated block gets the whole product.

    Parameters
    ----------
    pattern : BlockedEll
        Its values are not read.
    x, y : matrices with as many rows as `pattern` has rows and columns, or two such vectors
        The new values are of `x`'s library. The types are `spmm`'s.
    out_dtype, stream
        As for `matmul`.
    """
    _require_blocked("pattern", pattern)
    left, right, stored = view("x", x), view("y", y), view("pattern.values", pattern.values, detached=True)
    check_lengths(x=left.shape, y=right.shape)
    (rows, cols), depth = pattern.shape, left.shape[1:]
    if len(depth) > 1 or left.shape != (rows, *depth) or right.shape != (cols, *depth):
        found = f"x has shape {left.shape} and y {right.shape}"
        raise ValueError(
            f"{found}; expected ({rows}, n) and ({cols}, n), for a pattern of shape {pattern.shape}"
        )
    for name, tensor in (("x", left), ("y", right)):
        if tensor.dtype in FLOAT8:
            raise TypeError(f"{name} is {tensor.dtype}; expected a wider type, since sddmm has no float8")
    product = check_product(left.dtype, right.dtype, stored.shape, 1, 0, None, out_dtype, "ieee", "xy")
    first = next((tensor for tensor in (left, right, stored) if tensor.device is not None), left)
    facts, index = pattern._pattern.facts, pattern._pattern.index_beside(first, stream)
    with Call(stream, left, right, stored, index) as call:
        result = Result(call, stored.shape, product.result)
        if stored.size:
            run = cpu.sddmm if call.backend == "cpu" else launch.sddmm
            factors = [
                call.input(tensor) if depth else call.input(tensor).with_axis(1) for tensor in (left, right)
            ]
            tensors = *factors, result.tensor, call.input(index)
            call.repeatable(
                ("sddmm", product, facts), lambda *here: run(call, product, facts, *here), *tensors
            )
        return BlockedEll._of(pattern._pattern, result.deliver())


def _require_blocked(name: str, value: Any) -> None:
    if not isinstance(value, BlockedEll):
        raise TypeError(
            f"{name} is a {type(value).__name__}; expected a BlockedEll (see BlockedEll.from_scipy)"
        )
