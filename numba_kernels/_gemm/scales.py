"""`scale_a` and `scale_b`: their checks, and what they mean for a product."""

from dataclasses import replace
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import ceil_div
from .._runtime import Call, Product, Tensor, check_product, view
from .config import BLOCK
from .operands import Gemm

_BYTES = (_dtypes.int8, *_dtypes.FLOAT8)


def _view(name: str, scale: Any) -> Tensor | None:
    if isinstance(scale, int | float):
        scale = np.float32(scale)
    return None if scale is None else view(name, scale)


def _in_blocks(scale: Tensor | None, a: tuple[int, ...], b: tuple[int, ...], of_a: bool) -> bool:
    """Whether the scale has one number for each block. `a` and `b` are the factors' shapes, as matrices."""
    if scale is None:
        return False
    (m, k), n, batch = a[-2:], b[-1], (a if of_a else b)[:-2]
    name, whole, blocks = "scale_a", (m, 1), (m, ceil_div(k, BLOCK))
    if not of_a:
        name, whole, blocks = "scale_b", (1, n), (blocks[1], ceil_div(n, BLOCK))
    if scale.dtype != _dtypes.float32:
        raise TypeError(f"{name} is {scale.dtype}; expected a float32 array")
    ahead = scale.shape[:-2]
    if len(ahead) <= len(batch) and all(x in (1, y) for x, y in zip(ahead[::-1], batch[::-1], strict=False)):
        if scale.shape[-2:] in ((), (1,), (1, 1), whole):
            return False
        if scale.shape[-2:] == blocks:
            return True
    expected = f"one number, {tuple(map(int, whole))} or {tuple(map(int, blocks))}"
    raise ValueError(
        f"{name} has shape {scale.shape}; expected {expected}, after any of its factor's batch axes"
    )


class Scaling:
    """The scales of a call, checked against the factors. A factor of one axis counts as a row or a column."""

    def __init__(self, a: Tensor, b: Tensor, scale_a: Any, scale_b: Any) -> None:
        scale_a, scale_b = _view("scale_a", scale_a), _view("scale_b", scale_b)
        self.scales, self._types = (scale_a, scale_b), (a.dtype, b.dtype)
        for side, scale, dtype in zip("ab", self.scales, self._types, strict=True):
            if scale and dtype not in _BYTES:
                raise TypeError(f"scale_{side} is given but {side} is {dtype}; expected int8 or float8")
            if (scale_a or scale_b) and dtype not in (*_BYTES, *_dtypes.HALVES):
                raise TypeError(
                    f"{side} is {dtype}; beside a scaled factor, expected 8 bits or a 16-bit float"
                )
        shapes = (1, *a.shape)[a.ndim > 1 :], (*b.shape, 1)[: max(b.ndim, 2)]
        self.in_blocks = _in_blocks(scale_a, *shapes, True), _in_blocks(scale_b, *shapes, False)

    def product(
        self, shape: tuple[int, ...], alpha: Any, beta: Any, out: Any, out_dtype: Any, precision: str
    ) -> Product:
        if not any(self.scales):
            return check_product(*self._types, shape, alpha, beta, out, out_dtype, precision)
        product = check_product(
            _dtypes.bfloat16, _dtypes.bfloat16, shape, alpha, beta, out, out_dtype, precision
        )
        factors = _dtypes.promote(*self._types)
        if factors in _dtypes.FLOAT8:
            return product
        sums = _dtypes.float32 if any(self.in_blocks) else _dtypes.accumulator(factors)
        return replace(product, factors=factors, accumulator=sums)

    def applied(self, call: Call, gemm: Gemm) -> Gemm:
        found, names = {}, (("row_scales", "a_blocks"), ("col_scales", "b_blocks"))
        for scale, in_blocks, (whole, blocks) in zip(self.scales, self.in_blocks, names, strict=True):
            if scale and not in_blocks:
                found[whole] = call.input(scale).broadcast_to(gemm.out.shape)
            elif scale and scale.size:  # with none, k is 0
                found[blocks] = call.input(scale).broadcast_to(gemm.out.shape[:-2] + scale.shape[-2:])
        return replace(gemm, **found)  # type: ignore[arg-type]
