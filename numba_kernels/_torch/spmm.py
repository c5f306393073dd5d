"""Blocked-ELL times dense. Each of the two operators is made of the two in its backward pass."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .. import _spmm
from .._compiler import ceil_div
from .._spmm import BlockedEll
from .._spmm.product import multiply, product_with
from .._spmm.routes import gains_from_transposing
from . import csr
from .operands import checked_operands, gradient_for, product_type
from .operators import needs_only_values, register
from .patterns import SCHEMA, pattern_of
from .sharding import Axes
from .transforms import bilinear


def spmm(
    a: Any,
    b: Tensor,
    *,
    alpha: complex = 1,
    conj_a: bool = False,
    trans_b: str = "N",
    out_dtype: torch.dtype | None = None,
    precision: str = "ieee",
) -> Tensor:
    """`nk.spmm`, with gradients for `b` and for `a.values`, which must be a tensor on `b`'s device.

    A sparse tensor `a` gets a sparse gradient. A `Csr`, or a matrix of SciPy or CuPy, is a constant.
    """
    if not isinstance(a, BlockedEll):
        return csr.spmm(a, b, alpha, conj_a, trans_b, out_dtype, precision)
    if trans_b not in ("N", "T", "C"):
        raise ValueError(f"trans_b is {trans_b!r}; expected 'N', 'T' or 'C'")
    if type(alpha) in (int, float) and needs_only_values(values := a._values, b):
        if alpha == 1 and conj_a is False and trans_b == "N" and out_dtype is None and precision == "ieee":
            return product_with(a._pattern.beside(values), values, b)
        return _spmm.spmm(
            a, b, alpha=alpha, conj_a=conj_a, trans_b=trans_b, out_dtype=out_dtype, precision=precision
        )
    values, b = checked_operands(**{"a.values": a.values, "b": b})
    if b.ndim not in (1, 2):
        raise ValueError(f"b has shape {tuple(b.shape)}; expected a vector or a matrix")
    values, b = values.conj() if conj_a else values, b.conj() if trans_b == "C" else b
    matrix = b.unsqueeze(1) if b.ndim == 1 else b if trans_b == "N" else b.mT
    pattern = None, a._pattern.handle, *a.shape, a.block_size
    out = product(values, matrix, False, False, alpha, out_dtype, precision, *pattern)
    return out.squeeze(1) if b.ndim == 1 else out


def sddmm(
    pattern: Any, x: Tensor, y: Tensor, *, out_dtype: torch.dtype | None = None, precision: str = "ieee"
) -> Any:
    """`nk.sddmm`, with gradients for `x` and `y`. Any CSR pattern gives a sparse CSR tensor."""
    return csr.sddmm(pattern, x, y, out_dtype, precision)


def _multiply(*inputs: Any) -> Tensor:
    """alpha * a @ b, or with `transposed` alpha * a.T @ b. `by_columns` is the order of the result."""
    values, b, transposed, _, alpha, _, precision, *described = inputs
    pattern = pattern_of(*described)
    if transposed and gains_from_transposing(pattern.facts.size, values.itemsize, b.shape[1]):
        with suppress(MemoryError):  # the copy has the fast kernels, but its padding may not fit
            turned = BlockedEll._of(pattern, values).T
            pattern, values, transposed = turned._pattern, turned.values, False
    out = _empty_product(*inputs)
    return multiply(pattern, values, b, transposed=transposed, alpha=alpha, out=out, precision=precision)


def _empty_product(*inputs: Any) -> Tensor:
    values, b, transposed, by_columns, _, out_dtype, *_, rows, cols, _ = inputs
    shape = cols if transposed else rows, b.shape[1]
    strides = (1, torch.sym_max(shape[0], 1)) if by_columns else (torch.sym_max(shape[1], 1), 1)
    return b.new_empty_strided(shape, strides, dtype=product_type(values, b, out_dtype))


def _sample(x: Tensor, y: Tensor, width: int, precision: str, *described: Any) -> Tensor:
    """The values, `width` to a row, of x @ y.T at the pattern's blocks."""
    pattern = pattern_of(*described)
    unread = x.new_empty(()).expand(pattern.facts.block_rows * pattern.facts.size, width)
    return _spmm.sddmm(BlockedEll._of(pattern, unread), x, y, precision=precision).values


def _fake_sample(
    x: Tensor,
    y: Tensor,
    width: int,
    precision: str,
    columns: Any,
    handle: int,
    rows: int,
    cols: int,
    size: int,
) -> Tensor:
    return x.new_empty(((rows + size - 1) // size * size, width), dtype=product_type(x, y, None))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options, ctx.described = inputs[2:-5], inputs[-5:]
    if ctx.described[0] is None and type(ctx.described[1]) is int:
        ctx.pattern = pattern_of(*ctx.described)  # so that it stays alive


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (values, b), (transposed, by_columns, alpha, _, precision) = ctx.saved_tensors, ctx.options
    alpha = alpha.conjugate() if isinstance(alpha, complex) else alpha
    dvalues = db = None
    if ctx.needs_input_grad[0]:
        sides = (b.conj(), grad) if transposed else (grad, b.conj())
        dvalues = sampled(*sides, values.shape[1], precision, *ctx.described)
        dvalues = gradient_for(values.shape, values.dtype, dvalues if alpha == 1 else alpha * dvalues)
    if ctx.needs_input_grad[1]:
        db = product(values.conj(), grad, not transposed, by_columns, alpha, None, precision, *ctx.described)
        db = gradient_for(b.shape, b.dtype, db)
    return dvalues, db, *[None] * 10


def _sampled_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, y), (_, precision) = ctx.saved_tensors, ctx.options
    dx = product(grad, y.conj(), False, False, 1, None, precision, *ctx.described)
    dy = product(grad, x.conj(), True, False, 1, None, precision, *ctx.described)
    return gradient_for(x.shape, x.dtype, dx), gradient_for(y.shape, y.dtype, dy), *[None] * 7


def _product_tangent(inputs: Any, tangents: Any) -> Tensor:
    return bilinear(lambda x, y: product(x, y, *inputs[2:]), *inputs[:2], *tangents[:2])


def _sampled_tangent(inputs: Any, tangents: Any) -> Tensor:
    return bilinear(lambda x, y: sampled(x, y, *inputs[2:]), *inputs[:2], *tangents[:2])


def _side_by_side(size: int, mapped: Any, inputs: Any) -> Tensor | None:
    """Where only `b` is mapped, its members are more columns."""
    if any(axis is not None for axis in (mapped[0], *mapped[2:])):
        return None
    b = inputs[1].movedim(mapped[1], 1)
    return product(inputs[0], b.flatten(1), *inputs[2:]).unflatten(1, b.shape[1:]).movedim(1, 0)


_PRODUCT = (
    "(Tensor values, Tensor b, bool transposed, bool by_columns, Scalar alpha, ScalarType? out_dtype, "
    f"str precision, {SCHEMA}) -> Tensor"
)
_SAMPLED = f"(Tensor x, Tensor y, SymInt width, str precision, {SCHEMA}) -> Tensor"
product: Any = register(
    "spmm",
    _PRODUCT,
    _multiply,
    _empty_product,
    _remember,
    _product_backward,
    flops=lambda values, b, *options: 2 * values.numel() * b.shape[1],
    tangent=_product_tangent,
    batched=_side_by_side,
    axes=lambda *inputs: Axes(("", ".n"), (".n",)),
)
sampled: Any = register(
    "sampled",
    _SAMPLED,
    _sample,
    _fake_sample,
    _remember,
    _sampled_backward,
    flops=lambda x, y, width, *described: (
        2 * ceil_div(described[-3], described[-1]) * described[-1] * width * x.shape[1]
    ),
    tangent=_sampled_tangent,
)


def _as_first_released(x: Tensor, y: Tensor, width: int, *described: Any) -> Tensor:
    """Programs that were exported with `numba_kernels::sddmm` still name it."""
    return torch.ops.numba_kernels.sampled(x, y, width, "ieee", *described)


torch.library.define("numba_kernels::sddmm", f"(Tensor x, Tensor y, SymInt width, {SCHEMA}) -> Tensor")
torch.library.impl("numba_kernels::sddmm", "CompositeImplicitAutograd", _as_first_released)
