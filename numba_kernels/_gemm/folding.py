"""A batch whose members share a factor is one product with more rows, and reads that factor once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._runtime import Call, Tensor
from . import config
from .operands import Gemm
from .split_k import add_parts, empty_parts

_FEW_ROWS = 64  # below this, a member leaves so much of its tile empty that copies are repaid
_WORTH_COPIES = 128 * 128  # elements of the shared factor


def _folded(tensor: Tensor) -> Tensor | None:
    """With the inner batch axis as more rows, if the strides allow it."""
    (outer, members, rows, cols), (between, step, down, across) = tensor.shape, tensor.strides
    if rows != 1 and step != rows * down:
        return None
    return tensor.restrided(
        (outer, 1, members * rows, cols), (between, 0, step if rows == 1 else down, across)
    )


def _is_shared(*tensors: Tensor | None) -> bool:
    return all(tensor.strides[1] == 0 for tensor in tensors if tensor)


def _with_rows(gemm: Gemm, folded: dict[str, Any]) -> Gemm:
    shared = {name: tensor.part(0, 1, axis=1) for name, tensor in gemm.tensors(("b", "b_blocks")).items()}
    return replace(gemm, **(folded | shared))


def fold_and_launch(call: Call, gemm: Gemm, launch: Callable[[Call, Gemm], None]) -> None:
    """`launch` the product, which has two batch axes, with the inner one folded if that can be done."""
    members = gemm.out.shape[1]
    if members == 1:
        return launch(call, gemm)
    turned = gemm if _is_shared(gemm.b, gemm.b_blocks) or gemm.has_blocks else gemm.transposed()
    outer, _, rows, cols = turned.out.shape
    if not _is_shared(turned.b, turned.b_blocks) or members * rows >= 2**30:
        return launch(call, gemm)
    folded = {name: _folded(tensor) for name, tensor in turned.by_rows().items()}
    if all(folded.values()):
        return launch(call, _with_rows(turned, folded))
    k, product = turned.a.shape[-1], turned.product
    scratch = members * rows * (k + cols) * product.accumulator.itemsize
    if rows >= _FEW_ROWS or k * cols < _WORTH_COPIES or scratch > config.SCRATCH_BYTES or outer != 1:
        return launch(call, gemm)
    with call.scope():
        for name, tensor in turned.tensors(("a", "a_blocks")).items():
            folded[name] = folded[name] or _folded(call.packed(tensor, tensor.dtype))
        if all(folded.values()):
            return launch(call, _with_rows(turned, folded))
        # The rows of the result or of the bias do not line up, so the epilogue gets a launch of its own.
        sums, dtype = empty_parts(call, turned, 1), product.accumulator.type
        plain = replace(product, result=sums.dtype, alpha=dtype(1), beta=dtype(0))
        bare = Gemm(plain, None, turned.a, turned.b, sums, None, None, None, turned.a_blocks, turned.b_blocks)
        kept = {name: folded[name] for name in bare.by_rows()} | {"out": _folded(sums)}
        launch(call, _with_rows(bare, kept))
        add_parts(call, turned, sums)
