"""CSR times dense, and the sampled product. The backward pass of each is made of the two.

PyTorch compiles no sparse tensors, so these are autograd functions, and not operators.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import _csrmm
from .._runtime import outline, view
from .._sparse.csr import Csr, pattern_as_stored, source_of
from .operands import checked_operands, gradient_for
from .transforms import one_by_one, transformable


def _taken_apart(name: str, matrix: Any, dense: Tensor) -> tuple[Csr, Tensor | None]:
    """The checked pattern and, of a PyTorch matrix, the values in its order, with their gradient."""
    if not isinstance(matrix, Tensor):
        source_of(name, matrix)  # whose errors have the right name
        return matrix if isinstance(matrix, Csr) else Csr(matrix), None
    source_of(name, matrix.detach(), reads_values=False)
    if matrix.device != dense.device:
        raise ValueError(
            f"{name} is on {matrix.device}; expected it on {dense.device}, as the other operands"
        )
    if matrix.layout == torch.sparse_csr:
        return pattern_as_stored(source_of(name, matrix.detach(), reads_values=False)), matrix.values()
    entries = (matrix if matrix.layout == torch.sparse_coo else matrix.to_sparse_coo()).coalesce()
    return pattern_as_stored(source_of(name, entries.detach().to_sparse_csr(), False)), entries.values()


@torch.compiler.disable
def spmm(
    a: Any, b: Tensor, alpha: complex, conj_a: bool, trans_b: str, out_dtype: Any, precision: str
) -> Tensor:
    (b,) = checked_operands(b=b)
    pattern, values = _taken_apart("a", a, b)
    _csrmm.api.result_shape(pattern.shape, outline("b", b), trans_b)
    b = b.conj() if trans_b == "C" else b
    dense = b.unsqueeze(1) if b.ndim == 1 else b if trans_b == "N" else b.mT
    out = _product(values, dense, pattern, False, bool(conj_a), alpha, out_dtype, precision)
    return out.squeeze(1) if b.ndim == 1 else out


@torch.compiler.disable
def sddmm(pattern: Any, x: Tensor, y: Tensor, out_dtype: Any, precision: str) -> Tensor:
    x, y = checked_operands(x=x, y=y)
    held, _ = _taken_apart("pattern", pattern, x)
    if x.ndim == y.ndim == 1:
        x, y = x.unsqueeze(1), y.unsqueeze(1)
    values = _sampled(x, y, held, out_dtype, precision)
    if isinstance(pattern, Tensor) and pattern.layout == torch.sparse_csr:
        indices = [pattern.detach().crow_indices(), pattern.detach().col_indices()]
    else:
        indices = [torch.as_tensor(_writable(each), device=x.device) for each in (held.indptr, held.indices)]
    return _AsSparse.apply(values, *indices, held.shape)


def _writable(array: Any) -> Any:
    return array.copy() if hasattr(array, "copy") else array  # on a GPU it is a copy already


def _multiply(values: Tensor | None, b: Tensor, pattern: Csr, *options: Any) -> Tensor:
    """alpha * op(a) @ b, where `a` has the pattern's own values if `values` is None."""
    a = pattern if values is None else replace(source_of("a", pattern), values=view("a", values.contiguous()))
    names = "transposed", "conj_a", "alpha", "out_dtype", "precision"
    return _csrmm.spmm(a, b, **dict(zip(names, options, strict=True)))


def _sample(x: Tensor, y: Tensor, pattern: Csr, out_dtype: Any, precision: str) -> Tensor:
    """The values of x @ y.T at the pattern's entries."""
    return _csrmm.sddmm(pattern, x, y, out_dtype=out_dtype, precision=precision, only_values=True)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (values, b), (pattern, transposed, conj_a, alpha, _, precision) = ctx.saved_tensors, ctx.options
    alpha, dvalues, db = alpha.conjugate(), None, None
    if ctx.needs_input_grad[0]:
        sides = (b.conj(), grad) if transposed else (grad, b.conj())
        dvalues = _sampled(*sides, pattern, None, precision)
        dvalues = dvalues if alpha == 1 else alpha * dvalues
        dvalues = gradient_for(values.shape, values.dtype, dvalues.conj() if conj_a else dvalues)
    if ctx.needs_input_grad[1]:
        db = _product(values, grad, pattern, not transposed, not conj_a, alpha, None, precision)
        db = gradient_for(b.shape, b.dtype, db)
    return None if dvalues is None else dvalues.resolve_conj(), db, *[None] * 6


def _sampled_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    pattern, _, precision = ctx.options
    gradients: list[Tensor | None] = [None] * 5
    for side in filter(ctx.needs_input_grad.__getitem__, range(2)):
        own, other = ctx.saved_tensors[side], ctx.saved_tensors[1 - side]
        product = _product(grad, other.conj(), pattern, side == 1, False, 1, None, precision)
        gradients[side] = gradient_for(own.shape, own.dtype, product)
    return tuple(gradients)


def _with_rules(name: str, function: Any, backward: Any) -> Any:
    """For a function that is linear in each of its first two inputs."""

    def tangent(inputs: Any, tangents: Any) -> Tensor:
        (x, y, *options), (dx, dy, *_) = inputs, tangents
        return sum(apply(*pair, *options) for pair, d in (((dx, y), dx), ((x, dy), dy)) if d is not None)

    def vmap(info: Any, mapped: Any, *inputs: Any) -> tuple[Tensor, int]:
        return one_by_one(apply, function, info.batch_size, mapped, inputs), 0

    apply = transformable(name, function, _remember, backward, tangent, vmap).apply
    return apply


_product = _with_rules("spmm_csr", _multiply, _product_backward)
_sampled = _with_rules("sddmm_csr", _sample, _sampled_backward)


class _AsSparse(torch.autograd.Function):
    """`torch.sparse_csr_tensor`, whose own backward pass forms the dense matrix."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, starts: Tensor, columns: Tensor, shape: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(starts, columns)
        return torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        starts, columns = ctx.saved_tensors
        if grad.layout == torch.sparse_csr:
            pairs = (grad.crow_indices(), starts), (grad.col_indices(), columns)
            if all(theirs.dtype == ours.dtype and theirs.equal(ours) for theirs, ours in pairs):
                return grad.values(), None, None, None
        rows = torch.repeat_interleave(starts.diff()).long()
        if grad.layout == torch.strided:
            return grad[rows, columns.long()], None, None, None
        entries, width = grad.to_sparse_coo().coalesce(), grad.shape[1]
        keys, wanted = entries.indices()[0] * width + entries.indices()[1], rows * width + columns
        padded = torch.cat([entries.values(), entries.values().new_zeros(1)])
        places = torch.searchsorted(keys, wanted)
        is_stored = torch.cat([keys, keys.new_full((1,), -1)])[places] == wanted
        return torch.where(is_stored, padded[places], 0), None, None, None
