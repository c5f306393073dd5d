"""Blocked-ELL times dense on the CPU."""

from typing import Any

import numpy as np

from .._compiler import native
from .._runtime import Call, Product, Tensor, in_parallel
from .._sparse import BlockedEll


def _spmm_loop() -> Any:
    def loop(
        start: int,
        stop: int,
        starts: Any,
        slots: Any,
        columns: Any,
        values: Any,
        b: Any,
        out: Any,
        sizes: Any,
    ) -> None:
        size, width, inner, cols = sizes[0], sizes[1], sizes[2], sizes[3]
        for row in range(start, stop):
            for block in range(starts[row // size], starts[row // size + 1]):
                left = columns[block] * size
                for c in range(min(size, inner - left)):
                    value = values[row * width + slots[block] * size + c]
                    for n in range(cols):
                        out[row * cols + n] += value * b[(left + c) * cols + n]

    return loop


def spmm(
    call: Call,
    product: Product,
    a: BlockedEll,
    values: Tensor,
    b: Tensor,
    out: Tensor,
    conj_a: bool,
    conj_b: bool,
) -> None:
    left, right = (np.ascontiguousarray(product.widen(tensor.numpy())) for tensor in (values, b))
    result = np.zeros(out.shape, product.accumulator)
    blocks = [call.input(tensor).numpy() for tensor in a._blocks]
    sizes = np.array([a.block_size, left.shape[1], *right.shape], np.int64)
    loop = native(
        _spmm_loop,
        (),
        *blocks,
        left.conj() if conj_a else left,
        right.conj() if conj_b else right,
        result,
        sizes,
    )
    in_parallel("spmm_cpu", a.shape[0], loop, grain=2**18 // (left.shape[1] * right.shape[1] + 1) + 1)
    with np.errstate(all="ignore"):
        out.numpy()[...] = product.scaled(result, out.numpy())
